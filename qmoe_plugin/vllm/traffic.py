"""The expert cache's figures, from a worker to the log and to vLLM's metrics, and its read errors."""

import os
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

from prometheus_client import REGISTRY
from prometheus_client.core import CounterMetricFamily
from prometheus_client.values import MultiProcessValue
from torch import nn
from vllm.logger import init_logger

from qmoe_plugin.vllm.board import Board

logger = init_logger("vllm.qmoe")

METRICS = {
    "vllm:qmoe_expert_cache_hits": "Experts that a step needed, and found in their slots.",
    "vllm:qmoe_expert_cache_misses": "Experts that a step needed, and had to fetch.",
    "vllm:qmoe_expert_cache_moved_bytes": "Bytes of experts fetched from host memory or disk.",
}
"""In the order of `Traffic`."""

_LABELS = ("model_name", "engine")
_PUBLISH_SECONDS, _LOG_SECONDS = 1.0, 10.0


class _Collector:
    """In the front end. It reads what the workers of this machine have put on their boards."""

    def __init__(self) -> None:
        self.boards: dict[Board, str] = {}

    def collect(self) -> Iterator[CounterMetricFamily]:
        rows = {
            (model, str(replica)): counts
            for board, model in list(self.boards.items())
            for replica, counts in board.traffic().items()
        }
        for index, (name, meaning) in enumerate(METRICS.items() if rows else ()):
            family = CounterMetricFamily(name, meaning, labels=_LABELS)
            for labels, counts in rows.items():
                family.add_metric(labels, counts[index])
            yield family


_collector = _Collector()


def collect_metrics(vllm_config: Any) -> None:
    """Call it where an engine's config is made."""
    if (board := Board.of(vllm_config)) is not None:
        if not _collector.boards:
            REGISTRY.register(_collector)  # type: ignore[arg-type]
        _collector.boards[board] = vllm_config.model_config.served_model_name


class Reporter:
    """In a worker, for as long as its `cache` lives."""

    def __init__(self, cache: Any, model: nn.Module, vllm_config: Any) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        self._cache, self._lock = weakref.ref(cache), threading.Lock()
        self._published = self._logged = cache.traffic
        board, parallel = Board.of(vllm_config), vllm_config.parallel_config
        self._shown = None if board is None else board.traffic_note(parallel.rank)
        self._counters = _shared_counters(vllm_config)
        if board is not None and _one_scheduler_sees_all(vllm_config):
            cache.on_failure = board.post_failure
        for module in model.modules():
            if isinstance(module, LogitsProcessor):
                module.register_forward_pre_hook(lambda *_: self._publish())
        threading.Thread(target=self._watch, name="qmoe-traffic", daemon=True).start()

    def _publish(self) -> None:
        if (cache := self._cache()) is None:
            return
        with self._lock:
            self._published = cache.traffic
            if self._shown is not None:
                self._shown[:] = self._published
            for counter, count in zip(self._counters, self._published, strict=False):
                counter.set(count)

    def _watch(self) -> None:
        """A GPU's counts arrive after the step's Python, and only the last stage of a pipeline has logits."""
        from qmoe_plugin.loading.offload import describe_traffic

        due = 0.0
        while self._cache() is not None:
            time.sleep(_PUBLISH_SECONDS)
            self._publish()
            if time.monotonic() >= due and (now := self._published) != self._logged:
                logger.info("qmoe: %s", describe_traffic(now.since(self._logged)))
                self._logged, due = now, time.monotonic() + _LOG_SECONDS


def _shared_counters(vllm_config: Any) -> list[Any]:
    """With several front ends, vLLM adds up its metrics from files, which any process may write."""
    if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
        return []
    # A plain `Counter` would stay in memory, in a worker that was forked before that variable was set.
    value = MultiProcessValue(lambda: f"qmoe{os.getpid()}")
    labels = vllm_config.model_config.served_model_name, str(vllm_config.parallel_config.data_parallel_index)
    return [value("counter", name, f"{name}_total", _LABELS, labels, text) for name, text in METRICS.items()]


def _one_scheduler_sees_all(vllm_config: Any) -> bool:
    """Whether it can take back all that a failed step gave. If not, a read error must end the engine."""
    parallel = vllm_config.parallel_config
    alone = parallel.nnodes == parallel.data_parallel_size == 1 and vllm_config.kv_transfer_config is None
    return alone and parallel.distributed_executor_backend in ("uni", "mp")
