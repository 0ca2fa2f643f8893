import pytest
import torch
from typer.testing import CliRunner

from qmoe_kernels import QmoeError, selfcheck
from qmoe_kernels.cpu.backend import BACKEND as CPU
from qmoe_plugin.cli.app import app


def doctor(*arguments):
    selfcheck._checked.clear()
    return CliRunner().invoke(app, ["doctor", *arguments])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_a_sound_machine(device):
    result = doctor("--device", device)
    assert result.exit_code == 0, result.output
    assert f"torch {torch.__version__.partition('+')[0]}" in result.output
    assert "ok    int4-g64 x bfloat16" in result.output
    assert "ok    block_scaled_matmul, nvfp4" in result.output


def test_a_wrong_kernel_is_reported_and_the_rest_still_run(monkeypatch):
    sound = CPU.project
    monkeypatch.setattr(
        CPU, "project", lambda x, w, bias: sound(x, w, bias) * (w.spec.scheme.name != "int4-g128-sym")
    )
    result = doctor("--device", "cpu", "--only", "int4")
    assert result.exit_code == 1
    assert "FAIL  int4-g128-sym x float16: QmoeError: matmul" in result.output
    assert result.output.endswith("1 of 3 checks failed\n")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--device", "tpu"], "no device 'tpu'"),
        (["--compile-for", "sm70"], "unknown target"),
        (["--only", "?"], "no check"),
    ],
)
def test_bad_options(arguments, cause):
    error = doctor(*arguments).exception
    assert isinstance(error, QmoeError)
    assert cause in str(error)
