"""What mlx-lm expects of a model besides its quantized weights: names, norms and config keys."""

import re

import torch
from torch import Tensor

from qmoe_plugin.checkpoint.config import Config, text_config
from qmoe_plugin.checkpoint.dialects.mlx_models import shifted_norms
from qmoe_plugin.checkpoint.families import family_of
from qmoe_plugin.checkpoint.roles import Role, is_head, role_of
from qmoe_plugin.checkpoint.unused import is_unused


def refusal(module: str, config: Config) -> str | None:
    """Why mlx-lm needs this module in float, if it does."""
    if module.endswith(".kv_b_proj"):
        return "mlx-lm splits this projection by head, and would quantize it a second time"
    if role_of(module) is Role.ROUTER and "n_routed_experts" in text_config(config):
        return "mlx-lm keeps this family's routers in float"
    return None


def is_extra(name: str, config: Config) -> bool:
    """Whether mlx-lm has no use for a tensor, as for a second copy of a tied head."""
    return is_unused(name, config) or (is_head(name) and bool(text_config(config).get("tie_word_embeddings")))


def rearranged(name: str, tensor: Tensor, config: Config, dtype: torch.dtype) -> Tensor:
    """The inverse of the reader's `restore_tensor`."""
    if name.endswith("conv1d.weight") and tensor.ndim == 3 and tensor.shape[1] == 1:
        return tensor.mT
    # mlx-lm computes in the dtype of the norms that it uses. The others need not be rounded.
    norms, dtype = shifted_norms(config), torch.float32 if is_unused(name, config) else dtype
    return (tensor.float() + 1).to(dtype) if norms and re.search(norms, name) else tensor


def with_older_keys(config: Config) -> Config:
    """Add the keys that transformers wrote before version 5, which are the ones that mlx-lm reads."""
    older: Config = {}
    if isinstance(nested := config.get("text_config"), dict):
        config = config | {"text_config": with_older_keys(nested)}
    if "rope_theta" in (rope := dict(config.get("rope_parameters") or {})):
        older |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        kind = rope.get("rope_type", "default")
        older["rope_scaling"] = None if kind == "default" else {"type": kind} | rope
    needed = family_of(config).mlx_keys
    if "num_experts" in needed and "num_local_experts" in config:
        older["num_experts"] = config["num_local_experts"]
    if "head_dim" in needed:
        older["head_dim"] = config["hidden_size"] // config["num_attention_heads"]
    if "dtype" in config:
        older["torch_dtype"] = config["dtype"]
    return older | config
