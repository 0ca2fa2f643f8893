"""A replayed forward pass gives what the model does, or is not replayed."""

from contextlib import contextmanager

import pytest
import torch

from qmoe_kernels import fused_moe, matmul, pack, quantize
from qmoe_kernels.cpu.host_ops import Router, rms_norm
from qmoe_plugin.vllm.host.replay import MAX_RECORDINGS, MAX_TOKENS, REPEATS, Replayer


class Model(torch.nn.Module):
    """Our ops, among torch ops that make views, change tensors in place and return several."""

    def __init__(self, middle=lambda x: x):
        super().__init__()
        self.middle, self.calls = middle, 0
        self.table = torch.nn.Parameter(torch.randn(100, 64), requires_grad=False)
        self.gate = pack(quantize(torch.randn(4, 64), "int8-g64"))
        self.experts = [pack(quantize(torch.randn(4, 64, k) / 8, "int4-g32")) for k in (64, 32)]

    def forward(self, positions, unused=None):
        self.calls += 1
        x = self.table[positions] * 0.5
        x[:, ::2] += x.max(1, keepdim=True).values
        residual = torch.zeros_like(x)
        x = rms_norm(self.middle(x).flip(1), self.table[0], 1e-6, residual)
        weights, ids = Router(2)(matmul(x, self.gate))
        return residual + fused_moe(x, *self.experts, ids, weights)


@torch.inference_mode()
def serve(model, sizes):
    """Checks each step, and returns the obstacles met and how often the replayer ran the model."""
    obstacles, buffer = [], torch.zeros(100, dtype=torch.int64)
    replayer = Replayer(model, obstacles.append)
    steps = [
        (replayer(positions=buffer[:size].random_(100), unused=None), buffer[:size].clone()) for size in sizes
    ]
    calls = model.calls
    for output, positions in steps:
        assert torch.equal(output, model(positions))
    assert len(replayer.recordings) <= MAX_RECORDINGS
    return obstacles, calls


def test_repeated_sizes_skip_the_model():
    assert serve(Model(), [1] * 20 + [5] * 20 + [1, 5] * 5) == ([], 2 * (REPEATS + 1))


def test_large_and_changing_sizes_run_the_model():
    assert serve(Model(), [MAX_TOKENS + 1] * 10 + [1, 2] * 5) == ([], 20)


@torch.inference_mode()
def test_a_hook_added_later_runs_at_every_step():
    model, positions = Model(torch.nn.Identity()), torch.arange(2)
    replayer = Replayer(model, pytest.fail)
    plain = [replayer(positions=positions) for _ in range(10)][-1]
    with model.middle.register_forward_hook(lambda module, inputs, output: -output):
        assert not torch.equal(model(positions), plain)
        assert all(torch.equal(replayer(positions=positions), model(positions)) for _ in range(10))
    calls = model.calls
    assert torch.equal(replayer(positions=positions), plain)
    assert model.calls == calls


@torch.inference_mode()
def test_checking_a_replay_advances_a_recurrent_state_once():
    state = torch.zeros(64)

    @contextmanager
    def undone():
        before = state.clone()
        yield
        state.copy_(before)

    model, positions = Model(lambda x: x + state.add_(1)), torch.arange(2)
    replayer = Replayer(model, pytest.fail, undone)
    for _ in range(10):
        replayer(positions=positions)
    assert (state == 10).all()
    assert model.calls == REPEATS + 1


@torch.inference_mode()
def test_a_model_may_overwrite_its_input():
    model = torch.nn.Module()
    model.forward = lambda positions, embeddings: embeddings.add_(1) * 2
    replayer, inputs = (
        Replayer(model, pytest.fail),
        dict(positions=torch.arange(2), embeddings=torch.empty(2)),
    )
    for step in range(10):
        inputs["embeddings"].fill_(step)
        assert (replayer(**inputs) == 2 * (step + 1)).all()


def test_old_recordings_are_dropped():
    assert serve(Model(), [size for size in (*range(1, 8), 1) for _ in range(6)]) == ([], 8 * (REPEATS + 1))


@pytest.mark.parametrize(
    ("middle", "obstacle"),
    [
        (lambda x: x * x.sum().item(), "item"),
        (lambda x: x if x[0, 0] > 0 else -x, "nonzero"),
        (lambda x: x + x[x > 0].sum(), "index"),
        (lambda x: x * x.tolist()[0][0], "tolist"),
        (lambda x: torch.from_numpy(x.numpy() * 2), "numpy"),
        (lambda x: torch.tensor([1.0]).add_(1) + x, "differed"),
    ],
)
def test_a_model_that_cannot_be_replayed_stays_right(middle, obstacle):
    (found,), calls = serve(Model(middle), [2] * 10)
    assert obstacle in found
    assert calls == 10
