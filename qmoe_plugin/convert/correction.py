"""A calibration in which matrices also make up for the errors of those before them.

Part of the gap between the rounded model's residual stream and the float model's follows linearly from the
inputs of the next matrix that writes to the stream. So before such a matrix is rounded, it is moved by the
ridge regression of that gap on its inputs. Experts take turns, each on what the others have left.
"""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from qmoe_plugin.checkpoint import StoredWeight
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import values_of
from qmoe_plugin.convert.arithmetic import cross_sum, outer_sum, product
from qmoe_plugin.convert.calibrate import Calibration
from qmoe_plugin.convert.float_stream import FloatStream
from qmoe_plugin.evaluate.streamed import Inputs, Use

LEAST_TOKENS = 16384
"""The regression needs much text, and doubles the time. The built-in text is shorter."""

_PRIOR_TOKENS = 15
"""For each input that a token uses, the tokens' worth of belief that the matrix needs no change."""

_USUAL_MISS = 1.5
"""In medians. A larger one comes from a router's other choice or from an attention sink, and counts less."""

_USUAL_INPUTS = 0.9
"""The share of rows that count fully. The larger ones are brought down to their size."""

_DAMPING = 0.01
_LARGEST_CHANGE = 0.5
"""As a share of the matrix's norm. Inputs that this text left small may be large in another."""

_TOKENS_FOR_A_HEAD = 4096


class CorrectingCalibration(Calibration):
    """While its `FloatStream` is in float, every matrix but the head keeps the source's values."""

    @torch.no_grad()
    def run(self, ids: Tensor) -> None:
        """An embedding that is also the head is rounded first, so that its errors are made up for too."""
        self._float = FloatStream(self.layers)
        if len({weight.name for weight in self.placement.weights.values()}) < len(self.placement.weights):
            with self._float.in_float():
                self.logits(ids[:: math.ceil(ids.numel() / _TOKENS_FOR_A_HEAD)])
        self.logits(ids)

    def look_up(self, stored: StoredWeight, ids: Tensor) -> Tensor:
        exact = super().look_up(stored, ids)
        if self._float.is_in_float:
            return exact
        rows = super().look_up(self.planned[stored.name], ids)
        self._float.begin(rows, exact.sub_(rows))
        return rows

    def apply(self, uses: Sequence[Use]) -> list[Tensor]:
        if not self._float.is_in_float:
            return super().apply(uses)
        if any(role_of(stored.name) is Role.EMBEDDING for stored, _ in uses):
            return self.project_each(uses)
        return [product(inputs.rows, self.values(stored).T) for stored, inputs in uses]

    def run_linear(self, stored: StoredWeight, bias: Tensor | None, x: Tensor) -> Tensor:
        run = partial(super().run_linear, stored, bias, x)
        if self._float.is_in_float:
            return self._float.note(stored.name, run())
        if not self._float.writes(stored.name) or stored.name not in self.planned:
            return run()
        with self._float.in_float():
            outputs = run().flatten(0, -2).float()
        groups = deque([[(stored, Inputs(x.flatten(0, -2)))]])
        return self._write(stored.name, outputs, groups).unflatten(0, x.shape[:-1]).to(x.dtype)

    def run_experts(self, name: str, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if not self._float.writes(name):
            outputs = super().run_experts(name, hidden, top_k_index, top_k_weights)
            return self._float.note(name, outputs) if self._float.is_in_float else outputs
        routed, groups = self.routed[name], deque[list[Use]]()
        outputs = torch.zeros_like(hidden, dtype=torch.float32)
        for group in map(routed.activate, routed.groups(hidden, top_k_index, top_k_weights)):
            with self._float.in_float():
                routed.add_outputs(outputs, group)
            downs = routed.stored.down.weights
            groups.append([(downs[at], replace(x, rows=x.rows.bfloat16())) for at, x in group.items()])
        return self._write(name, outputs, groups, top_k_index.shape[1]).to(hidden.dtype)

    def _write(self, name: str, outputs: Tensor, groups: deque[list[Use]], top_k: int = 1) -> Tensor:
        """Correct and round a writer's matrices, which gave `outputs` in float. Gives their new outputs."""
        goal = self._float.goal(name)
        miss = torch.sub(goal, outputs, out=outputs)
        trust = _at_most(miss.norm(dim=1), _USUAL_MISS * miss.norm(dim=1).median())
        while groups:
            group, values = groups.popleft(), {}
            for stored, inputs in group:
                values[stored.name] = self.values(stored).float()
                if self.planned[stored.name].is_rounded and len(inputs.rows):
                    change = _regression(inputs, miss, trust, _PRIOR_TOKENS * top_k)
                    change *= _at_most(change.norm(), _LARGEST_CHANGE * values[stored.name].norm())
                    inputs.add_to(miss, product(inputs.rows, change.T), -1)
                    values[stored.name] = values[stored.name] + change
            for (stored, inputs), weight in zip(group, self.rounded(group, values), strict=True):
                error = values_of(weight.to(self.device)) - values[stored.name]
                inputs.add_to(miss, product(inputs.rows, error.T), -1)
                self.advance(error.numel())
        goal -= miss
        self._float.missed(name, miss)
        return goal


def _at_most(sizes: Tensor, limit: Tensor) -> Tensor:
    """The factors that bring sizes down to a limit."""
    return torch.where(sizes > limit, limit / sizes, 1.0)


def _regression(inputs: Inputs, miss: Tensor, trust: Tensor, prior: int) -> Tensor:
    """[N, K], the change to a matrix that takes the most from `miss` [tokens, N], on other text too."""
    (count, width), tokens = inputs.rows.shape, inputs.token_numbers
    shares = torch.ones_like(tokens) if inputs.shares is None else inputs.shares
    sizes = torch.linalg.vector_norm(inputs.rows, dim=1, dtype=torch.float32) * shares.abs()
    weights = trust[tokens] * _at_most(sizes, sizes.kthvalue(math.ceil(_USUAL_INPUTS * count)).values)
    moments = outer_sum(inputs.rows, weights * shares)
    crossed = cross_sum(inputs.rows, weights.square() * shares, miss, tokens)
    ridge = prior * width * moments.diagonal().mean() / count
    moments.diagonal().mul_(1 + _DAMPING).add_(ridge)
    lower, failed = torch.linalg.cholesky_ex(moments)
    return torch.zeros_like(crossed.T) if failed else torch.cholesky_solve(crossed, lower).T
