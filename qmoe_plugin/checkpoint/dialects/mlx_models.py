"""Undoing what mlx-lm and mlx-vlm change besides quantizing: names, norms, axes and latent attention."""

import re

import torch

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.dialects.base import Dialect
from qmoe_plugin.checkpoint.dialects.mlx_modules import dropped_biases, unfused, without_shared_expert
from qmoe_plugin.checkpoint.experts import unstack
from qmoe_plugin.checkpoint.families import family_of, renamed
from qmoe_plugin.checkpoint.matrix import DerivedWeight, StoredMatrix
from qmoe_plugin.checkpoint.modules import Module
from qmoe_plugin.checkpoint.raw import DerivedTensor, RawTensor
from qmoe_plugin.checkpoint.rearranged import computed
from qmoe_plugin.checkpoint.stored import StoredTensor, StoredWeight

_NESTED_CONFIGS = {"text_config", "vision_config", "thinker_config"}


def shifted_norms(config: Config) -> str | None:
    """A regex that finds the norms that MLX stores with 1 added, if the family has any."""
    if norms := family_of(config).mlx_norms:
        return rf"^(?!.*vis(ion|ual)).*{norms}"
    # mlx-vlm does the same inside other families' multimodal models.
    norms = family_of(text_config(config)).mlx_norms
    return norms and rf"^language_model\..*{norms}"


def refuse_folded_multipliers(config: Config) -> None:
    """mlx-lm multiplies Falcon-H1's weights by the config's multipliers, which other models apply again."""
    for key, value in config.items() if family_of(config).mlx_folds else ():
        factors = value if isinstance(value, list) else [value]
        if "multiplier" in key and any(factor not in (1, None) for factor in factors):
            raise QmoeError(
                f"{config['model_type']} is not supported in MLX, which folds `{key}` into the weights"
            )


def _latent_projection(name: str, heads: list[tuple[StoredMatrix, StoredMatrix]]) -> DerivedWeight:
    """`kv_b_proj`, from each head's `embed_q` [rank, nope] and `unembed_out` [value, rank].

    The groups of `embed_q` run down the columns of `kv_b_proj`, which no scheme can express. So it is
    read as float32, which keeps the values exact.
    """

    def compute() -> torch.Tensor:
        return torch.cat(
            [x for key, value in heads for x in (key.read().dequantize().T, value.read().dequantize())]
        )

    (_, nope), (value, rank) = (half.shape for half in heads[0])
    nbytes = sum(half.nbytes for head in heads for half in head)
    return computed(name, (len(heads) * (nope + value), rank), nbytes, compute)


class MlxModel(Dialect):
    """A model saved by mlx-lm. On its own, one that was left in float."""

    def __init__(self, settings: Config, config: Config) -> None:
        if config.get("model_file"):
            raise QmoeError("`model_file` leaves the tensors' meaning to code that comes with the checkpoint")
        self.text_config = text_config(config)
        self._family = family_of(config)
        self._renames = dict(self._family.mlx_renames)
        if not config.keys() & _NESTED_CONFIGS and not any("language_model" in x for x in self._renames):
            # mlx-vlm gives a model without towers the prefix all the same.
            self._renames = {r"^language_model\.": ""} | self._renames
        self._norms = shifted_norms(config)
        if reason := self._family.mlx_refusal:
            raise QmoeError(f"{config.get('model_type')} is not supported in MLX: {reason}")

    def rename(self, name: str) -> str:
        return renamed(name, self._renames)

    def restore(self, modules: list[Module]) -> tuple[list[Module], dict[str, StoredWeight]]:
        if self._is_converted([part for module in modules for part in module.parts.values()]):
            refuse_folded_multipliers(self.text_config)
        else:
            self._norms = None
        modules = [part for module in modules for part in without_shared_expert(module, self.text_config)]
        modules = [part for module in modules for part in unfused(module, self._family, self.text_config)]
        modules += dropped_biases(modules, self._family)
        by_name, weights = {module.name: module for module in modules}, {}
        for attention in sorted({m.name.rpartition(".")[0] for m in modules if _is_latent(m)}):
            halves = []
            for name in (f"{attention}.embed_q", f"{attention}.unembed_out"):
                if name not in by_name:
                    raise QmoeError(f"{name}.weight is missing")
                halves.append([self.describe_expert(head) for head in unstack(by_name.pop(name))])
            keys, values = halves
            if len(keys) != len(values) or keys[0].shape[0] != values[0].shape[1]:
                raise QmoeError(f"{attention}: embed_q and unembed_out differ in heads or in latent rank")
            name = f"{attention}.kv_b_proj"
            weights[name] = _latent_projection(name, list(zip(keys, values, strict=True)))
        return list(by_name.values()), dict(weights)

    def _is_converted(self, tensors: list[RawTensor]) -> bool:
        """Whether mlx-lm takes the values as they are, or still has to change them when it loads."""
        if any(x.name.endswith("conv1d.weight") and not _is_swapped(x) for x in tensors):
            return False
        unconverted = family_of(self.text_config).mlx_unconverted
        # qmoe's writer changes Step's values but not its block's name.
        if not unconverted or any(".moe.switch_mlp." in x.name for x in tensors):
            return True
        return not any(re.search(unconverted, x.name) for x in tensors)

    def restore_tensor(self, name: str, tensor: RawTensor) -> StoredTensor:
        if _is_swapped(tensor):
            tensor = tensor.view(lambda layout: layout.mT)
        elif _has_channels_last(tensor):
            tensor = tensor.view(lambda layout: layout.movedim(-1, 1))
        elif self._norms and re.search(self._norms, name):
            return DerivedTensor(name, tensor.shape, torch.float32, lambda: tensor.read().float() - 1)
        return super().restore_tensor(name, tensor)


def _is_latent(module: Module) -> bool:
    return module.name.endswith((".embed_q", ".unembed_out"))


def _has_channels_last(tensor: RawTensor) -> bool:
    """MLX keeps a square kernel as [out, (T,) H, W, in], and torch as [out, in, (T,) H, W]."""
    shape = tensor.shape
    return tensor.name.endswith(".weight") and len(shape) in (4, 5) and shape[-3] == shape[-2] != shape[-1]


def _is_swapped(tensor: RawTensor) -> bool:
    """MLX keeps a depthwise convolution as [channels, width, 1], and torch as [channels, 1, width]."""
    is_kernel = tensor.name.endswith(("conv1d.weight", "conv.weight"))
    return is_kernel and len(tensor.shape) == 3 and tensor.shape[-1] == 1
