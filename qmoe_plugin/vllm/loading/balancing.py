"""Expert load balancing: which stored expert each place holds, and whether vLLM can move them.

vLLM moves an expert by copying its row of every parameter of the layer, through one buffer that is shaped
for the first layer. Packed weights have such rows, but only experts of one format can trade places.
"""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn
from vllm.distributed import get_ep_group
from vllm.distributed.eplb.eplb_state import EplbState
from vllm.model_executor.models.interfaces import get_mixture_of_experts_model

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import StoredExperts
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.vllm.loading.install import signature_of
from qmoe_plugin.vllm.loading.reloading import expert_formats

_REMEDY = "remove --enable-eplb, or give all experts one scheme with a recipe or `qmoe convert`"


def _is_balanced(layer: Any) -> bool:
    return layer.moe_config.moe_parallel_config.enable_eplb


def placement(model: nn.Module, layer: Any) -> Sequence[int] | None:
    """The stored number of each of a layer's experts, redundant ones included, as they lie now."""
    if not _is_balanced(layer):
        return None
    moe, balanced = layer.moe_config, get_mixture_of_experts_model(model)
    for index, runner in enumerate(balanced.moe_layers if balanced else ()):
        if getattr(runner, "routed_experts", None) is not layer:
            continue
        if (table := runner.eplb_state.logical_to_physical_map) is not None:
            held = {place: number for number, places in enumerate(table.tolist()) for place in places}
            return [held[place] for place in range(moe.num_experts)]
        if (planned := getattr(balanced, "initial_physical_to_logical_map", lambda: None)()) is not None:
            return planned[index].tolist()
    redundant = moe.num_experts - moe.num_logical_experts
    return EplbState.build_initial_global_physical_to_logical_map(moe.num_logical_experts, redundant)


def check_movable(experts: Sequence[tuple[Any, StoredExperts]], builder: Builder, vllm_config: Any) -> None:
    """From the headers. Under a fixed placement, only the experts of each layer must be alike."""
    first: dict[str, tuple[str, str]] = {}
    for layer, stored in experts:
        if not _is_balanced(layer):
            continue
        if not vllm_config.parallel_config.eplb_config.rebalance:
            first.clear()
        for place, found in expert_formats(stored, builder).items():
            name, expected = first.setdefault(place.partition(".")[2], (f"{stored.name}.{place}", found))
            if found != expected:
                raise QmoeError(
                    f"expert load balancing moves only experts of one format, but {name} is {expected} "
                    f"and {stored.name}.{place} is {found}; {_REMEDY}"
                )


def check_same_layout(layers: Sequence[Any], vllm_config: Any) -> None:
    """What headers cannot tell, such as whether gate and up share input scales and so are packed as one."""
    layouts = {layer.layer_name: signature_of(layer.quantized) for layer in filter(_is_balanced, layers)}
    if not layouts or not vllm_config.parallel_config.eplb_config.rebalance:
        return
    group = get_ep_group()
    ranks: list[Any] = [None] * group.world_size
    dist.all_gather_object(ranks, layouts, group.cpu_group)
    (first, expected), *_ = ranks[0].items()
    for rank, theirs in enumerate(ranks):
        if name := next((name for name, layout in theirs.items() if layout != expected), None):
            raise QmoeError(
                f"expert load balancing moves only experts of one layout, but {name} on rank {rank} differs "
                f"from {first} on rank 0, as it may by its input scales or act-order; {_REMEDY}"
            )


def check_reloadable(vllm_config: Any) -> None:
    parallel = vllm_config.parallel_config
    if parallel.enable_eplb and parallel.eplb_config.use_async and parallel.eplb_config.rebalance:
        raise QmoeError(
            "a transfer of experts in the background could bring the old weights back after a reload; "
            "serve with --eplb-config.use_async=false, or restart"
        )
