"""The transformers model that a checkpoint describes, on the meta device."""

import json
import re
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import MAX_SIZE, check_count, explained
from qmoe_plugin.checkpoint.reader import Checkpoint
from qmoe_plugin.models import compat


class UnknownFamily(QmoeError):
    """transformers has no model for the checkpoint."""


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype | None = None) -> PreTrainedModel:
    """No code that comes with the checkpoint is run."""
    config = _read_config(checkpoint)
    with explained("transformers cannot build the model in config.json"):
        model = _build(checkpoint, config, dtype or checkpoint.dtype)
    _check_settings(model)
    return model


def _check_settings(model: PreTrainedModel) -> None:
    """Settings that may be null or zero where nothing uses them, and that a model first reads as it runs."""
    config = model.config.get_text_config()
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        check_count("in config.json, `attention_chunk_size`", config.attention_chunk_size, 1, MAX_SIZE)
    for router in (module for module in model.modules() if hasattr(module, "topk_group")):
        groups, experts = router.num_group, router.num_experts
        if getattr(router, "topk_method", None) == "greedy" or (config.model_type, groups) == ("axk2", None):
            continue
        check_count("in config.json, `n_group`", groups, 1, experts)
        check_count("in config.json, `topk_group`", router.topk_group, 1, groups)
        if experts % groups:
            raise QmoeError(f"in config.json, `n_group` must divide the {experts} experts, found {groups}")


def _build(checkpoint: Checkpoint, config: PreTrainedConfig, dtype: torch.dtype) -> PreTrainedModel:
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    # mlx-lm keeps a multimodal config, but only the language model's tensors.
    if hasattr(config, "vision_config") and not any(re.search("vis(ion|ual)", x) for x in checkpoint.raw):
        named, config = None, config.get_text_config()
    with torch.device("meta"):
        if (model := compat.from_config(named, config, dtype)) is None:
            raise UnknownFamily(f"transformers has no language model for `model_type` {config.model_type!r}")
        return model


def _read_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    family = checkpoint.config.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UnknownFamily(
            f"transformers {transformers.__version__} does not know the `model_type` {family!r} in "
            "config.json, and qmoe runs no code that comes with a checkpoint"
        )
    # Only from a file does transformers apply its corrections for older configs.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(checkpoint.float_config))
        with explained("transformers rejects config.json"):
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
