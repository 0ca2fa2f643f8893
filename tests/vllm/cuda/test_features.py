"""Drafts, KV scales, wide logits, dummy weights and refusals, on vLLM's CUDA path."""

import gc
import json
import shutil
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from qmoe_layers import QuantExperts, WeightModule
from tests.tiny.dialects import CT_FP8_CHANNEL, DIALECTS, ct_group, ct_settings
from tests.vllm.cuda.configs import write_config
from tests.vllm.cuda.process import Failure
from tests.vllm.cuda.sweep import PASSES, compare
from tests.vllm.cuda.worker import start

pytestmark = pytest.mark.engine
slow = pytest.mark.slow
QWEN, DEEPSEEK = "Qwen3MoeForCausalLM", "DeepseekV3ForCausalLM"


@pytest.fixture
def changed(small, tmp_path_factory):
    """A copy of a small model, with `change` applied to its tensors, and more keys in its config."""

    def write(architecture, change=dict, **keys):
        folder = shutil.copytree(small(architecture), tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
        tensors = change(load_file(small(architecture) / "model.safetensors"))
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | keys)
        )
        return folder

    return write


def noise(*shape):
    return (torch.randn(shape) * 0.02).bfloat16()


def renamed_layer(tensors, prefix):
    """The MoE layer under another name, and with other values."""
    return {
        name.replace("model.layers.1.", prefix): -x for name, x in tensors.items() if ".layers.1." in name
    }


def with_mtp(tables, tensors):
    layer = "model.layers.2."
    own = {
        "enorm": noise(256),
        "hnorm": noise(256),
        "shared_head.norm": noise(256),
        "eh_proj": noise(256, 512),
    }
    if tables:
        own |= {
            "embed_tokens": tensors["model.embed_tokens.weight"],
            "shared_head.head": tensors["lm_head.weight"],
        }
    return tensors | renamed_layer(tensors, layer) | {f"{layer}{name}.weight": x for name, x in own.items()}


def as_eagle(head, tensors):
    own = {"fc": noise(256, 512), "enorm": noise(256), "hnorm": noise(256), "norm": noise(256)}
    if head:
        own["lm_head"] = tensors["lm_head.weight"].clone()
        own["lm_head"][-1, -1] += head == "its own"
    return renamed_layer(tensors, "layers.0.") | {f"{name}.weight": x for name, x in own.items()}


def as_dense_eagle(tensors):
    kept = {
        name.replace("model.", ""): x
        for name, x in tensors.items()
        if ".layers.0." in name and ".mlp." not in name
    }
    kept = {name: x for name, x in kept.items() if "_norm" not in name and "input_layernorm" not in name}
    mlp = {f"layers.0.mlp.{role}_proj.weight": noise(256, 256) for role in ("gate", "up", "down")}
    own = {"embed_tokens.weight": tensors["model.embed_tokens.weight"], "fc.weight": noise(256, 512)}
    return kept | mlp | own


def tables_and_experts(runner):
    """How many embeddings and heads are alive, and how many layers of the draft's experts are ours."""
    from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

    gc.collect()
    tables = sum(issubclass(type(each), VocabParallelEmbedding) for each in gc.get_objects())
    return tables, sum(isinstance(module, QuantExperts) for module in runner.speculator.model.modules())


def same_weights_as_stock(on_gpu, folder, **flags):
    return on_gpu(compare, folder, folder, **flags) == PASSES


@pytest.mark.parametrize("tables", [False, pytest.param(True, marks=slow)])
def test_mtp_keeps_no_head_of_its_own(on_gpu, changed, tables):
    folder = changed(DEEPSEEK, partial(with_mtp, tables), num_nextn_predict_layers=1)
    speculation = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}}
    assert on_gpu(start, folder, tables_and_experts, **speculation) == (2, 1)
    assert same_weights_as_stock(on_gpu, folder, **speculation)


@pytest.mark.parametrize(
    ("head", "tables"),
    [pytest.param(None, 2, marks=slow), ("the target's", 2), pytest.param("its own", 3, marks=slow)],
)
def test_eagle_keeps_only_a_head_that_differs(on_gpu, small, changed, head, tables):
    draft = changed(DEEPSEEK, partial(as_eagle, head), num_hidden_layers=1, first_k_dense_replace=0)
    speculation = {
        "speculative_config": {"method": "eagle", "num_speculative_tokens": 2, "model": str(draft)}
    }
    assert on_gpu(start, small(DEEPSEEK), tables_and_experts, **speculation) == (tables, 1)
    assert head != "its own" or same_weights_as_stock(on_gpu, small(DEEPSEEK), **speculation)


