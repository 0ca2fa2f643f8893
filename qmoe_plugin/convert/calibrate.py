"""Rounding each weight for the inputs that it really sees, in one pass over the calibration text.

A weight is quantized when the pass reaches it, and the pass goes on with the result. So later weights see
the inputs that they will see when served.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.quantizers import InputMoments
from qmoe_plugin.checkpoint import Checkpoint, StoredWeight
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.convert.arithmetic import fastest_dtype, product
from qmoe_plugin.convert.kept import KeptWeight
from qmoe_plugin.convert.moments import MomentEstimator
from qmoe_plugin.convert.plan import planned_weights
from qmoe_plugin.convert.planned import round_for_inputs
from qmoe_plugin.evaluate.streamed import StreamedModel, Use

# How many weights are rounded together. A GPU has to be given much, since each column takes launches.
_ON_A_CPU, _ON_A_GPU = 1 << 21, 1 << 26


class Calibration(StreamedModel):
    """`length` is that of the text's windows."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        writer: Writer,
        length: int,
        device: torch.device,
        advance: Callable[[int], object],
    ) -> None:
        super().__init__(checkpoint, device, advance, fastest_dtype(device))
        self.planned = {weight.name: weight for weight in planned_weights(writer)}
        self._moments = MomentEstimator(length)
        self.weights_at_a_time = _ON_A_CPU if device.type == "cpu" else _ON_A_GPU
        self._looked_up: set[str] = set()

    @torch.no_grad()
    def run(self, ids: Tensor) -> None:
        """Fill the files of a plan from `with_files`. Those of an earlier run are used as they are."""
        self.logits(ids)

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        """In the source's values, since an embedding that is also the head is rounded last."""
        self._looked_up.add(stored.name)
        return super().look_up(stored, ids)

    def project_each(self, uses: Sequence[Use]) -> list[Tensor]:
        return [
            inputs.rows[:, :1]  # Nothing needs the logits.
            if role_of(stored.name) is Role.EMBEDDING
            else product(inputs.rows, values_of(weight.to(self.device)).T)
            for (stored, inputs), weight in zip(uses, self.rounded(uses, {}), strict=True)
        ]

    def rounded(self, uses: Sequence[Use], changed: Mapping[str, Tensor]) -> list[QuantizedTensor]:
        """As they will be written. `changed` has values to round in place of the source's, by name."""
        made, alike = {}, defaultdict(list)
        for stored, inputs in uses:
            weight, peak = self.planned[stored.name], 0.0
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
            for weight, new in zip(
                weights, round_for_inputs(weights, each_moments, peaks, changed), strict=True
            ):
                made[weight.name] = weight.keep(new)
        return [made.get(stored.name) or self.planned[stored.name].make() for stored, _ in uses]


def _also_for_lookups(moments: Tensor) -> InputMoments:
    """A lookup wants each value right, as uncorrelated inputs of one size would."""
    return InputMoments(moments + torch.eye(len(moments)).to(moments) * moments.diagonal().median())
