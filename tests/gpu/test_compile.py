"""The kernels compile for every target, and the machine code has what speed needs."""

import importlib.util
import json

import pytest

from qmoe_kernels.triton.launching.target import TARGETS

# Every target, and between them every step and scheduler and the tightest shared memory.
COVERING = {
    "sm80": ["fp8-block x bfloat16, decode"],
    "sm86": ["int3-g64 x bfloat16, prefill"],
    "sm89": ["fp8-channel x fp8-channel, decode"],
    "sm90": [
        "int4-g64 x bfloat16, decode",
        "mxfp4 x bfloat16, decode",
        "fp8-block x fp8-block-1x128, prefill",
        "int4-g64 x bfloat16, embedding",
        "vector-matrix",
        "expert cache of 128",
        "batched_matmul",
        "quantize_affine, dequantize",
    ],
    "sm100": ["block_scaled_matmul, mxfp8, 256 rows"],
    "sm120": ["block_scaled_matmul, nvfp4, 4 rows"],
    "gfx942": ["fp8-block x fp8-block-1x128, decode", "expert cache of 512"],
    "gfx950": ["block_scaled_matmul, mxfp4, 4 rows"],
}

SCRIPT = """
import json, sys
from qmoe_kernels.selfcheck.audit import audit
from qmoe_kernels.triton.launching.target import TARGETS

chosen = json.loads(sys.argv[1]).items()
print(json.dumps([vars(found) for name, work in chosen for found in audit(TARGETS[name], work.__contains__)]))
"""


def test_a_covering_set(compiling):
    result = compiling("-c", SCRIPT, json.dumps(COVERING))
    assert result.returncode == 0, result.stderr
    findings = json.loads(result.stdout)
    assert {(found["target"], found["workload"]) for found in findings} == {
        (target, name) for target in TARGETS for name in COVERING[target]
    }
    assert [found for found in findings if found["faults"]] == []
    decode = [
        found["per_weight"] for found in findings if found["target"] == "sm90" and "16x256" in found["kernel"]
    ]
    assert len(decode) == 3
    assert 1 < min(decode) <= max(decode) <= 2.5


@pytest.fixture
def loops(compiling):
    def ask(*question):
        result = compiling("-m", "tests.gpu.loops", *question)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return ask


def test_the_audit_finds_the_race_once_the_wait_is_taken_out(loops):
    gate_up, down, _ = loops("faults_without_the_wait")
    assert all("overwrites a register that a wgmma still reads" in "".join(each) for each in (gate_up, down))


@pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM's files")
def test_the_fp8_loop_at_one_token_is_about_as_short_as_vllms(loops):
    assert all(50 < ours <= 1.3 * theirs for ours, theirs in loops("fp8_beside_vllm"))


@pytest.mark.parametrize("scheme", ["int4-g64", pytest.param("mxfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "model",
    ["gpt-oss", *(pytest.param(name, marks=pytest.mark.slow) for name in ("qwen3-30b", "deepseek-v3"))],
)
def test_4_bit_prefill_takes_three_instructions_a_weight(loops, scheme, model):
    counts = loops("prefill", f"{scheme} x bfloat16", model)
    assert 1 < min(counts) <= max(counts) <= 3


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_everything(compiling, target):
    result = compiling(
        "-c", "from qmoe_plugin.cli.app import main; main()", "doctor", "--compile-for", target
    )
    assert result.returncode == 0, result.stdout + result.stderr