@slow
def test_a_dense_draft_that_vllm_loads_drops_its_copies(on_gpu, small, changed):
    draft = changed(QWEN, as_dense_eagle)
    sizes = dict(
        vocab_size=512, hidden_size=256, intermediate_size=256, num_attention_heads=4, num_hidden_layers=1
    )
    (draft / "config.json").write_text(
        json.dumps(sizes | dict(model_type="llama", architectures=["LlamaForCausalLM"]))
    )
    speculation = {"method": "eagle", "num_speculative_tokens": 2, "model": str(draft)}
    assert on_gpu(start, small(QWEN), tables_and_experts, speculative_config=speculation) == (2, 0)


@slow
def test_a_whole_model_as_a_draft_keeps_its_tables(on_gpu, small, changed):
    speculation = {"method": "draft_model", "num_speculative_tokens": 2, "model": str(changed(QWEN))}
    speculation["quantization"] = "qmoe-int4-g64"
    assert on_gpu(start, small(QWEN), tables_and_experts, speculative_config=speculation) == (4, 2)


def reloaded_draft(folder, runner):
    """How the draft's experts and the shared head change."""
    draft = runner.speculator.model
    (experts,) = (module for module in draft.modules() if isinstance(module, QuantExperts))
    watched = experts.banks[0].down.unpack().dequantize, runner.model.lm_head.quantized.dequantize
    before = [read() for read in watched]
    draft.load_weights((name, -x) for name, x in load_file(folder / "model.safetensors").items())
    down = experts.banks[0].down.unpack().dequantize()
    return float((down + before[0]).norm() / down.norm()), torch.equal(watched[1](), before[1])


def test_reloading_a_draft_leaves_the_targets_head(on_gpu, changed):
    folder = changed(DEEPSEEK, partial(with_mtp, True), num_nextn_predict_layers=1)
    speculation = {"method": "mtp", "num_speculative_tokens": 1}
    error, same_head = on_gpu(start, folder, partial(reloaded_draft, folder), speculative_config=speculation)
    assert error < 0.02 and same_head


