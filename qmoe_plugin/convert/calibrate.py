"""Rounding each weight for the inputs that it really sees, in one pass over the calibration text.

A weight is quantized when the pass reaches it, and the pass goes on with the result. So later weights see
the inputs that they will see when served.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor

from qmoe_kernels import QmoeError, QuantizedTensor
from qmoe_kernels.quantizers import InputMoments
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.headers import read_header
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import write_tensors
from qmoe_plugin.convert.plan import planned_weights
from qmoe_plugin.convert.planned import PlannedWeight
from qmoe_plugin.evaluate.streamed import Inputs, StreamedModel

_PRIOR_TOKENS = 2
"""For each input, the tokens' worth of belief in the prior. With less, experts overfit their few tokens."""

_FLAT_PRIOR_TOKENS = 16


class MomentEstimator:
    """Estimates of `InputMoments`, kept for as long as their inputs live."""

    def __init__(self) -> None:
        self._known: WeakKeyDictionary[Inputs, InputMoments] = WeakKeyDictionary()

    def __call__(self, inputs: Inputs) -> InputMoments:
        if inputs not in self._known:
            self._known[inputs] = InputMoments(self._estimate(inputs))
        return self._known[inputs]

    def _estimate(self, inputs: Inputs) -> Tensor:
        """The rows' own moments, drawn toward uncorrelated inputs and toward those of the whole layer."""
        rows = inputs.rows
        shares = rows.new_ones(len(rows)) if inputs.shares is None else inputs.shares.abs()
        pooled = self(inputs.pool).moments if inputs.pool else None
        if not shares.sum() > 0:
            return torch.eye(rows.shape[1], device=rows.device) if pooled is None else pooled
        shares = shares / shares.sum()
        count = 1 / float(shares.square().sum())
        moments = (rows * shares[:, None]).T @ rows
        if not moments.diagonal().sum().isfinite():
            raise QmoeError("the model's activations are not finite on this text")
        energy = moments.diagonal().lerp(
            moments.diagonal().mean(), _FLAT_PRIOR_TOKENS / (count + _FLAT_PRIOR_TOKENS)
        )
        trust = count / (count + _PRIOR_TOKENS * rows.shape[1])
        prior = (1 - trust) / (1 if pooled is None else 2)
        moments.mul_(trust).diagonal().add_(energy, alpha=prior)
        return moments if pooled is None else moments.add_(pooled, alpha=prior)


@dataclass(frozen=True)
class CalibratedWeight(PlannedWeight):
    """A planned weight that is kept in a file once made. One that the pass never reached has no inputs."""

    file: Path = Path()

    def make(self, inputs: InputMoments | None = None, input_peak: float = 0.0) -> QuantizedTensor:
        if not self.file.exists():
            return super().make(inputs, input_peak)
        tensors = {name: tensor.read() for name, tensor in read_header(self.file).tensors.items()}
        return QuantizedTensor(self.scheme, self.shape, input_scheme=self.input_scheme, **tensors)


class _Calibration(StreamedModel):
    def __init__(
        self, checkpoint: Checkpoint, writer: Writer, device: torch.device, advance: Callable[[int], object]
    ) -> None:
        super().__init__(checkpoint, device, advance)
        self._planned = {weight.name: weight for weight in planned_weights(writer)}
        self._moments = MomentEstimator()

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        # An embedding that is also the head is rounded for its rows, as a lookup needs.
        return self._finished(stored, None).to(self.device).dequantize_rows(ids)

    def project(self, stored: StoredWeight, inputs: Inputs) -> Tensor:
        finished = self._finished(stored, inputs)
        if role_of(stored.name) is Role.EMBEDDING:
            return inputs.rows[:, :1]  # Nothing needs the logits.
        return F.linear(inputs.rows, values_of(finished.to(self.device)).float())

    def _finished(self, stored: StoredWeight, inputs: Inputs | None) -> QuantizedTensor:
        weight = self._planned[stored.name]
        if not isinstance(weight, CalibratedWeight) or weight.file.exists():
            return weight.make()
        moments, peak = None, 0.0
        if inputs is not None and weight.is_rounded:
            moments = self._moments(inputs)
        if inputs is not None and weight.needs_input_scale and len(seen := (inputs.pool or inputs).rows):
            peak = float(seen.abs().max())
        made = weight.make(moments, peak).to("cpu")
        write_tensors(weight.file, made.tensors())
        return made


def with_files(writer: Writer, folder: Path) -> Writer:
    """The same plan, in which the weights that calibration affects have files in `folder`."""

    def keep(module: str, weight: StoredWeight) -> StoredWeight:
        assert isinstance(weight, PlannedWeight)
        if not weight.is_rounded and not weight.needs_input_scale:
            return weight
        planned = {field.name: getattr(weight, field.name) for field in fields(weight)}
        return CalibratedWeight(**planned, file=folder / hashlib.sha256(weight.name.encode()).hexdigest())

    return type(writer)(writer.contents.map(keep))


@torch.no_grad()
def calibrate(
    checkpoint: Checkpoint,
    writer: Writer,
    ids: Tensor,
    device: torch.device,
    advance: Callable[[int], object],
) -> None:
    """Fill the files of a plan from `with_files`. Those that an earlier call filled are used as they are."""
    _Calibration(checkpoint, writer, device, advance).logits(ids)
