"""The transformers model that a checkpoint describes, on the meta device."""

import json
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import MAX_SIZE, Config, check_count, explained, read_json
from qmoe_plugin.checkpoint.reader import Checkpoint
from qmoe_plugin.models import compat
from qmoe_plugin.models.pruning import prune


class UnknownFamily(QmoeError):
    """transformers has no model for the checkpoint."""


def empty_model(
    checkpoint: Checkpoint,
    dtype: torch.dtype | None = None,
    by_architecture: bool = True,
    attention: str | None = None,
) -> PreTrainedModel:
    """No code that comes with the checkpoint is run. `by_architecture` allows an unknown `model_type`."""
    config = _read_config(checkpoint, by_architecture)
    # mlx-lm keeps a multimodal config, but only the language model's tensors.
    text_only = hasattr(config, "vision_config") and not any(
        re.search("vis(ion|ual)", x) for x in checkpoint.raw
    )
    with explained("transformers cannot build the model in config.json"):
        model = _build(config, dtype or checkpoint.dtype, text_only, attention)
    prune(model, checkpoint.config)
    _check_settings(model)
    return model


def with_towers(checkpoint: Checkpoint, model: nn.Module) -> PreTrainedModel | None:
    """The multimodal model of the config, if `model` is only its language model."""
    if "vision_config" not in checkpoint.config or hasattr(getattr(model, "config", None), "vision_config"):
        return None
    with suppress(QmoeError), explained("the towers"):
        return _build(_read_config(checkpoint), checkpoint.dtype)
    return None


def generation_config(checkpoint: Checkpoint) -> GenerationConfig | None:
    if not checkpoint.folder or not (path := checkpoint.folder / "generation_config.json").exists():
        return None
    with explained(f"transformers rejects {path}"):
        return GenerationConfig.from_dict(read_json(path))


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


def _build(
    config: PreTrainedConfig, dtype: torch.dtype, text_only: bool = False, attention: str | None = None
) -> PreTrainedModel:
    named = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if text_only:
        tied, named, config = getattr(config, "tie_word_embeddings", False), None, config.get_text_config()
        if tied:
            config.tie_word_embeddings = True
    options = {} if attention is None else {"attn_implementation": attention}
    with torch.device("meta"):
        if (model := compat.from_config(named, config, dtype, **options)) is None:
            raise UnknownFamily(f"transformers has no language model for `model_type` {config.model_type!r}")
        return model


def _under_known_name(config: Config) -> Config:
    """A model may be another family under its own `model_type`. Its architecture then says which."""
    family, architectures = config.get("model_type"), config.get("architectures")
    if isinstance(nested := config.get("text_config"), dict):
        config = config | {"text_config": _under_known_name(nested)}
    if isinstance(family, str) and family in transformers.CONFIG_MAPPING:
        return config
    first = architectures[0] if isinstance(architectures, list) and architectures else ""
    named = getattr(transformers, str(first), None)
    known = getattr(getattr(named, "config_class", None), "model_type", None)
    return config | {"model_type": known} if known else config


def _read_config(checkpoint: Checkpoint, by_architecture: bool = True) -> PreTrainedConfig:
    config = _under_known_name(checkpoint.float_config) if by_architecture else checkpoint.float_config
    family = config.get("model_type")
    if not isinstance(family, str) or family not in transformers.CONFIG_MAPPING:
        raise UnknownFamily(
            f"transformers {transformers.__version__} does not know the `model_type` {family!r} in "
            "config.json, and qmoe runs no code that comes with a checkpoint"
        )
    # Only from a file does transformers apply its corrections for older configs.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with explained("transformers rejects config.json"):
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)
