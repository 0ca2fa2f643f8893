"""Convolutions, the delta rule and Mamba2's scan, against float64 arithmetic on whole sequences."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from qmoe_kernels import QmoeError
from qmoe_kernels.cpu.host_ops import PagedBatch
from qmoe_kernels.cpu.host_recurrence import causal_convolution, delta_rule, state_space

TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
LENGTHS = 5, 40, 75
# A first token, prompts in pieces, decoding beside them, and sequences that sit a step out.
STEPS = [(1, 2, 70), (1, 37, 0), (1, 1, 1), (2, 0, 4)]
BLOCKS = [3, 0, 2]


class Convolution:
    def __init__(self, dtype, channels=300, width=4, bias=True, silu=True):
        self.weight, self.silu = torch.randn(channels, width).to(dtype) / 2, silu
        self.bias = torch.randn(channels).to(dtype) if bias else None
        self.columns, self.state_shape = channels, (width - 1, channels)

    def run(self, x, states, batch):
        return causal_convolution(x, self.weight, self.bias, states, batch, self.silu)

    def exact(self, x):
        windows = F.pad(x, (0, 0, self.weight.shape[1] - 1, 0)).unfold(0, self.weight.shape[1], 1)
        out = (windows * self.weight).sum(-1) + (0 if self.bias is None else self.bias)
        return F.silu(out) if self.silu else out


class Scan:
    def __init__(self, dtype, heads=4, groups=2, key_size=32, value_size=64):
        self.heads, self.groups, self.key_size = heads, groups, key_size
        self.state_shape = heads, value_size, key_size

    def by_head(self, shared):
        return shared.unflatten(1, (self.groups, -1)).repeat_interleave(self.heads // self.groups, 1)

    def empty(self, x):
        return x.new_full((len(x), *self.state_shape[:2]), torch.nan)


class DeltaNet(Scan):
    by_channel, lower_bound = False, None

    def __init__(self, dtype, **sizes):
        super().__init__(dtype, **sizes)
        heads, value_size, key_size = self.state_shape
        self.gate_shape = (heads, key_size) if self.by_channel else (heads,)
        gates = heads * key_size if self.by_channel else heads
        self.parts = [self.groups * key_size, self.groups * key_size, heads * value_size, gates, heads]
        self.columns = sum(self.parts)
        # From heads that remember everything to one that forgets at once.
        self.log_rate, self.bias = torch.linspace(-5, 4, heads), torch.randn(gates).to(dtype)

    def run(self, x, states, batch):
        qkv, gate, beta = x.split([sum(self.parts[:3]), *self.parts[3:]], 1)
        gate, out = gate.unflatten(1, self.gate_shape), self.empty(x)
        delta_rule(qkv, gate, beta, self.log_rate, self.bias, states, batch, out, self.lower_bound)
        return out

    def exact(self, x):
        q, k, v, gate, beta = x.split(self.parts, 1)
        q, k = (t * (t.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for t in map(self.by_head, (q, k)))
        v, gate = (t.unflatten(1, (self.heads, -1)) for t in (v, gate + self.bias))
        rate = self.log_rate.double().exp()[:, None]
        log_decay = (
            self.lower_bound * (rate * gate).sigmoid() if self.lower_bound else -rate * F.softplus(gate)
        )
        state, out = x.new_zeros(self.state_shape), []
        for t in range(len(x)):
            state = state * log_decay[t, :, None].exp()
            missing = v[t] - torch.einsum("hvk,hk->hv", state, k[t])
            state = state + torch.einsum("h,hv,hk->hvk", beta[t].sigmoid(), missing, k[t])
            out.append(torch.einsum("hvk,hk->hv", state, q[t]) * self.key_size**-0.5)
        return torch.stack(out)


class Kimi(DeltaNet):
    by_channel = True


class BoundedKimi(Kimi):
    lower_bound = -5.0


class Mamba2(Scan):
    def __init__(self, dtype, **sizes):
        super().__init__(dtype, **sizes)
        heads, head_size, state_size = self.state_shape
        self.parts = [heads * head_size, self.groups * state_size, self.groups * state_size, heads]
        self.columns, self.rate = sum(self.parts), -torch.linspace(-5, 4, heads).exp()
        self.bias, self.skip = torch.linspace(-8, 25, heads).to(dtype), torch.randn(heads).to(dtype)

    def run(self, x, states, batch):
        xbc, dt = x.split([sum(self.parts[:3]), self.heads], 1)
        state_space(xbc, dt, self.rate, self.bias, self.skip, states, batch, out := self.empty(x))
        return out

    def exact(self, rows):
        """In the dual form, as masked attention."""
        x, b, c, dt = rows.split(self.parts, 1)
        x, dt = x.unflatten(1, (self.heads, -1)), (dt + self.bias).exp().log1p()
        elapsed = (dt * self.rate).cumsum(0).T
        decay = (elapsed[:, :, None] - elapsed[:, None]).exp().tril()
        scores = torch.einsum("thn,shn->hts", self.by_head(c), self.by_head(b)) * decay
        return torch.einsum("hts,sh,shp->thp", scores, dt, x) + self.skip[:, None] * x


LAYERS = [Convolution, DeltaNet, Kimi, BoundedKimi, Mamba2]


def batch_of(counts, lengths, blocks):
    starts = torch.tensor([0, *itertools.accumulate(counts)])
    table, slots = torch.tensor(blocks)[:, None], torch.zeros(sum(counts))
    return PagedBatch().set(starts, torch.tensor(lengths), table, slots)


def serve(layer, inputs, state_dtype, steps=STEPS):
    """Each sequence's output. States start as NaN and lie apart, as do the rows of the input."""
    pages = torch.full((4, 2, *layer.state_shape), torch.nan, dtype=state_dtype)
    done, outputs = [0] * len(inputs), []
    for counts in steps:
        rows = torch.cat([x[at : at + count] for x, at, count in zip(inputs, done, counts, strict=True)])
        done = [at + count for at, count in zip(done, counts, strict=True)]
        out = layer.run(F.pad(rows, (0, 3))[:, :-3], pages[:, 0], batch_of(counts, done, BLOCKS))
        outputs.append(out.split(counts))
    assert pages[:, 1].isnan().all() and pages[1].isnan().all()
    return [torch.cat(pieces) for pieces in zip(*outputs, strict=True)]


