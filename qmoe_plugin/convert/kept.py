"""Planned weights that are kept in files once they are made, so that a killed job can resume."""

import hashlib
from dataclasses import dataclass, fields
from pathlib import Path

from qmoe_kernels import QuantizedTensor
from qmoe_plugin.checkpoint import StoredWeight
from qmoe_plugin.checkpoint.headers import read_header
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import write_tensors
from qmoe_plugin.convert.planned import PlannedWeight


@dataclass(frozen=True)
class KeptWeight(PlannedWeight):
    """It is what `file` holds. Until there is one, it is rounded without data."""

    file: Path = Path()

    def make(self, input_peak: float = 0.0) -> QuantizedTensor:
        if not self.file.exists():
            return super().make(input_peak)
        tensors = {name: tensor.read() for name, tensor in read_header(self.file).tensors.items()}
        return QuantizedTensor(self.scheme, self.shape, input_scheme=self.input_scheme, **tensors)

    def keep(self, made: QuantizedTensor) -> QuantizedTensor:
        if not self.file.exists():
            write_tensors(self.file, made.to("cpu").tensors())
        return made


def with_files(writer: Writer, folder: Path) -> Writer:
    """The same plan, in which the weights that calibration affects have files in `folder`."""

    def keep(module: str, weight: StoredWeight) -> StoredWeight:
        assert isinstance(weight, PlannedWeight)
        if not weight.is_rounded and not weight.needs_input_scale:
            return weight
        planned = {field.name: getattr(weight, field.name) for field in fields(weight)}
        return KeptWeight(**planned, file=folder / hashlib.sha256(weight.name.encode()).hexdigest())

    return type(writer)(writer.contents.map(keep))
