"""The worker process: its threads, its memory, and sleep."""

import gc
import os
from contextlib import ExitStack, nullcontext, suppress
from types import ModuleType
from typing import Any

import psutil
import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (turns streams and events into no-ops, for the imports below)
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform
from vllm.utils.cpu_resource_utils import get_available_memory, get_cgroup_memory_limit
from vllm.utils.torch_utils import available_cpu_count, set_random_seed
from vllm.v1.worker.gpu_worker import Worker, init_worker_distributed_environment
from vllm.v1.worker.worker_base import CompilationTimes

from qmoe_kernels.cpu import numa
from qmoe_kernels.errors import QmoeError
from qmoe_plugin.checkpoint import Checkpoint, open_checkpoint
from qmoe_plugin.sizes import megabytes
from qmoe_plugin.vllm import compat
from qmoe_plugin.vllm.loading.accounting import check_same_shapes
from qmoe_plugin.vllm.loading.guard import WeightGuard
from qmoe_plugin.vllm.loading.reloading import check_same_model
from qmoe_plugin.vllm.settings import read_options

from . import memory, ops
from .balancing import BalancingRunner
from .communicator import idle_pollers
from .draws import Draws
from .head import ScreenedHead
from .platform import logger
from .replay import Replayer
from .runner import HostRunner


