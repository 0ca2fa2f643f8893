"""What each module's rounding error costs, measured as KL divergence on text.

To second order, independent errors `e` in the weights raise the KL divergence by `sum(F * e**2) / 2`, where
`F` is the diagonal of the Fisher information: the squared gradient of the log-likelihood of tokens drawn
from the model itself. One backward pass gives `F` for every weight. It runs a layer at a time.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from qmoe_kernels import QmoeError, Scheme, quantize
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.convert.calibrate import MomentEstimator
from qmoe_plugin.evaluate.streamed import Inputs, StreamedModel
from qmoe_plugin.loading.builder import naming

PASSES = 2
"""How many times `advance` hears of each matrix."""

_SAMPLE_ROWS = 64
_SAMPLE_EXPERTS = 4
_ENOUGH_TOKENS = 128


class _Project(torch.autograd.Function):
    """A linear layer that reads its matrix again on the way back, and reports the matrix's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, model: "_Fisher", stored: StoredWeight) -> Tensor:
        ctx.model, ctx.stored = model, stored
        ctx.save_for_backward(rows)
        return F.linear(rows, model.matrix(stored))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = ctx.model.matrix(ctx.stored)
        ctx.model.record(ctx.stored, gradient.T @ ctx.saved_tensors[0], matrix)
        return gradient @ matrix, None, None


class _Fisher(StreamedModel):
    def __init__(
        self, checkpoint: Checkpoint, calibrated: bool, device: torch.device, advance: Callable[[int], object]
    ) -> None:
        super().__init__(checkpoint, device, advance)
        modules = checkpoint.modules()
        self._modules = {weight.name: name for name, weights in modules.items() for weight in weights}
        self._wanting_gain = set(modules) if calibrated else set()
        self._moments = MomentEstimator()
        self.costs: dict[str, float] = defaultdict(float)
        self.gains: dict[str, float] = {}
        for layer in self.layers:
            layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)

    def record(self, stored: StoredWeight, gradient: Tensor, matrix: Tensor) -> None:
        """Add the cost of errors as large as each row's own values."""
        self.costs[self._modules[stored.name]] += float(
            gradient.norm(dim=1).square() @ matrix.square().mean(1)
        )

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        self._wanting_gain.discard(stored.name)
        distinct, positions = ids.unique(return_inverse=True)
        rows = super().look_up(stored, distinct)
        tracked = rows.clone().requires_grad_()
        tracked.register_hook(lambda gradient: self.record(stored, gradient, rows))
        return tracked[positions]

    def project(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        module = self._modules[stored.name]
        if module in self._wanting_gain and len(inputs.rows) >= _ENOUGH_TOKENS:
            self._wanting_gain.remove(module)
            self.gains[module] = self._calibration_gain(stored, inputs)
        return _Project.apply(inputs.rows, self, stored)

    @torch.no_grad()
    def _calibration_gain(self, stored: StoredWeight, inputs: Inputs) -> float:
        """The share of the error that calibration leaves, on a quarter of the tokens that it is not shown."""
        shown, sample = len(inputs.rows) * 3 // 4, _sample([stored]).to(self.device)
        shares = None if inputs.shares is None else inputs.shares[:shown]
        with naming(stored.name):
            moments = self._moments(Inputs(inputs.rows[:shown], shares))
        after, before = (
            F.linear(
                inputs.rows[shown:],
                quantize(sample, "int4-g64", search=True, inputs=given).dequantize() - sample,
            )
            for given in (moments, None)
        )
        return min(1.0, float(after.square().sum() / before.square().sum().clamp(min=1e-30)))


def _sample(weights: Sequence[StoredWeight]) -> Tensor:
    """A few evenly spaced rows of a module."""
    chosen = weights[:: max(1, len(weights) // _SAMPLE_EXPERTS)][:_SAMPLE_EXPERTS]
    height = chosen[0].shape[0]
    rows = range(0, height, max(1, height * len(chosen) // _SAMPLE_ROWS))
    return torch.cat([values_of(weight.read(rows)).float() for weight in chosen])


def relative_errors(
    weights: Sequence[StoredWeight], schemes: Sequence[Scheme], dtype: torch.dtype
) -> list[float]:
    """A module's squared error in each scheme, as a share of its squared values."""
    sample = _sample(weights)
    with naming(weights[0].name):
        rounded = [
            quantize(sample, scheme, search=True, scale_dtype=dtype).dequantize() for scheme in schemes
        ]
    return [
        float((values - sample).square().sum() / sample.square().sum().clamp(min=1e-30)) for values in rounded
    ]


def measure_sensitivity(
    checkpoint: Checkpoint,
    ids: Tensor,
    calibrated: bool,
    device: torch.device,
    advance: Callable[[int], object],
) -> dict[str, float]:
    """For each module that the text reaches, the KL divergence for each unit of relative squared error.

    If `calibrated`, that allows for how much of its error calibration takes away.
    """
    model = _Fisher(checkpoint, calibrated, device, advance)
    with torch.enable_grad():
        logits = model.logits(ids).flatten(0, 1)
    if not logits.sum().isfinite():
        raise QmoeError("the model's logits are not finite on this text")
    generator = torch.Generator(device).manual_seed(0)
    gradient = logits.detach().softmax(-1)
    for probabilities in gradient.split(256):
        drawn = torch.multinomial(probabilities, 1, generator=generator)
        probabilities.scatter_add_(1, drawn, -torch.ones_like(drawn, dtype=gradient.dtype))
    logits.backward(gradient)
    return {name: cost / (2 * ids.numel()) * model.gains.get(name, 1.0) for name, cost in model.costs.items()}
