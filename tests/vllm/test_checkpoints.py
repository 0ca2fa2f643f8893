"""Quantized checkpoints through a real engine, against stock transformers on the dequantized weights."""

from functools import partial

import pytest

from tests.tiny import CASES, write_tiny
from tests.vllm.engine import assert_logits_match, expected_of, logits, with_engine

pytestmark = pytest.mark.engine

# Each takes its own way through vLLM: adopted routers and a tied head, a loader of its own with biases,
# permuted attention rows, and the Transformers back end.
QUICK = [
    ("granitemoe", "mlx"),
    ("gpt_oss", "mxfp4"),
    ("llama4", "modelopt-nvfp4"),
    ("olmoe", "gptq-actorder"),
]
HYBRID = ("nemotron_h", "qwen3_next")


def marks(family, dialect):
    return [
        *([] if (family, dialect) in QUICK else [pytest.mark.slow]),
        *([pytest.mark.gpu] if family in HYBRID else []),
    ]


@pytest.mark.parametrize(
    ("family", "dialect"), [pytest.param(*case, marks=marks(*case)) for case in CASES if case[1] != "float"]
)
def test_family(family, dialect, tmp_path):
    ids, expected = expected_of(write_tiny(tmp_path, family, dialect))
    assert_logits_match(with_engine(tmp_path, partial(logits, ids)), expected)
