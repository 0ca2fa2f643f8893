"""vLLM's settings for a model that is larger than its device."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.model_executor.offloader import UVAOffloader

from qmoe_kernels import QmoeError
from qmoe_kernels.backends import default_backend
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.evaluate.footprint import footprint_of
from qmoe_plugin.evaluate.room import KvCache, room_for_experts
from qmoe_plugin.loading.builder import Builder, Share
from qmoe_plugin.loading.offload import Offload, Wish, plan_offload
from qmoe_plugin.sizes import as_bytes
from qmoe_plugin.vllm import settings

logger = init_logger("vllm.qmoe")

OPTION = """--additional-config '{"qmoe": {"expert_memory": "SIZE"}}'"""


def _local_ranks(parallel: Any) -> int:
    return parallel.local_world_size * max(parallel.data_parallel_size_local, 1)


def _bytes_to_free(vllm_config: Any, device: torch.device) -> int:
    asked = int(vllm_config.offload_config.uva.cpu_offload_gb * 2**30)
    if asked and device.type == "cpu" and default_backend(device) != "triton":
        logger.warning_once(
            "qmoe: --cpu-offload-gb has nothing to do, since the weights are in host memory. "
            "To keep experts on disk, pass %s",
            OPTION,
        )
        return 0
    return asked


def choose_offload(
    vllm_config: Any, checkpoint: Checkpoint, builder: Builder, shares: Sequence[Share], rest: int
) -> Offload | None:
    """For a rank that has yet to load these `shares` of experts, and `rest` bytes of other weights."""
    parallel, cache, device = vllm_config.parallel_config, vllm_config.cache_config, builder.device
    asked, ranks = settings.read_options(vllm_config).expert_memory, _local_ranks(parallel)
    budget, to_free = (
        None if asked is None else as_bytes(asked, "expert_memory"),
        _bytes_to_free(vllm_config, device),
    )
    if not shares:
        return None
    token_bytes = (footprint_of(checkpoint).kv_bytes_per_token or 0) // parallel.pipeline_parallel_size
    heads = (
        vllm_config.model_config.get_num_kv_heads(parallel)
        / vllm_config.model_config.get_total_num_kv_heads()
    )
    kv = KvCache.of(
        token_bytes if vllm_config.model_config.use_mla else int(token_bytes * heads),
        vllm_config.model_config.max_model_len,
    )
    share = cache.resolved_gpu_memory_utilization
    if fixed := cache.kv_cache_memory_bytes:
        kv, share = KvCache(fixed, fixed), 1.0
    room = room_for_experts(device, rest, kv, share, ranks)
    if vllm_config.speculative_config is not None:
        # A draft stays resident, and is most often one more layer.
        room = room._replace(budget=room.budget - max(map(builder.share_bytes, shares)) - rest // 4)
    wish = Wish(OPTION, budget, to_free, ranks if device.type == "cpu" else 1)
    offload = plan_offload(checkpoint, builder, shares, wish, room)
    if offload is not None and parallel.enable_eplb:
        raise QmoeError(
            "the experts are to be offloaded, and load balancing cannot move those; remove --enable-eplb"
        )
    return offload


def plain_offloader(vllm_config: Any, device: torch.device, offload: Offload | None) -> Any:
    """vLLM's own, for as much of `--cpu-offload-gb` as experts do not make up. None if they do."""
    if (left := _bytes_to_free(vllm_config, device) - (offload.freed if offload else 0)) <= 0:
        return None
    if not (offloader := UVAOffloader(left)).uva_offloading and device.type != "cpu":
        raise QmoeError(
            "--cpu-offload-gb asks for more than the experts, and this system cannot map host memory"
        )
    return offloader