def check(kind, dtype=torch.float32, state_dtype=torch.float32, **options):
    layer = kind(dtype, **options)
    inputs = [torch.randn(length, layer.columns).to(dtype) for length in LENGTHS]
    tolerance = max(TOLERANCE[dtype], TOLERANCE[state_dtype])
    for x, out in zip(inputs, serve(layer, inputs, state_dtype), strict=True):
        expected = layer.exact(x.double())
        assert out.dtype is dtype
        # Heads differ in size by orders of magnitude, so each has its own bound.
        assert ((out - expected).abs() <= tolerance * expected.abs().amax((0, -1), keepdim=True)).all()


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(dtype, dtype) for dtype in TOLERANCE] + [(torch.bfloat16, torch.float32)],
    ids=str,
)
def test_sequences_in_pieces(kind, dtype, state_dtype, isa):
    check(kind, dtype, state_dtype)


@pytest.mark.parametrize("kind", LAYERS[1:])
@pytest.mark.parametrize(("heads", "groups", "key_size", "value_size"), [(3, 1, 7, 5), (2, 2, 20, 137)])
def test_sizes_that_fill_no_vector(kind, heads, groups, key_size, value_size, isa):
    check(kind, heads=heads, groups=groups, key_size=key_size, value_size=value_size)


@pytest.mark.parametrize(("channels", "width"), [(5, 1), (256, 2), (19, 3), (513, 8)])
def test_plain_convolutions(channels, width, isa):
    check(Convolution, channels=channels, width=width, bias=False, silu=False)


@pytest.mark.parametrize("kind", LAYERS)
def test_no_bit_depends_on_the_batch_or_the_threads(kind, set_threads):
    layer = kind(torch.float32)
    inputs = [torch.randn(length, layer.columns) for length in LENGTHS]
    set_threads(1)
    whole = serve(layer, inputs, torch.float32, [LENGTHS])
    set_threads(3)
    inputs[0][2] = torch.nan
    assert all(map(torch.equal, serve(layer, inputs, torch.float32)[1:], whole[1:]))


@pytest.mark.parametrize("kind", [Convolution, DeltaNet, Mamba2])
@pytest.mark.parametrize(
    ("length", "block", "cause"),
    [(2, 1, "block is outside"), (2, -1, "block is outside"), (1, 0, "length does not fit")],
)
def test_an_index_out_of_range_is_an_error(kind, length, block, cause):
    layer = kind(torch.float32)
    states = torch.zeros(1, *layer.state_shape)
    with pytest.raises(QmoeError, match=cause):
        layer.run(torch.ones(2, layer.columns), states, batch_of([2], [length], [block]))


@pytest.mark.parametrize("kind", [Convolution, DeltaNet, Mamba2])
def test_states_of_another_shape_or_type_are_refused(kind):
    layer = kind(torch.float32)
    states = torch.zeros(1, *layer.state_shape)
    for wrong, cause in [
        (states[..., 1:].contiguous(), "do not suit"),
        (states.mT.contiguous().mT, "cannot write"),
        (states.int(), "found torch.int32"),
    ]:
        with pytest.raises(QmoeError, match=cause):
            layer.run(torch.ones(2, layer.columns), wrong, batch_of([2], [2], [0]))


def test_a_long_convolution_is_refused():
    with pytest.raises(QmoeError, match="1 to 8 tokens, not 9"):
        check(Convolution, width=9)
