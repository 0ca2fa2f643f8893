"""Layers that keep a state of fixed size for each sequence, in place of a cache that grows.

`states[block]` is the state of the sequence whose first block in `batch` is `block`, and is updated in place.
A sequence with no earlier tokens starts from zeros, whatever is there. The order of values inside a state is
the kernel's own. Tensors may have any float dtype; the arithmetic is float32.
"""

import ctypes

from torch import Tensor

from qmoe_kernels.cpu.host_arguments import Pointer, matrix
from qmoe_kernels.cpu.host_ops import PagedBatch
from qmoe_kernels.cpu.library import function
from qmoe_kernels.errors import QmoeError

_causal_convolution = function("qmoe_causal_convolution", "ppppppi")
_delta_rule = function("qmoe_delta_rule", "pppppppppf")
_state_space = function("qmoe_state_space", "ppppppppp")


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, batch: PagedBatch, silu: bool
) -> Tensor:
    """Filters each channel of x [tokens, channels] with its row of weight [channels, width].

    The last tap is the current token's. A state holds `channels * (width - 1)` values.
    """
    channels, width = weight.shape
    if states.shape[1:].numel() != channels * (width - 1):
        raise QmoeError(
            f"states of shape {list(states.shape)} do not suit {channels} filters of {width} taps"
        )
    shape = batch.tokens, channels
    out = x.new_empty(shape)
    _causal_convolution(
        batch.address,
        matrix(x, shape),
        matrix(weight.contiguous(), weight.shape),
        None if bias is None else matrix(bias, (channels,)),
        matrix(states, states.shape, written=True),
        matrix(out, shape),
        silu,
    )
    return out


class _Heads(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("heads", "groups", "key_size", "value_size"))


def _shared_arguments(inputs: Tensor, states: Tensor, batch: PagedBatch, out: Tensor) -> tuple[int, ...]:
    """`inputs` holds each head's value, and a query and a key for each group of heads."""
    _, heads, value_size, key_size = states.shape
    groups, rest = divmod(inputs.shape[-1] - heads * value_size, 2 * key_size)
    if rest or groups < 1 or heads % groups:
        raise QmoeError(f"inputs of shape {list(inputs.shape)} do not suit states of {list(states.shape)}")
    return (
        batch.address,
        Pointer.to(_Heads(heads, groups, key_size, value_size)),
        matrix(states, states.shape, written=True),
        matrix(out, (batch.tokens, heads, value_size), written=True),
        matrix(inputs, (batch.tokens, inputs.shape[-1])),
    )


def delta_rule(
    qkv: Tensor,
    gate: Tensor,
    beta: Tensor,
    log_rate: Tensor,
    gate_bias: Tensor,
    states: Tensor,
    batch: PagedBatch,
    out: Tensor,
    lower_bound: float | None = None,
) -> None:
    """The gated delta rule, on states [blocks, heads, value_size, key_size].

    `out` is [tokens, heads, value_size].
    A row of `qkv` is the queries, the keys and then the values. Queries and keys are normalized here.
    `beta` [tokens, heads] comes before its sigmoid. `gate` is [tokens, heads] in Gated DeltaNet and
    [tokens, heads, key_size] in Kimi's delta attention. With `x = gate + gate_bias` and `r = exp(log_rate)`,
    the logarithm of the decay is `-r * softplus(x)`, or `lower_bound * sigmoid(r * x)` if that is given.
    """
    shared, (_, heads, _, key_size) = _shared_arguments(qkv, states, batch, out), states.shape
    by_channel = (key_size,) if gate.ndim == 3 else ()
    _delta_rule(
        *shared,
        matrix(gate, (batch.tokens, heads, *by_channel)),
        matrix(beta, (batch.tokens, heads)),
        matrix(log_rate, (heads,)),
        matrix(gate_bias, (gate.shape[1:].numel(),)),
        lower_bound or 0,
    )


def state_space(
    xbc: Tensor,
    dt: Tensor,
    rate: Tensor,
    dt_bias: Tensor,
    skip: Tensor,
    states: Tensor,
    batch: PagedBatch,
    out: Tensor,
) -> None:
    """Mamba2's scan, from states [blocks, heads, head_size, state_size] to out [tokens, heads, head_size].

    A row of `xbc` is x, B and then C. The time step is `softplus(dt + dt_bias)`, for dt [tokens, heads].
    `rate` and `skip` are the paper's A and D, with an entry for each head.
    """
    shared, heads = _shared_arguments(xbc, states, batch, out), states.shape[1]
    by_head = (matrix(vector, (heads,)) for vector in (rate, dt_bias, skip))
    _state_space(*shared, matrix(dt, (batch.tokens, heads)), *by_head)
