"""Kills, full disks and mistakes lose nothing, and leave nothing that passes for a checkpoint."""

import multiprocessing
import os
import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import save_file

from qmoe_kernels import QmoeError
from qmoe_plugin.convert.job import convert
from qmoe_plugin.convert.plan import Options
from qmoe_plugin.convert.planned import PlannedWeight
from qmoe_plugin.convert.workspace import workspace
from qmoe_plugin.evaluate.text import CALIBRATION_SAMPLE
from tests.convert.folders import files_in, tensors_in
from tests.faults import FAULTS, after_each_fault
from tests.tiny.families import small_llama

PLAIN = {"recipe": "int4-g64-zp", "shard_bytes": 100_000, "calibration": "none"}
CALIBRATED = {"bits": 6, "calibration": CALIBRATION_SAMPLE, "tokens": 128}


def count_rounding(monkeypatch, stop_after=None, stop=None):
    done, original = [], PlannedWeight.with_activations

    def counted(self, *arguments):
        if len(done) == stop_after:
            stop()
        done.append(self.name)
        return original(self, *arguments)

    monkeypatch.setattr(PlannedWeight, "with_activations", counted)
    return done


def interrupt():
    raise KeyboardInterrupt


def convert_until_killed(source, out):
    count_rounding(pytest.MonkeyPatch(), 20, lambda: os.kill(os.getpid(), signal.SIGKILL))
    convert(source, out, **PLAIN)


def assert_unfinished(out):
    assert not out.exists()
    assert not list(out.parent.glob("out.partial/**/config.json"))


def assert_resumes(source, out, arguments, monkeypatch):
    assert_unfinished(out)
    rounded = count_rounding(monkeypatch)
    assert "resumed an unfinished conversion" in convert(source, out, **arguments).notes
    redone = len(rounded)
    convert(source, out.with_name("whole"), **arguments)
    assert files_in(out) == files_in(out.with_name("whole"))
    assert redone < len(rounded) - redone
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "whole"]


def test_a_kill(source, out, monkeypatch):
    process = multiprocessing.get_context("spawn").Process(target=convert_until_killed, args=(source, out))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert_resumes(source, out, PLAIN, monkeypatch)


@pytest.mark.parametrize("arguments", [CALIBRATED, {"recipe": "nvfp4", "calibration": "self", "tokens": 32}])
def test_an_interrupted_calibration(arguments, source, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_rounding(patch, 30, interrupt)
        convert(source, out, **arguments)
    assert_resumes(source, out, arguments, monkeypatch)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"recipe": "int8-g64-sym", "options": Options(search=False), "shard_bytes": 30_000},
        pytest.param(CALIBRATED | {"bits": 10, "tokens": 16}, marks=pytest.mark.slow),
    ],
    ids=["plain", "calibrated"],
)
def test_a_fault_at_any_step(fault, arguments, tmp_path):
    source = tmp_path / "source"
    small_llama(0).save_pretrained(source)
    (source / "pooling").mkdir()
    (source / "pooling" / "settings.json").write_text("{}")
    convert(source, tmp_path / "whole", **arguments)
    before, whole, finished = files_in(source), files_in(tmp_path / "whole"), []
    (tmp_path / "empty").mkdir()
    for folder in after_each_fault(
        fault, tmp_path / "empty", lambda x: convert(source, x / "out", **arguments), tmp_path
    ):
        finished.append((folder / "out").exists())
        if finished[-1]:
            assert files_in(folder / "out") == whole
            shutil.rmtree(folder / "out")
        convert(source, folder / "out", **arguments)
        assert files_in(folder / "out") == whole and os.listdir(folder) == ["out"]
    assert files_in(source) == before and finished.count(False) > 30 and finished[-1]


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_a_write_that_fails(source, out, monkeypatch):
    with pytest.raises(OSError, match=r"model-000\d\d-of.*too large"), file_size_limit(95_000):
        convert(source, out, **PLAIN)
    assert_resumes(source, out, PLAIN, monkeypatch)


