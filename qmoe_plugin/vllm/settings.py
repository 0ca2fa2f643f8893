"""What the user asked of qmoe through vLLM's flags, and the vLLM features that qmoe refuses."""

import hashlib
import importlib.metadata
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from qmoe_kernels import QmoeError, Scheme
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.loading.recipe import load_recipe
from qmoe_plugin.vllm.names import PREFIX

LOAD_FORMATS = ("auto", "hf", "safetensors", "mistral", "dummy")
DEFAULT_RECIPE = "int8-g64-sym"


class ServingOptions(BaseModel):
    """The `qmoe` table of `--additional-config`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    recipe: str | None = None
    quantize_activations: bool = True
    expert_memory: StrictInt | str | None = None
    burst_ms: float = Field(100, ge=0, le=10_000)
    screen_head: bool = True


def read_options(vllm_config: Any) -> ServingOptions:
    try:
        return ServingOptions.model_validate(vllm_config.additional_config.get("qmoe", {}))
    except ValidationError as error:
        faults = "; ".join(f"{'.'.join(map(str, ('qmoe', *f['loc'])))}: {f['msg']}" for f in error.errors())
        raise QmoeError(
            f"--additional-config: {faults}. The options are {', '.join(ServingOptions.model_fields)}"
        ) from None


def named_recipe(quantization: str, options: ServingOptions) -> str | None:
    named = quantization.removeprefix(PREFIX) if quantization.startswith(PREFIX) else None
    if named and options.recipe:
        raise QmoeError(
            f"--quantization {quantization} and the recipe {options.recipe!r} both say how to quantize; "
            "use --quantization qmoe with a recipe"
        )
    return named or options.recipe


def choose_schemes(checkpoint: Checkpoint, model_config: Any, vllm_config: Any) -> dict[str, Scheme]:
    """What to quantize each float matrix to. A recipe's patterns are for the target's checkpoint only."""
    recipe = named_recipe(model_config.quantization, read_options(vllm_config))
    target = getattr(vllm_config.speculative_config, "target_model_config", None) or vllm_config.model_config
    is_apart = model_config.runner_type == "draft" and model_config.model != target.model
    if not checkpoint.is_quantized:
        rules = load_recipe(recipe or DEFAULT_RECIPE)
        return (replace(rules, modules={}) if is_apart else rules).resolve(checkpoint.modules())
    if recipe and not is_apart:
        raise QmoeError(
            f"the checkpoint is already quantized ({checkpoint.dialect}), and loading never requantizes "
            f"it to {recipe}; serve it with --quantization qmoe and no recipe, or use `qmoe convert`"
        )
    return {}


def check_load_format(load_format: str) -> None:
    if load_format not in LOAD_FORMATS:
        raise QmoeError(f"qmoe reads safetensors files itself; remove --load-format {load_format}")


def check_features(vllm_config: Any) -> None:
    offload = vllm_config.offload_config
    refused = {
        "changing the number of ranks (--enable-elastic-ep)": vllm_config.parallel_config.enable_elastic_ep,
        "offloading whole layers (--offload-group-size); use --cpu-offload-gb": (
            offload.prefetch.offload_group_size > 0
        ),
        "choosing what to offload (--cpu-offload-params); experts always go first": (
            offload.uva.cpu_offload_params - {"experts"}
        ),
        "--cpu-offload-gb together with expert_memory; give one of them": (
            offload.uva.cpu_offload_gb > 0 and read_options(vllm_config).expert_memory is not None
        ),
        "weight transfer (--weight-transfer-config)": vllm_config.weight_transfer_config is not None,
        "zaya_fp8_lm_head": vllm_config.additional_config.get("zaya_fp8_lm_head"),
        "vLLM's online quantization (--quantization-config)": (
            vllm_config.model_config.quantization_config is not None
        ),
    }
    for feature, asked in refused.items():
        if asked:
            raise QmoeError(f"qmoe does not support {feature}")


def extend_compile_key(vllm_config: Any, *facts: object) -> None:
    """Make vLLM's cache of compiled graphs depend on `facts`. It hashes `additional_config`."""
    extra = vllm_config.additional_config
    text = repr((extra.get("qmoe_digest"), importlib.metadata.version("qmoe"), facts))
    extra["qmoe_digest"] = hashlib.sha256(text.encode()).hexdigest()
