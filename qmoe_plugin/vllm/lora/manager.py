"""Giving vLLM's manager of adapters our layers of experts in place of its own.

Its own would split experts evenly, where ours split at block edges, and know nothing of act-order.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.model_executor.layers.fused_moe import MoERunner

from qmoe_kernels import QmoeError
from qmoe_kernels.selfcheck import check
from qmoe_plugin.checkpoint.families import family_of
from qmoe_plugin.vllm import compat
from qmoe_plugin.vllm.board import calling
from qmoe_plugin.vllm.experts import QmoeMoEMethod
from qmoe_plugin.vllm.lora.experts import AdaptedExperts, TokenSlots
from qmoe_plugin.vllm.lora.layouts import Layout
from qmoe_plugin.vllm.lora.reading import Places


class Refiller(nn.Module):
    """Joins the model, to hear of reloads."""

    def __init__(self, layers: list[AdaptedExperts]) -> None:
        super().__init__()
        self._layers = layers

    def process_weights_after_loading(self) -> None:
        for layer in self._layers:
            layer.refill()


def prepare_for_adapters(model: Any, vllm_config: Any) -> None:
    """For a model that has no weights yet. vLLM makes its manager once they are loaded."""
    layers = {
        name: module.routed_experts
        for name, module in model.named_modules()
        if isinstance(module, MoERunner)
        and isinstance(module.routed_experts.quant_method, QmoeMoEMethod)
        and module.moe_config.is_lora_enabled
    }
    for layer in layers.values():
        _check_exchange(layer.moe_config)
    # With these two settings, the manager leaves the experts alone.
    config, targets = vllm_config.lora_config, vllm_config.lora_config.target_modules
    for layer in layers.values():
        layer.moe_config.is_lora_enabled = False
    if targets is not None:
        ours = {spelling for name in layers for spelling in (name, name.rpartition(".")[2])}
        config.target_modules = [target for target in targets if target not in ours]

    def join(manager: Any) -> None:
        config.target_modules = targets
        _join(manager, calling(WorkerLoRAManager), layers, vllm_config)

    _when_managed(model, join)


def _check_exchange(moe: Any) -> None:
    """vLLM sends a token's slot along with the token in only one kind of exchange."""
    parallel = moe.moe_parallel_config
    refused = {
        f"the all-to-all back end {parallel.all2all_backend}; use allgather_reducescatter": (
            parallel.use_all2all_kernels
            and parallel.all2all_backend not in ("allgather_reducescatter", "naive")
        ),
        "sequence-parallel experts (tensor, data and expert parallelism at once)": moe.is_sequence_parallel,
        "prefill context parallelism": moe.pcp_size > 1,
    }
    for feature, asked in refused.items():
        if asked:
            raise QmoeError(
                f"LoRA on experts does not work with {feature}. "
                "To adapt only other layers, list them in --lora-target-modules"
            )


def _when_managed(model: Any, callback: Callable[[Any], None]) -> None:
    """A manager's last step is to set `model.lora_manager`. Until then the model has a class that notices."""
    kind = type(model)

    def notice(self: Any, manager: Any) -> None:
        self.__class__ = kind
        self.lora_manager = manager
        callback(manager)

    namespace = {"__module__": kind.__module__, "lora_manager": property(lambda _: None, notice)}
    model.__class__ = type(kind.__name__, (kind,), namespace)


def _join(manager: Any, worker: Any, layers: Mapping[str, Any], vllm_config: Any) -> None:
    family = family_of(vllm_config.model_config.hf_config.to_dict())
    tokens = (
        vllm_config.scheduler_config.max_num_batched_tokens * vllm_config.parallel_config.data_parallel_size
    )
    experts, trials = {}, []
    for name, layer in layers.items():
        if (punica := compat.punica_wrapper_of(manager, name)) is None:
            continue
        slots, kernel = TokenSlots(punica), layer.quant_method.moe_kernel
        adapted = AdaptedExperts(layer.quantized, vllm_config.lora_config, slots, manager.device)
        kernel.fused_experts.experts = adapted
        if hasattr(kernel.prepare_finalize, "set_lora_context"):
            kernel.prepare_finalize.set_lora_context(slots)
        # Under the layer's own name, vLLM would fill it with dummy adapters in the layout of a linear layer.
        manager.register_module(f"{name}.adapters", adapted)
        experts[f"{name}.adapters"] = adapted, _layout_of(layer, family.interleaved)
        trials += adapted.trials(vllm_config.model_config.dtype, layer.top_k, tokens)
    check(trials)
    manager.model.adapter_refiller = Refiller([layer for layer, _ in experts.values()])
    if experts:
        # vLLM refuses an adapter with a name that is not in this list.
        endings = {ending for _, layout in experts.values() for ending in layout.endings}
        manager.packed_modules_mapping["experts"] = sorted(f"experts{ending}" for ending in endings)
    compat.read_adapters_as(worker, Places(manager, experts).model_class())


def _layout_of(layer: Any, interleaved: bool) -> Layout:
    moe, gated = layer.moe_config, layer.quantized.activation.gated
    # Without a gate, vLLM gives up the gate's place.
    gates, ups = ("gate_proj", "w1", layer.ckpt_gate_proj_name), ("up_proj", "w3", layer.ckpt_up_proj_name)
    names = (gates, ups) if gated else ((), ("up_proj", "w1", layer.ckpt_gate_proj_name))
    downs = "down_proj", "w2", layer.ckpt_down_proj_name
    roles = {name: role for role, spellings in enumerate((*names, downs)) for name in spellings}
    sizes = layer.quantized.num_experts, moe.hidden_dim_unpadded, moe.intermediate_size
    return Layout(*sizes, gated, roles, interleaved, layer.apply_router_weight_on_input)
