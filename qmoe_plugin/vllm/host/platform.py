"""The platform class: defaults for a machine without a GPU, and what is refused there."""

import os
from typing import TYPE_CHECKING, Any, get_args

import psutil
from vllm import envs
from vllm.logger import init_logger
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import CpuArchEnum

from qmoe_kernels.errors import QmoeError
from qmoe_plugin.vllm import compat
from qmoe_plugin.vllm.board import INCOMPLETE, Board, ask_for_scheduler, calling

from . import families
from .errors import unsupported

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.selector import AttentionSelectorConfig

# vLLM prints only the loggers under its own name.
logger = init_logger("vllm.qmoe.host")


def _binds_threads() -> bool:
    return envs.VLLM_CPU_OMP_THREADS_BIND != "nobind"


class HostPlatform(CpuPlatform):
    simple_compile_backend = "eager"  # Naming Inductor would import it.

    def __init__(self) -> None:
        # vLLM reads these settings from the environment only, some before it has a config.
        os.environ.setdefault("VLLM_DISABLE_SHARED_EXPERTS_STREAM", "1")
        # vLLM's own binding needs a NUMA node for each rank.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
        # A forked process does not import vLLM again, but only a new one can bind its OpenMP threads.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn" if _binds_threads() else "fork")
        # vLLM takes an empty list for a GPU that is yet to be assigned, and would launch Triton kernels.
        if not os.environ.get("CUDA_VISIBLE_DEVICES", "").strip():
            os.environ.pop("CUDA_VISIBLE_DEVICES", None)

    @classmethod
    def get_cpu_architecture(cls) -> CpuArchEnum:
        """vLLM reaches for its own compiled ops on every architecture that it knows."""
        return CpuArchEnum.OTHER

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's libraries hold GPU code only."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    @classmethod
    def supports_eplb(cls) -> bool:
        return True

    @classmethod
    def check_and_update_eplb_config(cls, parallel_config: Any) -> None:
        balancing = parallel_config.eplb_config
        if balancing.communicator not in (None, "torch_gloo"):
            raise unsupported(f"moving experts with {balancing.communicator}", "Leave it unset.")
        # There is no device for a transfer to overlap with.
        balancing.communicator, balancing.use_async = "torch_gloo", False
        super().check_and_update_eplb_config(parallel_config)

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return psutil.Process().memory_info().rss

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return f"{__package__}.communicator.HostCommunicator"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{__package__}.lora.HostPunicaWrapper"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: "VllmConfig") -> None:
        """The smallest that the kernel takes, since a cached prefix is reused in whole blocks only."""
        from qmoe_kernels.cpu.host_ops import TILE

        if not vllm_config.cache_config.user_specified_block_size:
            vllm_config.cache_config.block_size = TILE
        if (model := vllm_config.model_config) is not None and model.is_hybrid:
            compat.fit_blocks_to_states(cls, vllm_config)

    @classmethod
    def get_attn_backend_cls(
        cls,
        selected_backend: Any,
        attn_selector_config: "AttentionSelectorConfig",
        num_heads: int | None = None,
    ) -> str:
        from .attention import HostAttentionBackend
        from .latent import HostLatentBackend

        backend = HostLatentBackend if attn_selector_config.use_mla else HostAttentionBackend
        names = HostAttentionBackend.get_name(), backend.get_name()
        if selected_backend is not None and selected_backend.name not in names:
            raise unsupported(f"the attention backend {selected_backend.name}")
        if reasons := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            remedy = "For text alone, pass --language-model-only." * attn_selector_config.use_mm_prefix
            raise unsupported(f"this model's attention ({'; '.join(reasons)})", remedy)
        return ".".join(backend.full_cls_name())

    @classmethod
    def verify_quantization(cls, quant: str) -> None:
        from vllm.model_executor.layers.quantization import QuantizationMethods

        if quant in get_args(QuantizationMethods):
            raise unsupported(f"vLLM's own {quant} kernels", "Pass --quantization qmoe.")

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        """`LLM.generate` drops the scheduler's message, and leaves only an empty output."""
        from vllm.v1.engine.llm_engine import LLMEngine

        engine = calling(LLMEngine)
        if engine and (board := Board.of(engine.vllm_config)) and board.is_incomplete():
            raise QmoeError(INCOMPLETE)

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        """vLLM starts fresh processes to keep CUDA out of its forks. Here that only wastes an import."""
        if parser is None:
            from vllm.utils import system_utils

            compat.inspect_models_in_process()
            system_utils.cuda_is_in_bad_fork = lambda: False
            families.register_models()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode, CUDAGraphMode

        compilation = vllm_config.compilation_config
        if isinstance(compilation.mode, CompilationMode) and compilation.mode != CompilationMode.NONE:
            raise unsupported(f"compilation mode {compilation.mode.name}", "Leave it unset.")
        compilation.mode, compilation.cudagraph_mode = CompilationMode.NONE, CUDAGraphMode.NONE
        if vllm_config.model_config is not None:
            families.adapt(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from qmoe_plugin.vllm.config import check_config

        vllm_config.compilation_config.cudagraph_capture_sizes = []
        vllm_config.profiler_config.torch_profiler_dump_cuda_time_total = False
        # There is no device for the scheduler to overlap with.
        vllm_config.scheduler_config.async_scheduling = False

        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = f"{__package__}.worker.HostWorker"
        if _binds_threads() and parallel.distributed_executor_backend == "uni":
            parallel.distributed_executor_backend = "mp"
        if parallel.all2all_backend not in ("naive", "allgather_reducescatter"):
            raise unsupported(f"the all-to-all backend {parallel.all2all_backend}")
        if parallel.distributed_executor_backend == "mp":
            compat.sleep_between_steps()
        if parallel.enable_eplb:
            compat.allow_balancing_on_cpu(vllm_config)

        ask_for_scheduler(vllm_config)

        if envs.VLLM_BATCH_INVARIANT:
            raise unsupported("VLLM_BATCH_INVARIANT, which replaces torch's ops with GPU kernels")

        if (model := vllm_config.model_config) is None:
            return
        check_config(model.model)
        if model.original_max_model_len is None:
            model.original_max_model_len = -1  # as --max-model-len auto: the longest that fits
        _configure_kv_cache(vllm_config)


def _configure_kv_cache(vllm_config: "VllmConfig") -> None:
    from vllm.utils.mem_constants import GiB_bytes
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    cache, model = vllm_config.cache_config, vllm_config.model_config
    if cache.kv_cache_memory_bytes is None and (gib := os.environ.get("VLLM_CPU_KVCACHE_SPACE")):
        cache.kv_cache_memory_bytes = int(gib) * GiB_bytes
    if cache.mamba_ssm_cache_dtype not in ("auto", "float32", "bfloat16", "float16"):
        raise unsupported(f"--mamba-ssm-cache-dtype {cache.mamba_ssm_cache_dtype}")
    if cache.use_replayssm:
        raise unsupported("--use-replayssm")
    if vllm_config.mamba_config.enable_stochastic_rounding:
        raise unsupported("--enable-mamba-cache-stochastic-rounding")
    if cache.cache_dtype in ("auto", str(model.dtype).removeprefix("torch.")):
        return
    if cache.cache_dtype != resolve_kv_cache_dtype_string("auto", model):
        raise unsupported(f"--kv-cache-dtype {cache.cache_dtype} with a {model.dtype} model")
    logger.info("The checkpoint suggests a %s KV cache; here it stays %s.", cache.cache_dtype, model.dtype)
    cache.cache_dtype = "auto"
