"""Every use of transformers' private names."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

_HIDDEN: dict[str, type] = {
    "_modules": dict,
    "_parameters": dict,
    "_buffers": dict,
    "all_tied_weights_keys": dict,
    "_keys_to_ignore_on_load_unexpected": set,
    "_keys_to_ignore_on_load_missing": set,
    "_weight_conversions": list,
    "_use_kernels": bool,
    "_kernels_mode": type(None),
    "_kernels_device": type(None),
}


def from_config(
    named: Any, config: PreTrainedConfig, dtype: torch.dtype, **options: Any
) -> PreTrainedModel | None:
    """The model of the class `named` if that is one, else the config's language model if it has one."""
    if hasattr(named, "_from_config"):
        return named._from_config(config, dtype=dtype, **options)
    if type(config) in AutoModelForCausalLM._model_mapping:
        return AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    unlisted = getattr(transformers, type(config).__name__.replace("Config", "ForCausalLM"), None)
    return unlisted and unlisted._from_config(config, dtype=dtype, **options)


def kept_in_float32(model: PreTrainedModel) -> Iterable[str]:
    """Globs over the tensors that are not to have the config's dtype."""
    return model._get_dtype_plan(model.config.dtype)


def ignored_on_load(model: Any) -> Iterable[str]:
    """Regexes for the stored tensors that the model has no use for."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def mark_initialized(module: Any, initialized: bool) -> None:
    """`initialize_weights` skips a module that is."""
    module._is_hf_initialized = initialized


def forget_ties(model: PreTrainedModel) -> None:
    model._tied_weights_keys, model.all_tied_weights_keys = None, {}


def hide_from_loader(model: PreTrainedModel) -> Callable[[], None]:
    """Leave transformers' loader nothing to read, allocate or report. The result undoes that."""
    state = vars(model)
    before = {name: state[name] for name in _HIDDEN if name in state}
    state.update({name: kind() for name, kind in _HIDDEN.items()})
    model._keys_to_ignore_on_load_unexpected = model._keys_to_ignore_on_load_missing = {""}
    model.register_parameter("placeholder", torch.nn.Parameter(torch.empty(0, device="cpu")))  # For `device`.

    def restore() -> None:
        for name in _HIDDEN:
            state.pop(name, None)
        state.update(before)

    return restore


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, outputs: Tensor, numbers: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(outputs, numbers)


def has_adapter(model: PreTrainedModel) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def attention_of(model: Any) -> str:
    """The name of the attention function that its text layers use."""
    return model.config.get_text_config()._attn_implementation
