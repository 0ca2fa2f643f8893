"""A wheel, and an install from a git URL, each serve from outside the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.tiny import write_tiny
from tests.vllm.server import assert_predicts, serving

ROOT = Path(__file__).parents[2]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.slow
@pytest.mark.engine
@pytest.mark.skipif(not shutil.which("uv"), reason="needs uv")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_serves(source, tmp_path):
    location = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("uv", "build", "--out-dir", tmp_path, cwd=ROOT)
        (wheel,) = tmp_path.glob("*-py3-none-*.whl")
        location = wheel.as_uri()
    python = tmp_path / "venv/bin/python"
    run("uv", "venv", "--python", sys.executable, "venv", cwd=tmp_path)
    run("uv", "pip", "install", "--python", python, f"qmoe[vllm] @ {location}", cwd=tmp_path)
    assert str(tmp_path) in run(
        python, "-c", "import qmoe_kernels; print(qmoe_kernels.__file__)", cwd=tmp_path
    )
    program = "from qmoe_plugin.loading.recipe import load_recipe; print(load_recipe('int3-small').default)"
    assert run(python, "-c", program, cwd=tmp_path) == "int6-g64\n"
    folder = write_tiny(tmp_path / "model", "qwen3_moe", "ct-nvfp4")
    with serving(tmp_path, folder, "--quantization=qmoe", "--skip-tokenizer-init", python=python) as served:
        assert_predicts(*served, folder)


@pytest.mark.parametrize(
    ("module", "absent"),
    [("qmoe_plugin", "torch"), ("qmoe_plugin.cli.app", "torch"), ("qmoe_layers", "vllm transformers")],
)
def test_imports_stay_light(module, absent, tmp_path):
    loaded = run(sys.executable, "-c", f"import sys, {module}; print(*sys.modules)", cwd=tmp_path).split()
    assert not set(loaded) & set(absent.split())


def test_the_command_runs_as_a_module(tmp_path):
    assert "doctor" in run(sys.executable, "-m", "qmoe_plugin.cli.app", "--help", cwd=tmp_path)


def test_a_float_model_is_quantized_without_pydantic(tmp_path):
    write_tiny(tmp_path / "float", "qwen3_moe", "float")
    program = "import sys; sys.modules['pydantic'] = None; import qmoe_plugin.convert.job\n"
    program += "print(qmoe_plugin.from_pretrained('float', 'int4-g32'))"
    assert "int4-g32" in run(sys.executable, "-c", program, cwd=tmp_path)
