"""vLLM's scheduler, made to follow what happens to the weights."""

from contextlib import suppress
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.interface import PauseState
from vllm.v1.core.sched.scheduler import Scheduler

from qmoe_plugin.vllm import compat
from qmoe_plugin.vllm.board import INCOMPLETE, SCHEDULER, Board
from qmoe_plugin.vllm.bursts import BurstScheduler, can_burst

logger = init_logger("vllm.qmoe")


class GuardedScheduler(Scheduler):
    """Fails every request while the weights are incomplete, and keeps no KV cache across a reload.

    A step in which offloaded experts could not be read fails its requests, and leaves nothing behind.
    """

    def __init__(self, vllm_config: Any, **options: Any) -> None:
        super().__init__(vllm_config, **options)
        board = Board.of(vllm_config)
        assert board is not None
        self._board = board

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        if self._board.take_reloaded():
            # Blocks that a KV transfer or an open stream holds prevent this, and vLLM warns of it.
            with suppress(RuntimeError):
                self.reset_prefix_cache(reset_running_requests=True)
        if self.pause_state != PauseState.PAUSED_ALL and self.requests and self._board.is_incomplete():
            logger.error("qmoe: %s", INCOMPLETE)
            # An empty step, after which vLLM ends these requests with their error.
            error = RequestError("incomplete_weights", INCOMPLETE)
            self.grammar_compile_error_reqs.update(dict.fromkeys(self.requests, error))
            with compat.pause_state(self, PauseState.PAUSED_ALL):
                return super().schedule(*args, **kwargs)
        return super().schedule(*args, **kwargs)

    def update_from_output(self, *args: Any, **kwargs: Any) -> Any:
        if cause := self._board.take_failure():
            logger.error("qmoe: %s", cause)
            spoiled = [name for name, request in self.requests.items() if request.num_in_flight_tokens]
            self.grammar_compile_error_reqs.update(dict.fromkeys(spoiled, RequestError("expert_read", cause)))
            # This drops the tokens of every step in flight. If it cannot drop their blocks, it raises.
            self.reset_prefix_cache(reset_running_requests=True)
        return super().update_from_output(*args, **kwargs)

    def shutdown(self) -> None:
        self._board.remove()
        super().shutdown()


class GuardedAsyncScheduler(GuardedScheduler, AsyncScheduler):
    pass


class GuardedBurstScheduler(GuardedScheduler, BurstScheduler):
    pass


def _build(vllm_config: Any, **options: Any) -> GuardedScheduler:
    if vllm_config.scheduler_config.async_scheduling:
        return GuardedAsyncScheduler(vllm_config, **options)
    return (GuardedBurstScheduler if can_burst(vllm_config) else GuardedScheduler)(vllm_config, **options)


def __getattr__(name: str) -> Any:
    """Every name that `ask_for_scheduler` makes."""
    if not f"{__name__}.{name}".startswith(SCHEDULER):
        raise AttributeError(name)
    return _build
