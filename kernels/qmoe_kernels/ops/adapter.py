"""Low-rank terms (LoRA) on a layer of experts, for serving many adapters and for training one."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.ops.checks import INDEX_DTYPES, check_tensor
from qmoe_kernels.ops.grouped_matmul import grouped_matmul
from qmoe_kernels.ops.settings import needs_gradient
from qmoe_kernels.packed import PackedWeight


class Factors(NamedTuple):
    """Adds `b[g] @ a[g]` to matrix g of a projection. `a` is [G, rank, K] and `b` is [G, N, rank].

    Both are packed, or both are tensors. Tensors take gradients, but wait on the host.
    """

    a: Any
    b: Any

    def terms(self, rows: Tensor, runs: Tensor) -> Tensor:
        """For the rows `runs[g]:runs[g + 1]` of each matrix. Other rows get zeros."""
        if isinstance(self.a, PackedWeight):
            return grouped_matmul(grouped_matmul(rows, self.a, runs), self.b, runs, out_dtype=torch.float32)
        edges = runs.tolist()
        parts = rows[edges[0] : edges[-1]].to(self.a.dtype).split([j - i for i, j in pairwise(edges)])
        terms = [part @ a.T @ b.T for part, a, b in zip(parts, self.a, self.b, strict=True)]
        return F.pad(torch.cat(terms), (0, 0, edges[0], len(rows) - edges[-1]))


class Adapter(NamedTuple):
    """The factors of `slots` adapters. Those of expert e in slot s are number `e * slots + s`.

    `choices` [T] gives each token's slot, from 0 to `slots - 1`. One slot needs none.
    """

    gate_up: Factors | None = None
    down: Factors | None = None
    slots: int = 1
    choices: Tensor | None = None

    @property
    def needs_gradient(self) -> bool:
        factors = (*(self.gate_up or ()), *(self.down or ()))
        return needs_gradient(*[factor for factor in factors if isinstance(factor, Tensor)])

    def check(self, x: Tensor, gate_up: tuple[int, ...], down: tuple[int, ...]) -> None:
        """Refuses factors that do not fit the tokens `x`, and projections of these shapes."""
        if self.choices is None and self.slots != 1:
            raise QmoeError(f"an adapter with {self.slots} slots needs `choices`")
        check_tensor("the adapter's choices", self.choices, x.shape[:1], x.device, INDEX_DTYPES)
        for name, factors, shape in (("gate_up", self.gate_up, gate_up), ("down", self.down, down)):
            if factors is not None:
                found, groups = [list(factor.shape) for factor in factors], shape[0] * self.slots
                expected = [[groups, found[1][-1], shape[2]], [groups, shape[1], found[1][-1]]]
                if found != expected:
                    raise QmoeError(
                        f"the adapter of {name} needs factors of shapes {expected}, found {found}"
                    )


NO_ADAPTER = Adapter()


def gate_first(rows: Tensor) -> Tensor:
    """For [E, 2I, ...], in which gate and up alternate."""
    return torch.cat([rows[:, 0::2], rows[:, 1::2]], 1)
