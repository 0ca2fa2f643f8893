"""What every dialect shares, which is all that a float checkpoint needs."""

import re
from dataclasses import replace
from typing import ClassVar

from qmoe_kernels import QmoeError
from qmoe_kernels.schemes import FLOAT
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint.config import Config
from qmoe_plugin.checkpoint.matrix import StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import RawTensor
from qmoe_plugin.checkpoint.stored import StoredTensor, StoredWeight

_QUANTIZATION_SUFFIX = re.compile(
    r"weight_(scale.*|global_scale|packed|shape|zero_point|g_idx)|input_(global_scale|scale|zero_point)"
    r"|q(weight|zeros|scale_.*)|scale_inv|activation_scale|scales|biases|blocks|g_idx"
)


class Dialect:
    """A checkpoint format. A subclass names itself and implements `quantized`."""

    name: ClassVar[str] = "float"
    unused: ClassVar[tuple[str, ...]] = ()
    """Suffixes that a quantized module may have without their being part of its weight."""

    def __init__(self, settings: Config, config: Config) -> None:
        """Check the quantization `settings` of a `config`, and refuse what is not supported."""

    def quantized(self, module: Module) -> StoredMatrix:
        """The matrix of a module whose tensors are not just a float weight."""
        parts = ", ".join(f"{part.name} ({part})" for part in module.parts.values())
        raise QmoeError(f"config.json has no `quantization_config` to say how to read {parts}")

    def rename(self, name: str) -> str:
        """A tensor's name in a float checkpoint of the family."""
        return name

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        """Take out modules that the producer rearranged, and give the weights that they came from."""
        return modules, {}

    def restore_tensor(self, name: str, tensor: RawTensor) -> StoredTensor:
        """A tensor with the values that it has in a float checkpoint of the family."""
        return tensor if tensor.name == name else replace(tensor, name=name)

    def holds_matrix(self, module: Module) -> bool:
        weight = module.parts.get("weight")
        return (weight is not None and len(weight.shape) == 2) or _is_quantized(module)

    def describe(self, module: Module) -> tuple[StoredMatrix, dict[str, RawTensor]]:
        """A module's matrix, and its tensors that are no part of that, such as a bias."""
        for suffix, part in module.parts.items():
            if suffix.endswith("pre_quant_scale"):
                raise QmoeError(f"{part.name}: inputs scaled by `pre_quant_scale` are not supported")
        if _is_quantized(module):
            matrix = self.quantized(module)
        else:
            weight = module.matrix("weight", *FLOAT_DTYPES)
            matrix = StoredMatrix(module.name, (weight.shape[0], weight.shape[1]), FLOAT, weight)
        used = {source.name for source in matrix.sources}
        others = {
            s: part for s, part in module.parts.items() if part.name not in used and s not in self.unused
        }
        for suffix, part in others.items():
            if _QUANTIZATION_SUFFIX.fullmatch(suffix):
                raise QmoeError(f"{part.name} is unexpected: {self.name} stores none for {matrix.scheme}")
        return matrix, others

    def describe_expert(self, module: Module) -> StoredMatrix:
        matrix, others = self.describe(module)
        for suffix, part in others.items():
            if suffix != "bias":
                raise QmoeError(f"{part.name} is unexpected in a {self.name} checkpoint's experts")
        return matrix


def _is_quantized(module: Module) -> bool:
    weight = module.parts.get("weight")
    coded = weight is not None and weight.dtype not in FLOAT_DTYPES and len(weight.shape) == 2
    return coded or any(map(_QUANTIZATION_SUFFIX.fullmatch, module.parts))