def with_split_table(tensors):
    """As LongCat stores its n-gram embedding. vLLM joins the parts, and leaves the padding unwritten."""
    name = "model.ngram_embeddings.oe_embedder.weight"
    table = tensors.pop(name)
    parts = table.split([len(table) // 2 - 1, len(table) // 2 + 1])
    return tensors | {name.replace("oe_embedder", f"embedders.{n}"): part for n, part in enumerate(parts)}


@slow
def test_an_embedding_from_several_tensors(on_gpu, changed):
    assert same_weights_as_stock(on_gpu, changed("LongcatFlashNgramForCausalLM", with_split_table))


SCALES = {"k": [0.25, 0.5, 1.0, 2.0], "v": [3.0, 4.0, 5.0, 6.0]}


def with_head_scales(tensors):
    names = {f"model.layers.{n}.self_attn.{x}_scale": x for n in (0, 1) for x in SCALES}
    return tensors | {name: torch.tensor(SCALES[x]).view(4, 1, 1) for name, x in names.items()}


def kv_scales(runner):
    attention = runner.model.model.layers[1].self_attn.attn
    return attention.kv_cache_dtype, {"k": attention._k_scale.tolist(), "v": attention._v_scale.tolist()}


@pytest.mark.parametrize("declared", [True, pytest.param(False, marks=slow)])
def test_kv_scales_for_each_head(on_gpu, changed, declared):
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True, "dynamic": False}
    settings = ct_settings("float-quantized", ct_group(CT_FP8_CHANNEL)) | {"kv_cache_scheme": scheme}
    folder = changed(QWEN, with_head_scales, **{"quantization_config": settings} if declared else {})
    dtype, scales = on_gpu(start, folder, kv_scales, kv_cache_dtype="auto" if declared else "fp8")
    assert dtype.startswith("fp8") and scales == SCALES


def logits_of(hidden, runner):
    return runner.model.compute_logits(torch.tensor(hidden).bfloat16()).numpy()


@pytest.mark.parametrize("tied", [pytest.param(False, marks=slow), True])
def test_a_float32_head(on_gpu, changed, tied):
    folder = changed(
        QWEN,
        lambda xs: {n: x for n, x in xs.items() if not (tied and "lm_head" in n)},
        tie_word_embeddings=tied,
    )
    head = load_file(folder / "model.safetensors")["model.embed_tokens.weight" if tied else "lm_head.weight"]
    hidden = noise(3, 256)
    found = on_gpu(start, folder, partial(logits_of, hidden.tolist()), hf_overrides={"head_dtype": "float32"})
    torch.testing.assert_close(
        torch.from_numpy(found), (hidden.double() @ head.double().T).float(), rtol=0, atol=1e-7
    )


def schemes(runner):
    layer = runner.model.model.layers[0]
    parts = layer.self_attn.qkv_proj, layer.mlp.experts
    return [{str(m.scheme) for m in part.modules() if isinstance(m, WeightModule)} for part in parts]


@pytest.mark.parametrize(
    ("dialect", "quantization", "expected"),
    [
        (None, "qmoe-nvfp4", [{"nvfp4"}] * 2),
        ("fp8-block", "qmoe", [{"fp8-block"}] * 2),
        pytest.param("mxfp4", "qmoe", [set(), {"mxfp4"}], marks=slow),
        pytest.param("awq", "qmoe", [{"int4-g64-zp"}] * 2, marks=slow),
        pytest.param("ct-nvfp4", "qmoe", [{"nvfp4"}] * 2, marks=slow),
        pytest.param("mlx", "qmoe", [{"int4-g64"}] * 2, marks=slow),
    ],
)
def test_dummy_weights_need_only_a_config(on_gpu, changed, dialect, quantization, expected):
    folder = changed(QWEN, **{"quantization_config": DIALECTS[dialect].settings} if dialect else {})
    (folder / "model.safetensors").unlink()
    assert on_gpu(start, folder, schemes, load_format="dummy", quantization=quantization) == expected


def real_after_dummy(folder, runner):
    runner.model.load_weights(load_file(folder / "model.safetensors").items())
    return runner.model.lm_head.quantized.dequantize().numpy()


@slow
def test_real_weights_can_replace_dummy_ones(on_gpu, small):
    found = on_gpu(start, small(QWEN), partial(real_after_dummy, small(QWEN)), load_format="dummy")
    expected = load_file(small(QWEN) / "model.safetensors")["lm_head.weight"].float()
    assert (torch.from_numpy(found) - expected).norm() < 0.01 * expected.norm()


@slow
def test_deepseek_v41_avoids_the_attention_that_reads_vllms_codes(on_gpu, small):
    started = partial(
        on_gpu, start, small("DeepseekV41ForCausalLM"), sm=100, language_model_only=True, kv_cache_dtype="fp8"
    )
    assert started(attention_kind) == "DeepseekV4FlashMLAAttention"
    with pytest.raises(Failure, match="needs vLLM's own MXFP8 layers"):
        started(attention_backend="FLASHMLA_MEGA_ATTN_DSV41")


def attention_kind(runner):
    return next(type(module).__name__ for module in runner.model.modules() if hasattr(module, "wo_a"))


def start_without_reading(folder, **flags):
    from qmoe_plugin.checkpoint.raw import RawTensor

    with patch.object(RawTensor, "read", side_effect=SystemExit("a tensor was read")):
        start(folder, **flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({}, "a tensor was read"),
        ({"load_format": "npcache"}, "--load-format npcache"),
        ({"additional_config": {"zaya_fp8_lm_head": True}}, "zaya_fp8_lm_head"),
    ],
)
def test_refusals_come_before_any_tensor_is_read(on_gpu, small, flags, cause):
    with pytest.raises(Failure, match=cause):
        on_gpu(start_without_reading, small(QWEN), **flags)


def test_a_model_that_needs_each_experts_output_is_refused_before_reading(on_gpu, small, tmp_path):
    on_gpu(write_config, tmp_path, "ErgoForCausalLM")
    save_file({"model.norm.weight": noise(256)}, tmp_path / "model.safetensors")
    with pytest.raises(Failure, match="processes each expert's output before the sum"):
        on_gpu(start_without_reading, tmp_path)
