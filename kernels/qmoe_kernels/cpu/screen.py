"""An output head that computes only the logits on which a draw can depend. The token is the same.

A 4-bit *sketch* of the head estimates every logit. Those that may win, given how far off an estimate can be,
are then computed from the head itself. The sketch has a step for each token, and for each column a mean, a
spread and a random dither in [0, 1):

    code = floor((weight - mean) / spread / step + 7.5 + dither)

With the dither taken off again, a row's errors are uniform and independent, whatever its weights. Nothing
that the model computes depends on the dither, so the error of a logit is sub-Gaussian, with a known variance.
"""

import ctypes
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels.codes import pack_bits
from qmoe_kernels.cpu import ops
from qmoe_kernels.cpu.arguments import ROWS, WEIGHT, row_arguments, weight_arguments
from qmoe_kernels.cpu.host_arguments import dense
from qmoe_kernels.cpu.library import function
from qmoe_kernels.errors import QmoeError
from qmoe_kernels.packed import PackedWeight, pack
from qmoe_kernels.schemes import WHOLE, Shift, affine
from qmoe_kernels.tensor import QuantizedTensor

Screened = Callable[[Tensor], tuple[Tensor, float] | None]
"""From x [rows, width] to logits with -inf for those left out, and how many heads' worth were computed.

None means that a logit belied the sketch: the head has changed, or x is not finite.
"""

_PANEL, _SPAN = 32, 128
_SAMPLED_PANELS = 64
_CHUNK = 1 << 18
_screen = function("qmoe_screen", "p" + WEIGHT + ROWS + "ippppp")


class _Sketch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("format", "codes", "steps", "means", "spreads", "lifts")),
        *((name, ctypes.c_float) for name in ("slack", "scale")),
    )


def can_screen(head: PackedWeight) -> bool:
    """A narrower head is about as fast as its sketch."""
    scheme = head.spec.scheme
    return head.spec.backend == "cpu" and head.columns is None and (scheme.is_float or scheme.bits == 8)


class Screen:
    """The sketch of the first `vocabulary` rows of a head, whose logits the model multiplies by `scale`."""

    def __init__(self, head: PackedWeight, vocabulary: int, scale: float = 1) -> None:
        rows, width = head.shape
        if not can_screen(head) or not 0 < vocabulary <= rows or scale <= 0:
            raise QmoeError(f"cannot screen {vocabulary} tokens of a {head.spec.scheme} head of {rows}")
        self.vocabulary, self._shape = vocabulary, head.shape
        tokens = torch.arange(vocabulary)
        sample = torch.cat(tokens.split(_PANEL)[:: math.ceil(vocabulary / _PANEL / _SAMPLED_PANELS)])
        spreads, means = torch.std_mean(ops.embedding(sample, head, torch.float32), 0, correction=0)
        spreads.clamp_(min=float(spreads.mean()) / 256 or 1)
        dither = torch.rand(width, dtype=torch.float32, generator=torch.Generator().manual_seed(0))
        codes = torch.empty(vocabulary, (width + 1) // 2, dtype=torch.uint8)
        steps = torch.empty(vocabulary, dtype=torch.float32)
        longest = 0.0
        for part in tokens.split(math.ceil(_CHUNK / width / _PANEL) * _PANEL):
            values, at = ops.embedding(part, head, torch.float32), slice(int(part[0]), int(part[-1]) + 1)
            longest = max(longest, float(values.norm(dim=1).max()))
            steps[at] = values.sub_(means).div_(spreads).abs().amax(1).div_(7.5).clamp_(min=2**-20)
            levels = values.div_(steps[at, None]).add_(7.5 + dither).clamp_(0, 15).floor_()
            codes[at] = pack_bits(levels.to(torch.uint8), 4)
        ones = torch.ones(vocabulary, 1, dtype=torch.bfloat16)
        self._codes = pack(
            QuantizedTensor(affine(4, WHOLE, Shift.SYMMETRIC), (vocabulary, width), codes, ones)
        )
        self._terms = [F.pad(x, (0, -len(x) % _SPAN)) for x in (steps, means, spreads, 1 - dither)]
        # The head's own kernel rounds x to int16 and sums in float32. That is worth less than this times |x|.
        slack = (longest + float(means.norm())) * (2**-11 + width * 2**-24)
        self._struct = _Sketch(
            *weight_arguments(self._codes)[:2], *map(Tensor.data_ptr, self._terms), slack, scale
        )
        self.nbytes = self._codes.operands[0].nbytes

    def of(
        self, head: PackedWeight, keeps: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor
    ) -> Screened:
        """For the steps of one batch, whose int64 `positions` may move on in place.

        A row keeps at least its `keeps` greatest logits. Where that is 0, it keeps the token that `sample`
        draws from its logits over its temperature.
        """
        if head.shape != self._shape:
            raise QmoeError(f"the sketch is of a head of shape {list(self._shape)}, not {list(head.shape)}")
        rows, computed = len(keeps), keeps.new_zeros(1, dtype=torch.int64)
        by_row = [dense(x, torch.int64, (rows,)) for x in (keeps, seeds, positions)]
        by_row.insert(1, dense(temperatures, torch.float32, (rows,)))
        weights = ctypes.addressof(self._struct), *weight_arguments(head)
        draws = self.vocabulary, *(x.data_ptr() for x in (*by_row, computed))

        def screened(x: Tensor, held: object = (head, by_row)) -> tuple[Tensor, float] | None:
            x, out = dense(x, x.dtype, (rows, self._shape[1])), x.new_empty(rows, self.vocabulary)
            _screen(*weights, *row_arguments(x, out), *draws)
            return None if (count := computed.item()) < 0 else (out, count / self.vocabulary)

        return screened
