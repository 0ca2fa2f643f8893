"""Triton's own compile and launch path, against a driver that runs nothing."""

import json

SCRIPT = """
import json, torch, triton
from qmoe_kernels import matmul
from qmoe_kernels.selfcheck.samples import Sample
from qmoe_kernels.selfcheck.audit import blank_weight
from qmoe_kernels.triton.launching.compiling import compile_ahead
from qmoe_kernels.triton.launching.launch import recording
from qmoe_kernels.triton.launching.target import TARGETS
from tests.gpu.stub_driver import stub_driver

hooked, compiles = [], []
triton.knobs.runtime.jit_post_compile_hook = lambda compile, **_: hooked.append(compile)
triton.knobs.compilation.listener = lambda cache_hit, **_: compiles.append(not cache_hit)
w, x = blank_weight(Sample("int4-g64"), (64, 128)), torch.empty(16, 128).bfloat16()
with stub_driver() as launched:
    with recording() as recorded:
        matmul(x, w)
    compile_ahead([(launch, TARGETS["sm90"]) for launch in recorded], 600)
    for rows in (x, x[:9], x.T.contiguous().T):
        matmul(rows, w)
    described = [each["specialization_data"] for each in hooked]
    print(json.dumps([[json.loads(each)["name"] for each in described], compiles, launched()]))
"""


def test_one_compile_serves_a_range_of_batches_with_vllms_hook_set(compiling, tmp_path, monkeypatch):
    """vLLM sets that hook after warming up. Triton then writes a new variant's constants as JSON."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    result = compiling("-c", SCRIPT)
    assert result.returncode == 0, result.stderr
    (name,), compiles, launches = json.loads(result.stdout)
    assert name.endswith("product")
    assert compiles == [True, False]
    assert launches == 3
