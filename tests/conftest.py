import functools
import os
import tempfile

# Threads that spin while they wait would take the cores from the other worker. OpenMP reads this as it loads.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch

HAS_GPU = torch.cuda.is_available()

# Triton reads this when it is first imported.
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")
    from triton.runtime import interpreter

    # Its overflow checks take much of the interpreter's time, and assert nothing outside debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
# Tests neither read nor write the user's tuning.
_cache = tempfile.TemporaryDirectory()
os.environ["QMOE_CACHE_DIR"] = _cache.name
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A file's tests share fixtures that are slow to make, so they stay in one process."""
    from xdist.scheduler import LoadFileScheduling

    return LoadFileScheduling(config, log)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(family, dialect)` gives a folder, which tests must not change."""
    from tests.tiny import write_tiny

    @functools.cache
    def folder(family, dialect):
        return write_tiny(tmp_path_factory.mktemp(f"{family}-{dialect}"), family, dialect)

    return lambda family, dialect="float": folder(family, dialect)


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    """A float Qwen3 MoE with a tokenizer. As in real models, a few channels of its inputs are large."""
    from tests.tiny.families import random_model, save_tokenizer

    settings = dict(hidden_size=128, moe_intermediate_size=256, num_attention_heads=4, num_key_value_heads=4)
    settings |= dict(norm_topk_prob=False, bos_token_id=None, eos_token_id=None, initializer_range=0.05)
    model, folder = random_model("qwen3_moe", **settings), tmp_path_factory.mktemp("source")
    model.model.embed_tokens.weight.data *= 20
    for layer in model.model.layers:
        layer.input_layernorm.weight.data[::16] = layer.post_attention_layernorm.weight.data[::16] = 4
    model.bfloat16().save_pretrained(folder)
    save_tokenizer(folder, chat_template="{{ messages }}")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
