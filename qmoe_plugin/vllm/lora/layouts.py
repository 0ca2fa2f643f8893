"""The ways in which adapters name and lay out their factors for a layer of experts.

Under `...experts`, a file has one of:

- `.3.gate_proj` and the like, a module for each expert. Any may be absent.
- nothing, and `.base_layer`: PEFT's `target_parameters`. The names say only in which order the stacked
  parameters were wrapped, so shapes tell which is which. `a` is [E * r, K], and `b` is [N, r * E].
- `.w1`, `.w3` and `.w2`, stacked as [E, ...], or as [1, ...] for a factor that all experts share.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_kernels.ops.adapter import Adapter, Factors, gate_first

STACKED = (".base_layer", "")


@dataclass(frozen=True)
class Layout:
    """A layer of experts, as the float model has it.

    Attributes:
        roles: for each name of a projection: 0 for gate, 1 for up and 2 for down.
        interleaved: whether gate and up alternate in the stacked parameter.
        swapped: whether PEFT takes the stacked parameters' inputs for their outputs, as it does for Llama 4.
    """

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    roles: Mapping[str, int]
    interleaved: bool = False
    swapped: bool = False

    @property
    def endings(self) -> list[str]:
        """Of the names of an adapter's modules for this layer."""
        holders = ("", *(f".{number}" for number in range(self.experts)))
        return [*STACKED, *(f"{holder}.{name}" for holder in holders for name in self.roles)]

    def read(
        self, name: str, modules: Mapping[str, Any], scaling: Callable[[str, str], float], most_rank: int
    ) -> Adapter:
        """`modules` are vLLM's `LoRALayerWeights`, by ending. `scaling` takes one and a parameter's name."""
        for ending, module in modules.items():
            if module.lora_a is None or module.lora_b is None:
                raise QmoeError(f"{name}{ending}: the adapter has only one of lora_A and lora_B")
        if stacked := {ending: modules[ending] for ending in STACKED if ending in modules}:
            if len(stacked) < len(modules):
                raise QmoeError(f"{name}: the adapter has both stacked factors and some for single experts")
            adapter = self._stacked(name, stacked, scaling)
        else:
            adapter = self._by_projection(name, modules)
        for factors, halves in (adapter.gate_up, 1 + self.gated), (adapter.down, 1):
            if factors is not None and (rank := -(-factors.a.shape[1] // halves)) > most_rank:
                raise QmoeError(
                    f"{name}: the adapter needs the rank {rank}, but the slots hold {most_rank}; "
                    "raise --max-lora-rank or --max-expert-lora-rank"
                )
        return adapter

    def _stacked(
        self, name: str, modules: Mapping[str, Any], scaling: Callable[[str, str], float]
    ) -> Adapter:
        inward = "gate_up_proj" if self.gated else "up_proj"
        sizes = {
            inward: ((1 + self.gated) * self.intermediate, self.hidden),
            "down_proj": (self.hidden, self.intermediate),
        }
        stacks = [self._unflatten(name + ending, module) for ending, module in modules.items()]
        # Without a gate, the other order would look like swapped sides.
        orders = list(permutations(sizes, len(stacks))) if self.gated or len(stacks) == 1 else [tuple(sizes)]
        # Older releases of PEFT swap the sides of all but transposed parameters.
        for swap in self.swapped, not self.swapped:
            pairs = [Factors(b.mT, a.mT) if swap else Factors(a, b) for a, b in stacks]
            found = [(b.shape[1], a.shape[2]) for a, b in pairs]
            if fitting := [order for order in orders if [sizes[parameter] for parameter in order] == found]:
                break
        else:
            shapes = " and ".join(str([b.shape[1], a.shape[2]]) for a, b in stacks)
            raise QmoeError(f"{name}: the adapter is for matrices of {shapes}, but the experts have {sizes}")
        if len(fitting) > 1:
            raise QmoeError(f"{name}: the adapter could be for {inward} or for down_proj; target both")
        scaled = {
            parameter: Factors(a, b * scaling(ending, parameter))
            for ending, parameter, (a, b) in zip(modules, fitting[0], pairs, strict=True)
        }
        if (gate_up := scaled.get(inward)) is not None and self.interleaved:
            gate_up = Factors(gate_up.a, gate_first(gate_up.b))
        return Adapter(gate_up, scaled.get("down_proj"))

    def _unflatten(self, name: str, module: Any) -> Factors:
        a, b = module.lora_a, module.lora_b
        if a.ndim != 2 or b.ndim != 2 or len(a) != b.shape[1] or len(a) % self.experts:
            raise QmoeError(
                f"{name}: factors of shapes {list(a.shape)} and {list(b.shape)} "
                f"are not those of {self.experts} experts"
            )
        return Factors(
            a.unflatten(0, (self.experts, -1)), b.unflatten(1, (-1, self.experts)).permute(2, 0, 1)
        )

    def _by_projection(self, name: str, modules: Mapping[str, Any]) -> Adapter:
        parts: list[list[tuple[int | slice, Tensor, Tensor]]] = [[], [], []]
        sizes = [(self.intermediate, self.hidden)] * 2 + [(self.hidden, self.intermediate)]
        for ending, module in modules.items():
            number, _, projection = ending[1:].rpartition(".")
            role, a, b = self.roles[projection], module.lora_a, module.lora_b
            (height, width), rank = sizes[role], b.shape[-1]
            leads: set[tuple[int, ...]] = {()} if number else {(1,), (self.experts,)}
            matrices = a.shape[-2:], b.shape[-2:]
            if matrices != ((rank, width), (height, rank)) or not {a.shape[:-2], b.shape[:-2]} <= leads:
                raise QmoeError(
                    f"{name}{ending}: factors of shapes {list(a.shape)} and {list(b.shape)} "
                    f"do not fit a matrix of {[height, width]}"
                )
            parts[role].append((int(number) if number else slice(None), a, b * module.scaling))
        gate, up, down = (self._stack(part) for part in parts)
        return Adapter(_side_by_side([gate, up] if self.gated else [up], self.intermediate), down)

    def _stack(self, parts: Sequence[tuple[int | slice, Tensor, Tensor]]) -> Factors | None:
        if not parts:
            return None
        rank, (_, a, b) = max(b.shape[-1] for _, _, b in parts), parts[0]
        stack = Factors(
            a.new_zeros(self.experts, rank, a.shape[-1]), b.new_zeros(self.experts, b.shape[-2], rank)
        )
        for place, a, b in parts:
            stack.a[place, : b.shape[-1]], stack.b[place, :, : b.shape[-1]] = a, b
        return stack


def _side_by_side(parts: Sequence[Factors | None], height: int) -> Factors | None:
    """One pair of factors for projections that share their input. Its `b` is block-diagonal."""
    present = {place: part for place, part in enumerate(parts) if part is not None}
    if not present:
        return None
    columns = [
        F.pad(b, (0, 0, at * height, (len(parts) - 1 - at) * height)) for at, (_, b) in present.items()
    ]
    return Factors(torch.cat([a for a, _ in present.values()], 1), torch.cat(columns, 2))