def test_a_disk_that_is_too_small_is_refused_at_once(source, out, monkeypatch):
    usage = shutil.disk_usage(out.parent)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    rounded = count_rounding(monkeypatch)
    for arguments in (PLAIN, CALIBRATED):
        with pytest.raises(QmoeError, match="has 0 MB free"):
            convert(source, out, **arguments)
    assert not rounded and not list(out.parent.iterdir())


def test_another_job_neither_resumes_nor_removes_unfinished_work(source, out, monkeypatch, tmp_path):
    source = shutil.copytree(source, tmp_path / "source")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        count_rounding(patch, 20, interrupt)
        convert(source, out, **PLAIN)
    before = files_in(tmp_path / "out.partial")
    with pytest.raises(QmoeError, match="unfinished conversion with another recipe"):
        convert(source, out, **PLAIN | {"recipe": "nvfp4"})
    save_file({name: 2 * x for name, x in tensors_in(source).items()}, source / "model.safetensors")
    with pytest.raises(QmoeError, match="unfinished conversion with another source"):
        convert(source, out, **PLAIN)
    assert files_in(tmp_path / "out.partial") == before


def test_two_conversions_cannot_share_an_out(source, out):
    with workspace(out, {}), pytest.raises(QmoeError, match="another conversion is writing"):
        convert(source, out, "mxfp4")


@pytest.mark.parametrize("name", ["out", "out.partial"])
def test_a_users_folder_is_never_touched(name, source, out):
    (out.parent / name).mkdir()
    (out.parent / name / "notes.txt").write_text("mine")
    with pytest.raises(QmoeError, match=r"already exists|is not qmoe's"):
        convert(source, out, "mxfp4")
    assert files_in(out.parent) == {f"{name}/notes.txt": b"mine"}


def test_the_source_is_never_overwritten(source, out):
    before = files_in(source)
    out.symlink_to(source)
    for target in (source, out, source / "config.json"):
        with pytest.raises(QmoeError, match="already exists"):
            convert(source, target, "mxfp4")
    assert files_in(source) == before


def test_an_empty_out_is_filled(source, out):
    out.mkdir()
    convert(source, out, "mxfp4")
    assert (out / "config.json").exists()


def test_private_files_do_not_travel(source, out, tmp_path):
    source = shutil.copytree(source, tmp_path / "source")
    (tmp_path / "private.txt").write_text("private")
    (source / ".env.json").write_text("private")
    (source / "notes.txt").symlink_to(tmp_path / "private.txt")
    with pytest.raises(QmoeError, match=r"notes\.txt links to"):
        convert(source, out, "mxfp4")
    (source / "notes.txt").unlink()
    convert(source, out, "mxfp4")
    assert b"private" not in files_in(out).values()


@pytest.mark.parametrize("name", ["model.layers.1.mlp.experts.2.up_proj.weight", "model.norm.weight"])
def test_nan_is_named(name, source, out, tmp_path):
    source, tensors = shutil.copytree(source, tmp_path / "source"), tensors_in(source)
    tensors[name][3] = torch.nan
    save_file(tensors, source / "model.safetensors")
    with pytest.raises(QmoeError, match=f"{name}.*NaN"):
        convert(source, out, "int4-g64")
    assert_unfinished(out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"size": 100_000}, r"budget cannot be met.*takes 0\.\d+MB, or 2\.\d+ bits"),
        ({"bits": 1.5}, "budget cannot be met"),
        ({"bits": float("nan")}, "--bits must be above 0"),
        ({"bits": 4, "size": 10**9}, "not both"),
        ({"bits": 4, "recipe": "nvfp4"}, "among integer schemes"),
        ({"recipe": "nvfp4", "options": Options(activations=True)}, "need --calibrate"),
        ({"recipe": "int4-g64", "options": Options(activations=True)}, "is for FP8 and FP4 schemes"),
        ({"recipe": "nvfp4", "options": Options(device="cuda:99")}, "'cuda:99' cannot be used"),
        ({"recipe": "nvfp4", "calibration": CALIBRATION_SAMPLE.with_name("absent")}, "no text file"),
    ],
)
def test_mistakes_are_refused_before_any_work(arguments, message, source, out, monkeypatch):
    rounded = count_rounding(monkeypatch)
    with pytest.raises(QmoeError, match=message):
        convert(source, out, **arguments)
    assert not rounded and not list(out.parent.iterdir())
