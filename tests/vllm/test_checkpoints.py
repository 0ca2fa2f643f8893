"""Quantized checkpoints through a real engine, against stock transformers on the dequantized weights."""

from functools import partial

import pytest

from tests.checkpoint.published import published
from tests.tiny import CASES, write_tiny
from tests.tiny.mistral import write_mistral
from tests.vllm.engine import assert_logits_match, expected_of, logits, with_engine, with_engines

pytestmark = pytest.mark.engine

# Each takes its own way through vLLM: an embedding as the head, a loader of its own with biases, permuted
# attention rows, and the Transformers back end.
QUICK = [
    ("gemma2", "mlx"),
    ("gpt_oss", "mxfp4"),
    ("llama4", "modelopt-nvfp4"),
    ("olmoe", "gptq-actorder"),
]
QUICK_PUBLISHED = ("granitemoe-mlx-mxfp4", "qwen3moe-ct-nvfp4", "qwen3moe-gptq-actorder")


def marks(family, dialect):
    return [] if (family, dialect) in QUICK else [pytest.mark.slow]


@pytest.mark.parametrize(
    ("family", "dialect"), [pytest.param(*case, marks=marks(*case)) for case in CASES if case[1] != "float"]
)
def test_family(family, dialect, tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, family, dialect))
    assert_logits_match(with_engine(tmp_path, partial(logits, ids)), expected)


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param(f, marks=[] if f.name in QUICK_PUBLISHED else [pytest.mark.slow], id=f.name)
        for f in published()
    ],
)
def test_as_the_producer_wrote_it(folder):
    ids, expected = expected_of(folder)
    if "pruned" in folder.name:
        with pytest.raises(ValueError, match="unsupported moe_sparsity_config method 'prune'"):
            with_engine(folder, partial(logits, ids))
        return
    assert_logits_match(with_engine(folder, partial(logits, ids)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mixtral", "ministral3", "mistral4"])
def test_mistrals_own_layout(kind, tmp_path):
    ids, expected = expected_of(write_mistral(tmp_path, kind, fp8=True))
    found = with_engine(tmp_path, partial(logits, ids), dtype="float32", load_format="mistral")
    assert_logits_match(found, expected, bound=1e-3)


@pytest.mark.slow
def test_the_triton_back_end_in_an_engine(tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, "granitemoe", "mlx"))
    (found,) = with_engines(tmp_path, [(partial(logits, ids, ends=range(3)), {"QMOE_BACKEND": "triton"})])
    assert_logits_match(found, expected[:3])
