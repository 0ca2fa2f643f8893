"""Rounding each weight for the inputs that it really sees, in one pass over the calibration text.

A weight is quantized when the pass reaches it, and the pass goes on with the result. So later weights see
the inputs that they will see when served.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.quantizers import InputMoments
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.convert.arithmetic import product
from qmoe_plugin.convert.kept import KeptWeight
from qmoe_plugin.convert.moments import MomentEstimator
from qmoe_plugin.convert.plan import planned_weights
from qmoe_plugin.convert.planned import round_for_inputs
from qmoe_plugin.evaluate.streamed import StreamedModel, Use

# How many weights are rounded together. A GPU has to be given much, since each column takes launches.
_ON_A_CPU, _ON_A_GPU = 1 << 21, 1 << 26


class _Calibration(StreamedModel):
    def __init__(
        self,
        checkpoint: Checkpoint,
        writer: Writer,
        length: int,
        device: torch.device,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(checkpoint, device, advance)
        self._planned = {weight.name: weight for weight in planned_weights(writer)}
        self._moments = MomentEstimator(length)
        self.weights_at_a_time = _ON_A_CPU if device.type == "cpu" else _ON_A_GPU
        self._looked_up: set[str] = set()

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        """In the source's values, since an embedding that is also the head is rounded last."""
        self._looked_up.add(stored.name)
        return super().look_up(stored, ids)

    def project_each(self, uses: Sequence[Use]) -> list[Tensor]:
        made, outputs = self._make_missing(uses), []
        for stored, inputs in uses:
            if role_of(stored.name) is Role.EMBEDDING:
                outputs.append(inputs.rows[:, :1])  # Nothing needs the logits.
            else:
                weight = made.get(stored.name) or self._planned[stored.name].make()
                outputs.append(product(inputs.rows, values_of(weight.to(self.device)).T))
        return outputs

    def _make_missing(self, uses: Sequence[Use]) -> dict[str, QuantizedTensor]:
        """Those of these weights that have yet to get their files. Like ones are rounded together."""
        made, alike = {}, defaultdict(list)
        for stored, inputs in uses:
            weight, peak = self._planned[stored.name], 0.0
            if not isinstance(weight, KeptWeight) or weight.file.exists():
                continue
            if weight.needs_input_scale and len(seen := (inputs.pool or inputs).rows):
                peak = float(seen.abs().max())
            if not weight.is_rounded:
                made[weight.name] = weight.keep(weight.make(peak))
                continue
            moments = self._moments(inputs)
            if weight.name in self._looked_up:
                moments = _also_for_lookups(moments.moments)
            alike[weight.scheme, weight.shape].append((weight, moments, peak))
        for batch in alike.values():
            weights, each_moments, peaks = zip(*batch, strict=True)
            for weight, rounded in zip(weights, round_for_inputs(weights, each_moments, peaks), strict=True):
                made[weight.name] = weight.keep(rounded)
        return made


def _also_for_lookups(moments: Tensor) -> InputMoments:
    """A lookup wants each value right, as uncorrelated inputs of one size would."""
    return InputMoments(moments + torch.eye(len(moments)).to(moments) * moments.diagonal().median())


@torch.no_grad()
def calibrate(
    checkpoint: Checkpoint,
    writer: Writer,
    ids: Tensor,
    device: torch.device,
    advance: Callable[[int], object],
) -> None:
    """Fill the files of a plan from `with_files`. Those that an earlier call filled are used as they are."""
    _Calibration(checkpoint, writer, ids.shape[1], device, advance).logits(ids)