class HostWorker(Worker):
    _replayer: Replayer | None = None
    _head: ScreenedHead | None = None
    _floats: Checkpoint | None = None
    _recurrent: ModuleType | None = None

    @property
    def _local_ranks(self) -> int:
        """The workers that share this machine."""
        parallel = self.parallel_config
        # A dense model's replicas each believe that they are alone; only the front ends are counted.
        replicas = (
            parallel.data_parallel_size_local
            if parallel.data_parallel_size > 1
            else compat.front_end_count(parallel)
        )
        return parallel.local_world_size * max(1, replicas)

    def _count_threads(self) -> int:
        threads = int(os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or 0)
        if not threads:
            cores = min(available_cpu_count(), psutil.cpu_count(logical=False) or available_cpu_count())
            threads = max(1, cores // self._local_ranks)
        return threads

    def init_device(self) -> None:
        self.device = torch.device("cpu")
        self._threads, ranks = self._count_threads(), self._local_ranks
        is_one_replica = ranks == self.parallel_config.local_world_size
        if is_one_replica and (node := numa.bind_rank(self.local_rank, ranks)) is not None:
            logger.info("This rank keeps to NUMA node %d.", node)
        torch.set_num_threads(self._threads)
        ops.install()
        model = self.model_config
        if model.is_hybrid or model.has_inner_state or model.is_attention_free:
            from . import recurrent  # Other models need not wait for vLLM's layers to be imported.

            recurrent.install()
            self._recurrent = recurrent
        gc.freeze()  # The collections around loading need not walk everything imported.
        # vLLM compiles a few small helpers on first use, which would stall a request and needs a compiler.
        torch.compiler.set_stance("force_eager")
        with idle_pollers() if self.parallel_config.world_size_across_dp == 1 else nullcontext():
            init_worker_distributed_environment(
                self.vllm_config,
                self.rank,
                self.distributed_init_method,
                self.local_rank,
                current_platform.dist_backend,
            )
        set_random_seed(self.model_config.seed)
        runner = BalancingRunner if self.parallel_config.enable_eplb else HostRunner
        self.model_runner = runner(self.vllm_config, self.device)

    def load_model(self, **options: Any) -> None:
        with ExitStack() as hooks:
            if self._recurrent:
                hooks.push(register_module_module_registration_hook(self._recurrent.refuse_other_layers))
            super().load_model(**options)
        model = self.model_runner.get_model()
        # A float model comes from vLLM's own loader.
        self._guard = getattr(model, "weight_guard", None) or WeightGuard(model, self.vllm_config)
        if self.model_config.quantization is None:
            with suppress(QmoeError):  # That loader also reads files that we do not, such as pickles.
                self._floats = self._open()
        self._shorten_draws()

    def determine_available_memory(self) -> int:
        free = get_available_memory() // self._local_ranks
        if (size := self.cache_config.kv_cache_memory_bytes) is not None:
            if size > free:
                raise QmoeError(
                    f"The KV cache was set to {megabytes(size)}, "
                    f"but only {megabytes(free)} are free for this worker."
                )
            return size
        if (share := self.cache_config.gpu_memory_utilization) is not None:
            total = min(filter(None, (psutil.virtual_memory().total, get_cgroup_memory_limit())))
            allowed = int(share * total) // self._local_ranks
            used = int(current_platform.get_current_memory_usage())
            if allowed <= used:
                raise QmoeError(
                    f"--gpu-memory-utilization {share} allows this worker {megabytes(allowed)}, and "
                    f"it uses {megabytes(used)} before any KV cache. Raise it, or leave it unset."
                )
            return min(allowed - used, free)
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        return memory.default_kv_cache_bytes(
            sequence_bytes=sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers),
            max_sequences=self.scheduler_config.max_num_seqs,
            free=free,
            length_is_fixed=self.model_config.original_max_model_len != -1,
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        torch.set_num_threads(self._threads)  # after loading, vLLM drops to the one thread that suits a GPU
        logger.info("Serving on the CPU with %d threads.", torch.get_num_threads())
        # One token, so that a model that needs a missing op fails now and not on the first request.
        self.execute_dummy_batch()
        self._replay_small_steps()
        set_random_seed(self.model_config.seed, self.parallel_config.data_parallel_index)
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _replay_small_steps(self) -> None:
        parallel, shared = self.parallel_config, getattr(get_tp_group().device_communicator, "shared", None)
        decides_in_python = (
            parallel.world_size_across_dp > (shared.ranks if shared else 1)
            or parallel.enable_eplb
            or self.lora_config is not None
            or self.cache_config.kv_sharing_fast_prefill
        )
        if not (decides_in_python or self.model_config.enforce_eager):
            model = self.model_runner.get_model()
            model.forward = self._replayer = Replayer(
                model,
                lambda cause: logger.info("Decode steps cannot be replayed, because of %s.", cause),
                self._recurrent.states_restored if self._recurrent else nullcontext,
                shared.anyone if shared else bool,
            )

    def _shorten_draws(self) -> None:
        runner = self.model_runner
        if Draws.suit(runner.sampler) and runner.masked_token_ids is None:
            self._head = ScreenedHead(runner.get_model())
            runner.draws = Draws(runner.sampler, self._head)
            self._sketch_head()

    def _sketch_head(self) -> None:
        if self._head and self.lora_config is None and read_options(self.vllm_config).screen_head:
            self._head.sketch()

    def apply_model(self, fn: Any) -> Any:
        result = super().apply_model(fn)
        if self._head and self._head.is_screened:  # It may have changed the weights.
            self._sketch_head()
        return result

    def reload_weights(
        self, weights_iterator: Any = None, weights_path: str | None = None, is_checkpoint_format: bool = True
    ) -> None:
        if self._floats is not None and weights_iterator is None:
            new = self._open(weights_path)
            check_same_model(self._floats.config, new.config)
            check_same_shapes(self._floats, new)
        if self._replayer is not None:
            self._replayer.recordings.clear()
        if self._head:
            self._head.forget()
        try:
            super().reload_weights(weights_iterator, weights_path, is_checkpoint_format)
        except BaseException:
            self._guard.reload_failed()
            raise
        self._sketch_head()

    def _open(self, path: str | None = None) -> Checkpoint:
        model, revision = (path, None) if path else (self.model_config.model, self.model_config.revision)
        return open_checkpoint(model, revision, self.load_config.download_dir, headers_only=True)

    def sleep(self, level: int = 1) -> None:
        """Level 1 would move the weights to host memory, where they are already."""
        self._guard.on_sleep(level)
        self.discard(("kv_cache", "weights") if level == 2 else ("kv_cache",))

    def discard(self, tags: tuple[str, ...]) -> None:
        if "kv_cache" in tags:
            for cache in self.model_runner.kv_caches:
                memory.release(cache)
        if "weights" in tags:
            if self._head:
                self._head.forget()
            model = self.model_runner.get_model()
            discardable = compat.discardable_storages(self, model)
            for parameter in model.parameters():
                if parameter.untyped_storage().data_ptr() in discardable:
                    memory.release(parameter)

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Released pages come back when they are written."""
