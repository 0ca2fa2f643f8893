"""Every use of vLLM's private names. vLLM imports this while it picks its platform, so its imports wait."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def replace(owner: object, name: str, replacement: object) -> None:
    getattr(owner, name)  # fails if another vLLM has renamed it
    setattr(owner, name, replacement)


def replace_cpu_ops(ops: dict[str, Any], allocate_kv_cache: Callable[..., Any]) -> None:
    from vllm import _cpu_ops
    from vllm.v1.worker import utils

    replace(utils, "_allocate_kv_cache_buffer", allocate_kv_cache)
    for name, op in ops.items():
        replace(_cpu_ops, name, op)


def sleep_between_steps() -> None:
    """The engine and its workers would spin while they wait for each other, on the cores that do the work."""
    from vllm.distributed.device_communicators.shm_broadcast import SpinCondition
    from vllm.v1.engine import core

    SpinCondition.__init__.__defaults__ = (0,)  # `busy_loop_s`
    replace(core, "_INPUT_SPIN_DURATION_S", 0)


def inspect_models_in_process() -> None:
    from vllm.model_executor.models import registry

    replace(registry, "_run_in_subprocess", lambda inspect_model: inspect_model())


class SupportsEverything:
    """A mixin for experts, with the answers to vLLM's questions when it chooses among kernels."""

    _supports_current_device = _supports_no_act_and_mul = _supports_activation = staticmethod(lambda *_: True)
    _supports_quant_scheme = _supports_parallel_config = _supports_expert_bias = staticmethod(lambda *_: True)
    _supports_batch_invariance = staticmethod(lambda: True)


class BalancesDummyRuns:
    """A mixin for a model runner. An idle data-parallel rank must keep step with the others' balancing."""

    def _dummy_run(self: Any, *args: Any, **options: Any) -> Any:
        result = super()._dummy_run(*args, **options)  # type: ignore[misc]
        self.eplb.step(is_dummy=True)
        return result


def allow_balancing_on_cpu(vllm_config: Any) -> None:
    """Take it off the list of what vLLM's CPU model runner lacks."""
    kind, name = type(vllm_config), "_get_standalone_cpu_model_runner_unsupported_features"
    stock = inspect.unwrap(getattr(kind, name))

    @functools.wraps(stock)
    def lacking(config: Any) -> list[str]:
        return [feature for feature in stock(config) if feature != "expert parallel load balancing"]

    replace(kind, name, lacking)


class OwnRouting:
    """A mixin for a router. Its `route(logits)` gives weights and ids, or None to leave them to vLLM."""

    def _compute_routing(
        self: Any, hidden_states: Any, router_logits: Any, *args: Any, **options: Any
    ) -> Any:
        stock = super()._compute_routing  # type: ignore[misc]
        return self.route(router_logits) or stock(hidden_states, router_logits, *args, **options)


@contextmanager
def pause_state(scheduler: Any, state: Any) -> Iterator[None]:
    """Without the log line of `set_pause_state`."""
    before, scheduler._pause_state = scheduler._pause_state, state
    try:
        yield
    finally:
        scheduler._pause_state = before


def skip_layerwise_reload(module: Any) -> None:
    module._skip_layerwise_reload = True


def routing_tables(layer: Any) -> Any:
    return layer._expert_routing_tables()


def rotary_table(layer: Any, query: Any) -> Any:
    """The cosines and sines, in the query's dtype."""
    return layer._match_cos_sin_cache_dtype(query)


def replace_kimi_core(layer_class: type, core: Callable[..., None]) -> None:
    """`core` is all of Kimi's delta attention between its projections."""
    replace(layer_class, "_forward", core)


def add_latent_lora(layer: Any, x: Any, out: Any, is_query: bool) -> None:
    """An MLA layer's adapter on `kv_b_proj`, from x [heads, tokens, ...] to out [tokens, heads, ...]."""
    layer._apply_lora_projection(x, out, is_query=is_query)


def fit_blocks_to_states(platform: Any, vllm_config: Any) -> None:
    """Lengthens the blocks of a hybrid model's attention until one has the size of a recurrent state."""
    for backend in platform._find_non_ssm_backends(vllm_config)[:1]:
        platform._align_hybrid_block_size(vllm_config, backend)


def front_end_count(parallel_config: Any) -> int:
    return parallel_config._api_process_count


def discardable_storages(worker: Any, model: Any) -> set[int]:
    """The addresses of the parameters that a sleep at level 2 gives up."""
    return worker._discardable_parameters(model)


def punica_wrapper_of(manager: Any, name: str) -> Any:
    """What knows the adapters of the tokens that reach a module. None where vLLM applies none."""
    return manager._get_punica_wrapper(name)


def read_adapters_as(worker: Any, model_class: type) -> None:
    """As the worker's argument `lora_model_cls` does."""
    replace(worker, "_lora_model_cls", model_class)


def own_buffers(layer: Any) -> dict[str, Any]:
    """The table in which a layer's `__getattr__` looks for buffers."""
    return layer._buffers


def set_own_buffers(layer: Any, table: dict[str, Any]) -> None:
    layer._buffers = table
