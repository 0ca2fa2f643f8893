"""Matrices that make up for the errors before them."""

import shutil

import pytest
import torch
from torch import nn

from qmoe_plugin.convert import correction
from qmoe_plugin.convert.float_stream import FloatStream
from qmoe_plugin.convert.job import convert
from qmoe_plugin.evaluate.quality import compare
from qmoe_plugin.evaluate.streamed import Inputs
from tests.convert.folders import files_in, logits_of
from tests.tiny import relative_error


@pytest.fixture
def on_any_text(monkeypatch):
    monkeypatch.setattr("qmoe_plugin.convert.passes.LEAST_TOKENS", 0)


@pytest.fixture
def written(monkeypatch):
    """The last part of the name of each writer that is corrected."""
    names, goal = set(), FloatStream.goal

    def watched(self, name):
        names.add(name.rpartition(".")[2])
        return goal(self, name)

    monkeypatch.setattr(FloatStream, "goal", watched)
    return names


def test_it_lowers_the_divergence_on_unseen_text(source, out, tmp_path, monkeypatch):
    convert(source, out, "int3-g64", calibration="builtin", tokens=16384 + 512)
    monkeypatch.setattr("qmoe_plugin.convert.passes.LEAST_TOKENS", 10**9)
    convert(source, tmp_path / "apart", "int3-g64", calibration="builtin", tokens=16384 + 512)
    _, corrected, apart = compare(source, [out, tmp_path / "apart"], tokens=2048).models
    assert corrected.kl_divergence < 0.8 * apart.kl_divergence


@pytest.mark.parametrize(
    ("family", "writers"),
    [
        ("granitemoe", {"o_proj", "experts"}),
        ("gpt_oss", {"o_proj", "experts"}),
        ("llama4", {"o_proj", "experts", "down_proj"}),
        ("deepseek_v3", {"o_proj", "experts", "down_proj"}),
        ("nemotron_h", {"o_proj", "experts", "down_proj"}),
        ("gemma2", set()),  # Norms follow its branches.
    ],
)
def test_each_familys_writers_are_found(family, writers, tiny, out, written, on_any_text):
    convert(tiny(family), out, "int8-g32", calibration="builtin", tokens=300)
    assert written == writers
    assert relative_error(logits_of(out), logits_of(tiny(family))) < 0.05


class Layer(nn.Module):
    """Three branches: one with a gain of a quarter, one behind a gate, and one that is never added."""

    def __init__(self):
        super().__init__()
        self.matrices, self.goals = torch.randn(3, 32, 32) / 6, {}
        self.stream = FloatStream([self])

    def forward(self, hidden_states):
        outputs = dict(
            zip(("steady", "gated", "unused"), hidden_states @ self.matrices[:, None], strict=True)
        )
        for name in outputs:
            if self.stream.is_in_float:
                self.stream.note(name, outputs[name])
            elif self.stream.writes(name):
                self.goals[name] = self.stream.goal(name)
        return hidden_states + outputs["steady"] / 4 + outputs["gated"] * hidden_states[..., :1].sigmoid()


def test_a_writers_goal_leads_to_the_float_stream():
    layer, exact = Layer(), torch.randn(100, 32)
    rounded = exact + torch.randn(100, 32) / 10
    layer.stream.begin(rounded, exact - rounded)
    layer(3 * rounded[None])
    assert list(layer.goals) == ["steady"]
    reached, wanted = 3 * rounded + layer.goals["steady"] / 4, 3 * exact + 3 * exact @ layer.matrices[0] / 4
    torch.testing.assert_close(reached, wanted, atol=0.02, rtol=0)


def test_the_regression_finds_a_linear_gap_and_ignores_a_token_that_is_far_off():
    rows, shares, truth = torch.randn(8000, 16), torch.rand(8000) + 0.5, torch.randn(24, 16) / 4
    tokens, miss, trust = torch.randperm(9000)[:8000], torch.randn(9000, 24) / 10, torch.ones(9000)
    miss[tokens] += shares[:, None] * rows @ truth.T
    miss[tokens[0]], trust[tokens[0]] = 1e4, 1e-4
    found = correction._regression(Inputs(rows, shares, None, tokens), miss, trust, prior=4)
    torch.testing.assert_close(found, truth, atol=0.03, rtol=0)


def test_an_expert_whose_channels_are_all_zero_is_left_as_it_is():
    found = correction._regression(Inputs(torch.zeros(50, 16)), torch.randn(50, 8), torch.ones(50), prior=4)
    assert torch.equal(found, torch.zeros(8, 16))


@pytest.mark.parametrize("stop", [1, 6, 11])
def test_it_resumes_to_the_same_bytes(stop, tiny, out, tmp_path, monkeypatch, on_any_text):
    source = shutil.copytree(tiny("granitemoe"), tmp_path / "source")
    convert(source, tmp_path / "whole", "int4-g32", calibration="builtin", tokens=300)
    calls, rounded = iter(range(stop)), correction.CorrectingCalibration.rounded

    def killed(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return rounded(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(correction.CorrectingCalibration, "rounded", killed)
        convert(source, out, "int4-g32", calibration="builtin", tokens=300)
    convert(source, out, "int4-g32", calibration="builtin", tokens=300)
    assert files_in(out) == files_in(tmp_path / "whole")
