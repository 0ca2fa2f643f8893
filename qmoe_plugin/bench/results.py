"""What a benchmark measured."""

from dataclasses import dataclass

LARGEST_ERROR = 0.1
"""An output further than this from its reference is wrong, not rounded, and its time means nothing."""


@dataclass(frozen=True)
class Timing:
    """A median, and the output's distance from float32 arithmetic as a share of its norm."""

    name: str
    seconds: float
    error: float


@dataclass(frozen=True)
class Result:
    """One layer on one batch size. `nbytes` counts our weights of the experts that the batch touches.

    `bandwidth` and `peak` are medians of samples taken between the timed calls.
    """

    shape: str
    scheme: str
    tokens: int
    routing: str
    nbytes: int
    flops: int
    bandwidth: float
    peak: float
    ours: Timing
    peers: list[Timing]

    @property
    def fastest_peer(self) -> Timing | None:
        right = (peer for peer in self.peers if peer.error <= LARGEST_ERROR)
        return min(right, key=lambda peer: peer.seconds, default=None)

    @property
    def speedup(self) -> float | None:
        return None if self.fastest_peer is None else self.fastest_peer.seconds / self.ours.seconds

    @property
    def bandwidth_share(self) -> float:
        return self.nbytes / self.ours.seconds / self.bandwidth

    @property
    def peak_share(self) -> float:
        return self.flops / self.ours.seconds / self.peak
