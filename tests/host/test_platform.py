"""When the platform takes a machine, and what it makes of a user's settings."""

import json

import pytest
import torch

from qmoe_plugin.vllm.host import detect
from tests.tiny.families import config_of

pytestmark = pytest.mark.engine


def broken_probe():
    raise RuntimeError


@pytest.mark.parametrize("name", ["cuda", "rocm", "xpu", "tpu", "cpu"])
def test_a_built_in_platform_wins(name, monkeypatch):
    from vllm.platforms import builtin_platform_plugins

    monkeypatch.setitem(builtin_platform_plugins, name, lambda: "their.Platform")
    assert detect() is None


@pytest.mark.parametrize(
    ("other", "ours"), [(lambda: "their.Platform", False), (lambda: None, True), (broken_probe, True)]
)
def test_another_plugin_wins_if_it_wants_the_machine(other, ours, monkeypatch):
    monkeypatch.setattr(
        "vllm.plugins.load_plugins_by_group", lambda group: {"qmoe_host": detect, "other": other}
    )
    assert (detect() is not None) == ours


@pytest.fixture
def configure(tmp_path):
    from vllm import EngineArgs

    def configure(config=None, **options):
        stock = config_of("gpt_oss", architectures=["GptOssForCausalLM"], dtype="bfloat16")
        (tmp_path / "config.json").write_text(json.dumps(stock.to_dict() | (config or {})))
        return EngineArgs(str(tmp_path), skip_tokenizer_init=True, **options).create_engine_config()

    return configure


def test_the_length_is_fitted_to_memory_unless_the_user_set_it(configure):
    assert configure().model_config.original_max_model_len == -1
    assert configure(max_model_len=100).model_config.original_max_model_len == 100


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(kv_cache_dtype="fp8"), "--kv-cache-dtype fp8"),
        (dict(compilation_config={"mode": 3}), "compilation mode VLLM_COMPILE"),
        (dict(all2all_backend="deepep_low_latency"), "all-to-all backend deepep_low_latency"),
        (dict(speculative_config={"method": "ngram", "num_speculative_tokens": 2}), "speculative decoding"),
        (dict(config={"quantization_config": {"quant_method": "mxfp4"}}), "Pass --quantization qmoe"),
        (dict(config={"index_topk": 2048}), "sparse attention of GptOssForCausalLM"),
        (dict(mamba_ssm_cache_dtype="int8"), "--mamba-ssm-cache-dtype int8"),
    ],
)
def test_refusals(configure, options, cause):
    with pytest.raises(ValueError, match=cause):
        configure(**options)


def test_gemma_4_without_its_fast_prefill(configure):
    config = config_of("gemma4", architectures=["Gemma4ForCausalLM"], use_bidirectional_attention=None)
    with pytest.raises(ValueError, match="--kv-sharing-fast-prefill with Gemma 4"):
        configure(config.to_dict(), kv_sharing_fast_prefill=True)


def test_batch_invariant_mode_is_refused(configure, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    with pytest.raises(ValueError, match="VLLM_BATCH_INVARIANT"):
        configure()


def test_a_checkpoint_that_suggests_an_fp8_cache_keeps_a_float_one(configure):
    quantization = dict(quant_method="modelopt", quant_algo="FP8", kv_cache_quant_algo="FP8")
    config = configure({"quantization_config": quantization}, quantization="qmoe")
    assert config.cache_config.cache_dtype == "auto"


@pytest.mark.parametrize(
    ("needs", "cause"),
    [
        (dict(block_size=24), "block_size"),
        (dict(attn_type="encoder_only"), "encoder_only"),
        (dict(use_mla=True, has_sliding_window=True), "sliding window"),
        (dict(use_sparse=True), "sparse"),
        (dict(use_mm_prefix=True), "multimodal"),
        (dict(use_kv_connector=True), "KV connector"),
    ],
)
def test_attention_that_the_kernel_lacks_is_refused(needs, cause):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    config = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)._replace(**needs)
    with pytest.raises(ValueError, match=cause):
        current_platform.get_attn_backend_cls(None, config)
