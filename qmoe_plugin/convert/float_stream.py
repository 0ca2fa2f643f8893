"""The float model's residual stream, computed a layer ahead of the one that calibration rounds."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

_SAMPLE_TOKENS = 64
_MOST_UNEXPLAINED = 0.1
"""Of what a layer adds to the stream. Rounding to bfloat16 leaves a few percent."""

_MOST_SPREAD = 0.05


class FloatStream:
    """Makes each of a model's layers run twice: first `in_float`, on the float model's own stream.

    A *writer* is a module whose outputs are added to the stream, times a constant gain. No family's code is
    known here: writers are found from what the layer adds. Where a norm follows them there are none.
    """

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        self.is_in_float = False
        self._ends: tuple[Tensor, Tensor] | None = None  # the last layer's result, rounded and in float
        self._embedded: tuple[Tensor, Tensor] | None = None
        self._gap = torch.empty(0, 0)  # [tokens, hidden], from the rounded stream to the float one
        self._outputs: dict[str, Tensor] = {}
        self._gains: dict[str, float] = {}
        for layer in layers:
            layer.forward = partial(self._run_twice, layer.forward)

    @contextmanager
    def in_float(self) -> Iterator[None]:
        before, self.is_in_float = self.is_in_float, True
        try:
            yield
        finally:
            self.is_in_float = before

    def begin(self, rows: Tensor, gap: Tensor) -> None:
        """Take the rounded embedding's rows, and how far the float one's are from them."""
        if self._embedded is None and self._ends is None:
            self._embedded = _sample(rows), gap

    def note(self, name: str, outputs: Tensor) -> Tensor:
        """Keep a module's outputs from the run in float, if it may be a writer."""
        if outputs.shape[-1] == self._gap.shape[1] and outputs.numel() == self._gap.numel():
            self._outputs[name] = outputs.reshape(self._gap.shape).to(torch.bfloat16, copy=True)
        return outputs

    def writes(self, name: str) -> bool:
        return name in self._gains

    def goal(self, name: str) -> Tensor:
        """[tokens, hidden], the outputs with which a writer would close the gap. `missed` must follow."""
        return self._gap.div_(self._gains[name]).add_(self._outputs.pop(name))

    def missed(self, name: str, miss: Tensor) -> None:
        """Take over the writer's goal less its outputs."""
        self._gap = miss.mul_(self._gains.pop(name))

    def _run_twice(self, forward: Callable[..., Any], hidden_states: Tensor, *rest: Any, **named: Any) -> Any:
        if self.is_in_float:
            return forward(hidden_states, *rest, **named)
        start = self._start(hidden_states)
        self._ends = self._embedded = None
        self._gap = start.to(torch.float32, copy=True).sub_(hidden_states).flatten(0, -2)
        before = _sample(start)
        with self.in_float():
            end = _states(forward(start, *rest, **named))
        del start
        samples = {name: _sample(outputs) for name, outputs in self._outputs.items()}
        added = _sample(end)
        self._gains = _gains(samples, added - before) if samples and added.shape == before.shape else {}
        self._outputs = {name: self._outputs[name] for name in self._gains}
        result = forward(hidden_states, *rest, **named)
        self._ends, self._gap, self._outputs, self._gains = (_states(result), end), torch.empty(0, 0), {}, {}
        return result

    def _start(self, states: Tensor) -> Tensor:
        """A layer's input in float. Where the model has changed the stream since, it starts again there."""
        if self._ends and self._ends[0] is states:
            return self._ends[1]
        if self._embedded and self._embedded[1].shape == states.flatten(0, -2).shape:
            gain = _gains({"": self._embedded[0]}, _sample(states)).get("", 0.0)
            return states + self._embedded[1].mul_(gain).view_as(states).to(states.dtype)
        return states.clone()


def _states(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result[0]


def _sample(states: Tensor) -> Tensor:
    rows = states.flatten(0, -2)
    return rows[:: len(rows) // _SAMPLE_TOKENS + 1].to("cpu", torch.float64).nan_to_num()


def _gains(outputs: dict[str, Tensor], added: Tensor) -> dict[str, float]:
    """Solve `added = sum(gain * outputs)` for each token, and give the gains that all tokens agree on."""
    terms = torch.stack(list(outputs.values()), -1)
    solved = torch.linalg.lstsq(terms, added[..., None], driver="gelsd").solution
    unexplained = (added - (terms @ solved)[..., 0]).norm(dim=1).median()
    if not unexplained < _MOST_UNEXPLAINED * added.norm(dim=1).median():
        return {}
    gains = solved[..., 0].median(0).values
    is_steady = (solved[..., 0] - gains).abs().median(0).values < _MOST_SPREAD * gains.abs()
    is_clear = gains.abs() * terms.norm(dim=1).median(0).values > unexplained
    return {name: float(gains[at]) for at, name in enumerate(outputs) if is_steady[at] and is_clear[at]}
