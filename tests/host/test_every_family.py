"""Every MoE family that both transformers and vLLM have, quantized while loading, against transformers."""

import json
from functools import partial

import pytest
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as ARCHITECTURES

from tests.tiny.shrunk import MOE_FAMILIES, shrunk_config, shrunk_model
from tests.tiny.write import INPUT_IDS
from tests.vllm.engine import logits, with_engine

pytestmark = [pytest.mark.engine, pytest.mark.slow]

SPARSE = ["deepseek_v32", "deepseek_v4", "glm_moe_dsa", "hy_v4"]
# vLLM's own code refuses these so small, or needs a GPU's kernels for them.
LEFT_OUT = ["afmoe", "beam", "ergo", "flint", "hy_v3", "inkling_text", "laguna", "mimo_v2_flash"]
LEFT_OUT += ["param2moe", "sarvam_moe"]

# Keys of the published configs, which vLLM reads and transformers does not write.
_BIASED = dict(topk_method="noaux_tc", scoring_func="sigmoid")
_PUBLISHED = {
    **dict.fromkeys(("deepseek_v3", "sarvam_mla"), _BIASED),
    "glm4_moe": dict(head_dim=32),
    "glm4_moe_lite": _BIASED | dict(first_k_dense_replace=1),
    "minimax_m2": dict(rotary_dim=32, scoring_func="sigmoid", use_routing_bias=True),
}


@pytest.mark.parametrize("family", [family for family in MOE_FAMILIES if family not in SPARSE + LEFT_OUT])
def test_family(family, tmp_path):
    from vllm import ModelRegistry

    if ARCHITECTURES[family] not in ModelRegistry.get_supported_archs():
        pytest.skip("vLLM does not list it")
    model = shrunk_model(shrunk_config(family)).requires_grad_(False)
    model.save_pretrained(tmp_path)
    config, recipe = tmp_path / "config.json", tmp_path / "recipe.yaml"
    config.write_text(json.dumps(_PUBLISHED.get(family, {}) | json.loads(config.read_text())))
    recipe.write_text("default: mxfp8\nembeddings: mxfp8\n")

    options = dict(dtype="float32", additional_config={"qmoe": {"recipe": str(recipe)}})
    options["kv_cache_memory_bytes"] = 1 << 27
    found = torch.from_numpy(with_engine(tmp_path, partial(logits, INPUT_IDS[0].tolist()), **options))
    expected = model(INPUT_IDS, use_cache=False).logits[0]
    # The median passes over a token whose routing is a near tie.
    assert ((found - expected).norm(dim=1) / expected.norm(dim=1)).median() < 2e-4


@pytest.mark.parametrize("family", SPARSE)
def test_sparse_attention_is_refused_by_name(family, tmp_path):
    from vllm import EngineArgs

    shrunk_config(family, architectures=[ARCHITECTURES[family]]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"the sparse attention of {ARCHITECTURES[family]}"):
        EngineArgs(str(tmp_path), skip_tokenizer_init=True).create_engine_config()
