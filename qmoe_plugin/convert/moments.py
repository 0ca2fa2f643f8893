"""From the inputs that a weight saw, an estimate of the moments of those that it will see."""

from weakref import WeakKeyDictionary

import torch

from qmoe_kernels import QmoeError
from qmoe_kernels.quantizers import InputMoments
from qmoe_plugin.convert.arithmetic import outer_sum
from qmoe_plugin.evaluate.streamed import Inputs

_FIRST_TOKEN = 16
"""How many times a window's first token counts. Every later one attends to it, so its errors spread."""

_PRIOR_TOKENS = 4
"""For each input, the tokens' worth of belief in the prior. With less, experts overfit their few tokens."""

_PRIOR_TOKENS_INSIDE_EXPERTS = 12
"""An expert's channels are sparse, and those that fire together in one text do not in the next."""

_FLAT_PRIOR_TOKENS = 64

_TOKENS_FOR_OWN_MOMENTS = 1.5
"""For each input. An expert that saw fewer does as well with its layer's moments, which are factored once."""


class MomentEstimator:
    """Estimates of `InputMoments`, kept for as long as their inputs live. `length` is that of the windows."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._known: WeakKeyDictionary[Inputs, InputMoments] = WeakKeyDictionary()

    def __call__(self, inputs: Inputs) -> InputMoments:
        if inputs not in self._known:
            self._known[inputs] = self._estimate(inputs)
        return self._known[inputs]

    def _estimate(self, inputs: Inputs) -> InputMoments:
        """The rows' own moments, drawn toward uncorrelated inputs and toward those of the whole layer."""
        rows, width = inputs.rows, inputs.rows.shape[1]
        norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
        if not norms.isfinite().all():
            raise QmoeError("the model's activations are not finite on this text")
        # A few rows are huge, and the next text will have others.
        shares = (norms[norms > 0].median() / norms).clamp(max=1).nan_to_num(1.0)
        shares = shares if inputs.shares is None else shares * inputs.shares.abs()
        count = float((shares.sum().square() / shares.square().sum()).nan_to_num())
        if inputs.pool and count < _TOKENS_FOR_OWN_MOMENTS * width:
            return self(inputs.pool)
        if not count:
            return InputMoments(torch.eye(width, device=rows.device))
        shares = torch.where(inputs.token_numbers % self._length == 0, _FIRST_TOKEN * shares, shares)
        moments = outer_sum(rows, (shares / shares.sum()).sqrt())
        energy = moments.diagonal()
        energy = energy.lerp(energy.median(), _FLAT_PRIOR_TOKENS / (count + _FLAT_PRIOR_TOKENS))
        is_inside = inputs.tokens is not None and not inputs.pool
        trust = count / (count + (_PRIOR_TOKENS_INSIDE_EXPERTS if is_inside else _PRIOR_TOKENS) * width)
        prior = (1 - trust) / (2 if inputs.pool else 1)
        moments.mul_(trust).diagonal().add_(energy, alpha=prior)
        return InputMoments(moments.add_(self(inputs.pool).moments, alpha=prior) if inputs.pool else moments)
