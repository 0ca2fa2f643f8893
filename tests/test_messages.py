"""What the commands say around their work."""

import importlib.metadata
import io
import time
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import hub
from qmoe_plugin.cli.app import app
from qmoe_plugin.sizes import megabytes
from tests.convert.folders import config_in, tensors_in


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_the_version():
    assert run("--version") == f"qmoe {importlib.metadata.version('qmoe')}\n"


def test_commands_agree_on_the_size(source, out):
    forecast = run("inspect", source, "--recipe", "int4-g64")
    planned = run("convert", source, out, "--recipe", "int4-g64", "--dry-run")
    written = run("convert", source, out, "--recipe", "int4-g64", "--no-search")
    size = megabytes(sum(tensor.nbytes for tensor in tensors_in(out).values()))
    for text in (forecast, planned, written, run("inspect", out), (out / "README.md").read_text()):
        assert size in text
    assert "tokens a second" in planned and "tokens/s" in forecast


def test_a_bar_shows_only_for_bytes_that_are_downloaded(monkeypatch):
    monkeypatch.setattr(hub, "_BAR_DELAY", 0.001)
    for unit, count, is_shown in [("it", 8, False), ("B", 0, False), ("B", 8, True)]:
        with hub._LateBar(total=8, unit=unit, file=(screen := io.StringIO()), mininterval=0) as bar:
            time.sleep(0.01)
            bar.update(count)
        assert bool(screen.getvalue().strip()) == is_shown


def test_vllm_asks_for_the_flag(source, out, monkeypatch):
    from vllm.config import ModelConfig

    from qmoe_plugin.vllm import missing_flag, register

    register()
    run("convert", source, out, "--recipe", "int4-g64", "--no-search")
    with pytest.raises((QmoeError, ValueError), match="add --quantization qmoe"):
        ModelConfig(str(out))
    assert ModelConfig(str(out), quantization="qmoe").quantization == "qmoe"

    said = []
    monkeypatch.setattr(missing_flag, "init_logger", lambda _: SimpleNamespace(warning_once=said.append))
    settings = config_in(out)["quantization_config"] | {"quant_method": "compressed-tensors"}
    for folder in (source, out):
        missing_flag.ask_for_flag(settings, SimpleNamespace(name_or_path=str(folder)))
    assert len(said) == 1 and "add --quantization qmoe" in said[0]
