"""A model's output head behind a screen, for draws that need only its greatest logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from qmoe_kernels import PackedWeight
from qmoe_kernels.cpu.recording import AddedHooks, is_same
from qmoe_kernels.cpu.screen import Screen, Screened, can_screen
from qmoe_layers import WeightModule

from .layers import packed_view
from .platform import logger

MIN_BYTES = 16 << 20
"""A smaller head stays in the processor's cache."""
MAX_ROWS = 32
_RESTING_STEPS = 32


class ScreenedHead:
    """Stands in for `compute_logits`, where that is one matmul and a positive scale."""

    def __init__(self, model: Any) -> None:
        self._model, self._hooks = model, AddedHooks(model)
        self._screen: Screen | None = None
        self._resting = 0

    def sketch(self) -> None:
        """Makes the screen from the weights as they are now, if the model suits one."""
        self._screen, self._is_tried, self._resting = None, False, 0
        modules = list(self._model.named_modules(remove_duplicate=False))
        layers = {module for name, module in modules if name.endswith("lm_head")}
        processors = {module for _, module in modules if isinstance(module, LogitsProcessor)}
        if len(layers) != 1 or len(processors) != 1:
            return
        (self._layer,), (processor,) = layers, processors
        is_whole = isinstance(self._layer, VocabParallelEmbedding) and self._layer.tp_size == 1
        if not is_whole or processor.soft_cap is not None or processor.scale <= 0:
            return
        self._holders = [module for module in self._layer.modules() if isinstance(module, WeightModule)]
        if not (self._holders or self._layer.weight.is_floating_point()):
            return
        nbytes = (weight := self._weight()).operands[0].nbytes
        if can_screen(weight) and nbytes >= MIN_BYTES and weight.shape[0] >= processor.org_vocab_size:
            self._screen = Screen(weight, processor.org_vocab_size, processor.scale)
            self._saving = 1 - self._screen.nbytes / nbytes

    @property
    def is_screened(self) -> bool:
        return self._screen is not None

    def forget(self) -> None:
        self._screen = None

    def _weight(self) -> PackedWeight:
        return self._holders[0].packed if self._holders else packed_view(self._layer.weight)

    def of(self, keeps: Tensor, *draws: Tensor) -> Callable[[Tensor], Tensor]:
        """What gives one batch's logits, of which some may be -inf. The arguments are as for `Screen.of`."""
        whole, screen = self._model.compute_logits, self._screen
        if screen is None or len(keeps) > MAX_ROWS or self._hooks:
            return whole
        if not self._is_tried:
            first_row = (x[:1] for x in (keeps + screen.vocabulary, *draws))
            return partial(self._try, screen.of(self._weight(), *first_row))
        screened = screen.of(self._weight(), keeps, *draws)
        # The whole head multiplies up to four rows in the time that it takes to read it.
        most = self._saving * max(1, len(keeps) / 4)

        def logits(hidden: Tensor) -> Tensor:
            if self._resting or self._screen is None:
                self._resting = max(self._resting - 1, 0)
                return whole(hidden)
            if (found := screened(hidden)) is None:
                if hidden.isfinite().all():
                    self._give_up("its weights have changed")
                return whole(hidden)
            self._resting = _RESTING_STEPS * (found[1] > most)
            return found[0]

        return logits

    def _try(self, unscreened: Screened, hidden: Tensor) -> Tensor:
        """With every logit kept, the screen must give what the model does."""
        own = self._model.compute_logits(hidden)
        if not self._is_tried:
            self._is_tried, fits = True, hidden.shape[1:] == self._weight().shape[1:]
            if not (fits and (found := unscreened(hidden[:1])) and is_same(found[0], own[:1])):
                self._give_up("the model does more to its logits")
        return own

    def _give_up(self, cause: str) -> None:
        self.forget()
        logger.info("The output head is not screened, because %s.", cause)
