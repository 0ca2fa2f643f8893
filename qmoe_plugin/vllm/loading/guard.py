"""No output comes from weights that are half replaced or were discarded."""

import fnmatch
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist
from torch import nn
from vllm.distributed import get_pcp_group, get_pp_group, get_tp_group
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.pooler import Pooler
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from qmoe_kernels import QmoeError
from qmoe_kernels.compat import default_store
from qmoe_plugin.vllm.board import INCOMPLETE, Board

_COUNT = "qmoe/incomplete"


class WeightGuard(nn.Module, WeightReloadValidator):
    """Knows whether a rank's weights are whole. It joins the model, as its `weight_guard`.

    The scheduler reads its notes and turns requests away. Should a step run all the same, it raises where
    the model computes logits or pools, which vLLM does outside of any compiled or captured graph.
    """

    def __init__(self, model: nn.Module, vllm_config: Any) -> None:
        super().__init__()
        self._whole, self._reloading = True, False
        self._board, parallel = Board.of(vllm_config), vllm_config.parallel_config
        self._rank = parallel.rank
        # Data-parallel engines share their experts but reload each by itself, so they count their failures.
        shared = parallel.data_parallel_size > 1 and vllm_config.model_config.is_moe
        self._peers = default_store() if shared else None
        names = {name for name, _ in model.named_parameters()}
        kept = vllm_config.model_config.sleep_preserve_parameter_names
        self._sleep_discards = bool(names.difference(*(fnmatch.filter(names, pattern) for pattern in kept)))
        for module in model.modules():
            if isinstance(module, LogitsProcessor | Pooler):
                module.register_forward_pre_hook(self._check)
        model.weight_guard = self

    def _check(self, *_: Any) -> None:
        if self._reloading or not self._whole or (self._peers is not None and self._peers.add(_COUNT, 0)):
            raise QmoeError(INCOMPLETE)

    def validate_weight_reload(self) -> None:
        """vLLM's hook before any kind of reload."""
        self._reloading = True

    def process_weights_after_loading(self) -> None:
        """vLLM's hook after one that succeeded."""
        self._settle(whole=True)

    def reload_failed(self, changed: bool | None = None) -> None:
        """By default, a reload that began and has not been accounted for is taken to have changed weights."""
        changed, self._reloading = self._reloading if changed is None else changed, False
        if changed:
            self._settle(whole=False)

    def on_sleep(self, level: int) -> None:
        if level == 2 and self._sleep_discards:
            self._settle(whole=False)

    def _settle(self, whole: bool) -> None:
        if self._peers is not None:
            self._peers.add(_COUNT, self._whole - whole)
        self._whole, self._reloading = whole, False
        if self._board is not None:
            self._board.post(self._rank, whole)


@contextmanager
def on_every_rank() -> Iterator[None]:
    """Wait for all of the engine's ranks to leave the block. If it failed on one, it fails on all."""
    try:
        yield
    except Exception as error:
        _first_failure(str(error) or repr(error))
        raise
    if failure := _first_failure(None):
        raise QmoeError(failure)


def _first_failure(failure: str | None) -> str | None:
    for group in (get_tp_group(), get_pcp_group(), get_pp_group()):
        if group.world_size > 1:
            failures: list[str | None] = [None] * group.world_size
            dist.all_gather_object(failures, failure, group.cpu_group)
            failure = next(filter(None, failures), None)
    return failure
