"""What each matrix's rounding error costs, measured as KL divergence on text.

To second order, a change `e` in a matrix's outputs raises the divergence by `sum(g * e)**2 / 2`, where `g` is
the gradient of the log-likelihood of tokens drawn from the model itself, and the sum is over a window. The
rows of a matrix err independently, so their costs add up. One backward pass, a layer at a time, measures
that for the real errors of a trial conversion.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor, Scheme, quantize
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.convert.arithmetic import draw, product
from qmoe_plugin.convert.kept import KeptWeight
from qmoe_plugin.convert.plan import planned_weights
from qmoe_plugin.evaluate.streamed import Inputs, StreamedModel
from qmoe_plugin.loading.builder import naming

PASSES = 2
"""How many times `advance` hears of each matrix."""

_MEASURED_ROWS = 128
_ROWS_AT_A_TIME = 2048
_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4


class _Project(torch.autograd.Function):
    """A linear layer that reads its matrix again on the way back, and has its error's cost recorded."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, tokens: Tensor, model: "_Fisher", stored: StoredWeight) -> Tensor:
        ctx.model, ctx.stored = model, stored
        ctx.save_for_backward(rows, tokens)
        return product(rows, model.values(stored).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (rows, tokens), matrix = ctx.saved_tensors, ctx.model.values(ctx.stored)
        # A head's gradient is all in the rows of likely tokens, so none of them can be skipped.
        step = 1 if len(matrix) == ctx.model.vocabulary else max(1, len(matrix) // _MEASURED_ROWS)
        chosen, trial = torch.arange(0, len(matrix), step).to(tokens), ctx.model.on_trial(ctx.stored)
        for some in chosen.split(_ROWS_AT_A_TIME):
            change = product(rows, (trial.dequantize_rows(some) - matrix[some]).T)
            terms = change.mul_(gradient.index_select(1, some))
            ctx.model.record(ctx.stored, terms, tokens, len(matrix) / len(chosen))
        return product(gradient, matrix), None, None, None


class _Fisher(StreamedModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        trial: Writer,
        windows: torch.Size,
        device: torch.device,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(checkpoint, device, advance)
        self._trial = {weight.name: weight for weight in planned_weights(trial)}
        self._count, self._length = windows
        self.costs: dict[str, float] = defaultdict(float)
        for layer in self.layers:
            layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)

    def on_trial(self, stored: StoredWeight) -> QuantizedTensor:
        weight = self._trial[stored.name]
        made = weight.keep(weight.make()) if isinstance(weight, KeptWeight) else weight.make()
        return made.to(self.device)

    def record(self, stored: StoredWeight, terms: Tensor, tokens: Tensor, factor: float = 1.0) -> None:
        """`terms` is `g * e`, with a row for each of `tokens`."""
        windows = tokens // self._length % self._count
        sums = (torch.arange(self._count).to(windows)[:, None] == windows).to(terms) @ terms
        self.costs[stored.name] += factor * float(sums.square().sum()) / (2 * self._count * self._length)

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        rows = super().look_up(stored, ids)
        change, tokens = (
            self.on_trial(stored).dequantize_rows(ids) - rows,
            torch.arange(len(ids), device=ids.device),
        )
        rows.requires_grad_().register_hook(lambda gradient: self.record(stored, gradient * change, tokens))
        return rows.clone()

    def project(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        if not len(inputs.rows):
            return super().project(stored, inputs)
        return _Project.apply(inputs.rows, inputs.token_numbers, self, stored)


def relative_errors(
    weights: Sequence[StoredWeight], schemes: Sequence[Scheme], dtype: torch.dtype
) -> list[float]:
    """A module's squared error in each scheme, as a share of its squared values, on evenly spaced rows."""
    chosen = weights[:: max(1, len(weights) // _SAMPLE_EXPERTS)][:_SAMPLE_EXPERTS]
    height = chosen[0].shape[0]
    rows = range(0, height, max(1, height * len(chosen) // _SAMPLE_ROWS))
    sample = torch.cat([values_of(weight.read(rows)).float() for weight in chosen])
    with naming(weights[0].name):
        rounded = [
            quantize(sample, scheme, search=True, scale_dtype=dtype).dequantize() for scheme in schemes
        ]
    return [
        float((values - sample).square().sum() / sample.square().sum().clamp(min=1e-30)) for values in rounded
    ]


def measure_losses(
    checkpoint: Checkpoint,
    trial: Writer,
    ids: Tensor,
    device: torch.device,
    advance: Callable[[int], object],
    seed: int = 0,
) -> dict[str, float]:
    """For each matrix that the text reaches, the KL divergence that it alone causes as `trial` rounds it."""
    model = _Fisher(checkpoint, trial, ids.shape, device, advance)
    with torch.enable_grad():
        logits = model.logits(ids).flatten(0, 1)
    if not logits.sum().isfinite():
        raise QmoeError("the model's logits are not finite on this text")
    generator = torch.Generator(device).manual_seed(seed)
    gradient = logits.detach().softmax(-1)
    for probabilities in gradient.split(256):
        drawn = draw(probabilities, generator)
        probabilities.scatter_add_(1, drawn, -torch.ones_like(drawn, dtype=gradient.dtype))
    edge = torch.autograd.graph.get_gradient_edge(logits)
    del logits
    torch.autograd.backward([edge], [gradient])
    return dict(model.costs)
