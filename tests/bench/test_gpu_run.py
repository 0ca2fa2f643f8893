"""benchmarks/gpu_run.py: its runner, on steps that fail in each way, and its check of a whole model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import generation
from benchmarks.runner import Runner, Step
from qmoe_kernels.backends import use_backend
from qmoe_plugin import from_pretrained

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_run.py"


def shell(name, script, **options):
    return Step(name, ["sh", "-c", script], **options)


def records(folder):
    return {step["name"]: step for step in json.loads((folder / "results.json").read_text())["steps"]}


def test_a_failure_a_crash_and_a_hang_do_not_stop_the_rest(tmp_path):
    runner = Runner(tmp_path / "out", "a machine")
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    hang = f"trap '' INT; echo [1] > {runner.data_file}; sleep 600 > {pipe} & wait"
    parts = {
        "first": [
            shell("fails", r"printf 'a bad byte: \377\nthe cause\n' >&2; exit 3"),
            shell("crashes", f"echo '[1, ' > {runner.data_file}; kill -SEGV $$"),
            Step("is absent", [str(tmp_path / "absent")]),
            shell("hangs", hang),
            shell("follows", "echo $WORD", variables={"WORD": "hello"}),
        ],
        "second": [
            shell("looks", f"cp {runner.out}/results.json {runner.data_file}"),
            shell("rests", "false", skip="why"),
        ],
    }
    assert not runner.run(parts, 4)

    found = records(runner.out)
    assert {name: step["status"].split(" (")[0] for name, step in found.items()} == {
        "fails": "failed",
        "crashes": "crashed",
        "is absent": "failed",
        "hangs": "timed out",
        "follows": "passed",
        "looks": "passed",
        "rests": "skipped",
    }
    assert (found["fails"]["notes"], found["follows"]["notes"]) == (["the cause"], ["hello"])
    assert (found["hangs"]["data"], found["crashes"]["data"], found["follows"]["data"]) == ([1], None, None)
    midway = [step["status"] for step in found["looks"]["data"]["steps"]]
    assert midway[-3:] == ["passed", "unfinished", "not run"]
    # The pipe ends only once the hanging step's child is dead.
    os.set_blocking(reader, True)
    assert os.read(reader, 1) == b""
    os.close(reader)
    assert sorted(os.listdir(runner.out)) == ["log.txt", "results.json", "summary.txt"]
    assert (
        (runner.out / "summary.txt").read_text().endswith("2 steps passed, 1 were skipped, 4 did not pass\n")
    )


def test_a_part_that_runs_again_replaces_only_its_own_results(tmp_path):
    assert not Runner(tmp_path, "H100").run({"a": [shell("a", "false")], "b": [shell("b", "true")]}, 60)
    assert Runner(tmp_path, "H100").run({"a": [shell("a", "true")]}, 60)
    assert {name: step["status"] for name, step in records(tmp_path).items()} == {
        "a": "passed",
        "b": "passed",
    }
    with pytest.raises(FileExistsError, match="name a new folder"):
        Runner(tmp_path, "a rehearsal")


def test_generation_names_a_layer_that_is_wrong_only_in_decoding(tmp_path):
    generation.write(tmp_path, tiny=True)
    options = {"recipe": "int4-g64", "device": generation.DEVICE, "quantize_activations": False}
    model = from_pretrained(tmp_path, **options)
    with use_backend("reference"):
        reference = from_pretrained(tmp_path, **options)
    experts = model.get_submodule(name := "model.layers.0.mlp.experts")
    experts.register_forward_hook(lambda _, inputs, out: out * 1.05 if len(out) == 1 else out)
    errors = generation.layer_errors(model, reference, [torch.arange(6, device=generation.DEVICE)[None]])
    assert [layer for layer, found in errors.items() if found["error"] > found["bound"]] == [name]


def gpu_run(*arguments):
    variables = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ""}
    return subprocess.run([sys.executable, SCRIPT, *arguments], env=variables, capture_output=True, text=True)


def test_without_a_gpu_only_a_rehearsal_starts(tmp_path):
    result = gpu_run(tmp_path / "out")
    assert result.returncode == 1 and "torch finds no GPU" in result.stderr
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_the_rehearsal_passes_and_says_what_it_is(tmp_path):
    result = gpu_run(tmp_path, "--rehearse")
    assert result.returncode == 0, result.stdout
    assert "nothing ran on a GPU" in (tmp_path / "summary.txt").read_text().splitlines()[0]
