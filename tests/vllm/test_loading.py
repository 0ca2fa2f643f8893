"""What the loader accepts, refuses and hands to vLLM. Models are loaded as a worker does, with no engine."""

import json
import shutil
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from qmoe_kernels import QmoeError
from qmoe_kernels.shards import stack
from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.vllm.board import Board
from tests.kernels.oracle import assert_near, moe, routing
from tests.vllm.engine import PROCESSES

pytestmark = pytest.mark.engine


def load_model(folder, look, options):
    from vllm.config import set_current_vllm_config
    from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model
    from vllm.platforms import current_platform

    options = {"quantization": "qmoe", "skip_tokenizer_init": True, "max_model_len": 64} | options
    try:
        # The platform's checks are about running a model, which nothing here does.
        with patch.object(type(current_platform), "check_and_update_config"):
            config = EngineArgs(model=str(folder), **options).create_engine_config()
        # Given BF16 instructions, vLLM would repack convolutions with an op that its CUDA wheel lacks.
        with set_current_vllm_config(config), patch("torch.cpu._is_avx512_bf16_supported", lambda: False):
            init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
            ensure_model_parallel_initialized(1, 1)
            return look(get_model(vllm_config=config), config)
    except Exception as error:
        raise ValueError(str(error)) from error


def nothing(model, config):
    return None


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        yield pool


@pytest.fixture(scope="module")
def load(pool):
    return lambda folder, look=nothing, **options: pool.submit(load_model, folder, look, options).result()


@pytest.fixture(scope="module")
def tiny(tiny, tmp_path_factory):
    """A copy, with `change` applied to its tensors."""

    def write(family, dialect="float", change=None):
        folder = shutil.copytree(tiny(family, dialect), tmp_path_factory.mktemp("model"), dirs_exist_ok=True)
        if change:
            tensors = load_file(tiny(family, dialect) / "model.safetensors")
            change(tensors)
            save_file(tensors, folder / "model.safetensors")
        return folder

    return write


def resize(name, shape):
    return lambda tensors: tensors.update({name: torch.ones(shape, dtype=torch.bfloat16)})


def poison(name):
    return lambda tensors: tensors[name].view(-1)[3:4].fill_(torch.nan)


def remove(name):
    return lambda tensors: tensors.pop(name)


LAYER = "model.layers.1."
K, NORM = LAYER + "self_attn.k_proj.weight", LAYER + "input_layernorm.weight"
EXPERT = LAYER + "mlp.experts.2.up_proj.weight"
DAMAGE = {
    "nan in a linear": ("qwen3_moe", poison(K), r"1\.self_attn\.k_proj.*NaN"),
    "nan in an expert": ("qwen3_moe", poison(EXPERT), r"experts\.2\.up_proj.*NaN"),
    "nan in a router": ("qwen3_moe", poison(LAYER + "mlp.gate.weight"), r"1\.mlp\.gate.*NaN"),
    "nan in a norm": ("qwen3_moe", poison(NORM), r"1\.input_layernorm\.weight holds NaN"),
    "too few rows": ("qwen3_moe", resize(K, (8, 192)), r"k_proj\.weight of shape \[8, 192\]"),
    "too many rows": ("qwen3_moe", resize(K, (1000, 192)), r"k_proj\.weight of shape \[1000, 192\]"),
    "a misshapen expert": ("qwen3_moe", resize(EXPERT, (192, 320)), r"experts\.2\.up_proj.*192, 320"),
    "a misshapen norm": ("qwen3_moe", resize(NORM, (5,)), r"input_layernorm\.weight of shape \[5\]"),
    "no k": (
        "qwen3_moe",
        remove(K),
        r"no tensor for rows .* of model\.layers\.1\.self_attn\.qkv_proj.*k_proj",
    ),
    "no norm": ("qwen3_moe", remove(NORM), r"no tensor for model\.layers\.1\.input_layernorm\.weight"),
    "no head": ("qwen3_moe", remove("lm_head.weight"), r"no tensor for lm_head\.weight"),
    "no k bias": ("gpt_oss", remove(LAYER + "self_attn.k_proj.bias"), r"part of .*1\.attn\.qkv_proj\.bias"),
    "an extra matrix": ("qwen3_moe", resize(LAYER + "extra.weight", (4, 4)), r"layers\.1\.extra\.weight"),
    "an extra bias": ("qwen3_moe", resize(LAYER + "mlp.gate.bias", (4,)), r"layers\.1\.mlp\.gate\.bias"),
    "one that vLLM skips": ("gpt_oss", resize(LAYER + "extra.weight", (4,)), r"layers\.1\.extra\.weight"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named(load, tiny, damage):
    family, change, message = DAMAGE[damage]
    with pytest.raises(ValueError, match=message):
        load(tiny(family, change=change), quantization="qmoe-int4-g64")


@pytest.mark.parametrize(
    ("dialect", "options", "message"),
    [
        ("float", {"quantization": "qmoe-int7-g64"}, "Unknown quantization method: qmoe-int7-g64"),
        ("mxfp8", {"quantization": "qmoe-int7-g64"}, "unknown scheme 'int7-g64'"),
        ("mxfp8", {"quantization": "qmoe-nvfp4"}, "already quantized"),
        ("float", {"additional_config": {"qmoe": {"recipy": "nvfp4"}}}, r"qmoe\.recipy"),
        ("float", {"quantization": "qmoe-nvfp4", "additional_config": {"qmoe": {"recipe": "mxfp4"}}}, "both"),
        ("float", {"offload_group_size": 2}, "use --cpu-offload-gb"),
        ("mxfp8", {"additional_config": {"qmoe": {"expert_memory": "much"}}}, "expert_memory: 'much' is not"),
        ("mxfp8", {"additional_config": {"qmoe": {"expert_memory": 9}}}, 'least that works is .*"[0-9]+kB"'),
        ("float", {"additional_config": {"zaya_fp8_lm_head": True}}, "zaya_fp8_lm_head"),
    ],
)
def test_refusals(load, tiny, dialect, options, message):
    with pytest.raises(ValueError, match=message):
        load(tiny("qwen3_moe", dialect), **options)


@pytest.mark.parametrize("change", [{"num_hidden_layers": 10**6}, {"rms_norm_eps": -1.0}], ids=str)
def test_a_bad_config_is_refused_before_any_worker_starts(load, tiny, change):
    file = tiny("qwen3_moe") / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=rf"for VllmConfig\n.*`{next(iter(change))}` must be"):
        load(file.parent)


def compile_key(model, config):
    return json.dumps(config.compile_factors()["additional"])


def test_the_compile_cache_key_follows_the_recipe_and_the_headers(load, tiny, tmp_path):
    folder, recipe, keys = tiny("qwen3_moe"), tmp_path / "recipe.yaml", []
    for scheme in ("nvfp4", "nvfp4", "mxfp4"):
        recipe.write_text(f"default: {scheme}")
        keys.append(load(folder, compile_key, additional_config={"qmoe": {"recipe": str(recipe)}}))
    assert keys[0] == keys[1] != keys[2]
    assert load(tiny("qwen3_moe", "mxfp8"), compile_key) != load(tiny("qwen3_moe", "ct-nvfp4"), compile_key)


def kv_scales(model, config):
    attention = model.model.layers[1].self_attn.attn
    return attention.k_scale.item(), attention.v_scale.item()


@pytest.mark.parametrize("names", [("k_scale", "v_scale"), ("k_proj.k_scale", "v_proj.v_scale")])
def test_kv_scales_reach_attention(load, tiny, names):
    scales = {
        f"{LAYER}self_attn.{name}": torch.tensor(value)
        for name, value in zip(names, (0.25, 3.0), strict=True)
    }
    assert load(tiny("qwen3_moe", "mxfp8", lambda tensors: tensors.update(scales)), kv_scales) == (0.25, 3.0)


def test_a_float_prediction_head_is_left_alone(load, tiny):
    folder = tiny("deepseek_v3", "fp8-block", resize("model.layers.2.eh_proj.weight", (192, 384)))
    assert load(folder, kv_b_proj, hf_overrides={"num_nextn_predict_layers": 1}).any()


def kv_b_proj(model, config):
    from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights

    return get_and_maybe_dequant_weights(model.model.layers[1].self_attn.kv_b_proj).numpy()


def test_mla_can_read_its_weight_back(load, tiny):
    folder = tiny("deepseek_v3", "modelopt-nvfp4")
    stored = open_checkpoint(folder).weights[LAYER + "self_attn.kv_b_proj"]
    assert not stored.scheme.is_float
    torch.testing.assert_close(torch.from_numpy(load(folder, kv_b_proj)), stored.read().dequantize())


def tied_copies(model, config):
    return model.lm_head.quantized.segments[0] is model.model.embed_tokens.quantized.table


def test_a_tied_head_shares_the_quantized_embedding(load, tiny):
    assert load(tiny("granitemoe", "mlx"), tied_copies)


def run_ungated_experts(x, index, weights, model, config):
    (layer,) = (module for module in model.modules() if hasattr(module, "forward_modular"))
    return layer.forward_modular(
        torch.from_numpy(x), torch.from_numpy(weights), torch.from_numpy(index)
    ).numpy()


def test_ungated_squared_relu_experts(load, tiny):
    folder = tiny("nemotron_h", "modelopt-nvfp4")
    (stored,) = open_checkpoint(folder).experts.values()
    up, down = (stack([weight.read() for weight in part.weights]) for part in stored.projections)
    x, (index, weights) = torch.randn(5, 192), routing(5, 4, 2)
    look = partial(run_ungated_experts, x.numpy(), index.numpy(), weights.numpy())
    found = load(folder, look, dtype="float32", additional_config={"qmoe": {"quantize_activations": False}})
    assert_near(torch.from_numpy(found), moe(x, up, down, index, weights, lambda inner: inner.relu() ** 2))


def linear_attention_schemes(model, config):
    return [segment.scheme.name for segment in model.model.layers[0].linear_attn.out_proj.quantized.segments]


def test_a_linear_attention_model_loads(load, tiny):
    assert load(tiny("qwen3_next", "fp8-block"), linear_attention_schemes) == ["fp8-block"]


def traced_once(model, config):
    """Whether one graph, traced at 512 tokens and run with no guards as vLLM does, equals eager mode."""
    layer, graphs = model.model.layers[0], []
    experts = layer.block_sparse_moe.experts.routed_experts

    def forward(ids):
        hidden = model.model.embed_tokens(ids)
        weights, index = layer.block_sparse_moe.gate(hidden)[0].softmax(-1).topk(2)
        return layer.self_attn.qkv_proj(experts.forward_modular(hidden, weights, index))[0]

    def backend(graph, inputs, **options):
        graphs.append(graph)
        return graph

    no_guards = {"guard_filter_fn": lambda guards: [False] * len(guards)}
    compiled = torch.compile(forward, fullgraph=True, backend=backend, options=no_guards)
    batches = [torch.randint(256, (tokens,)) for tokens in (512, 1, 7)]
    torch._dynamo.mark_dynamic(batches[0], 0)
    with torch.inference_mode():
        return [torch.equal(compiled(ids), forward(ids)) for ids in batches], len(graphs)


def test_one_traced_graph_serves_every_token_count(load, tiny):
    assert load(tiny("granitemoe", "mlx"), traced_once) == ([True] * 3, 1)


def refusals_without_a_scheduler(model, config):
    """What a GPU's model runner meets: the loader's hooks, and logits that are computed outside of graphs."""
    from vllm.model_executor.model_loader.base_loader import get_bound_model_loader
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    def refuses():
        try:
            model.compute_logits(torch.ones(1, 192, dtype=torch.bfloat16))
        except QmoeError as error:
            return "incomplete" in str(error)
        return False

    packed = [(name, parameter.clone()) for name, parameter in model.named_parameters()]
    loader, seen = get_bound_model_loader(model), {"scheduler": config.scheduler_config.scheduler_cls}
    for event, happen in {
        "level 1": lambda: loader.on_sleep(1),
        "level 2": lambda: loader.on_sleep(2),
        "reloaded": lambda: reload_weights(config, model, None, None, True),
        "bad packed tensor": lambda: reload_weights(config, model, [packed[0], ("no", None)], None, False),
        "packed tensors": lambda: reload_weights(config, model, packed, None, False),
    }.items():
        with suppress(AttributeError), torch.no_grad():
            happen()
        seen[event] = refuses()
    Board.of(config).remove()
    return seen


def test_incomplete_weights_give_no_logits_on_any_platform(load, tiny):
    seen = load(tiny("qwen3_moe", "mxfp8"), refusals_without_a_scheduler, dtype="bfloat16")
    assert seen.pop("scheduler").startswith("qmoe_plugin.vllm.scheduler.")
    assert [event for event, refused in seen.items() if refused] == ["level 2", "bad packed tensor"]


def trace_into_codes(folder, as_bytes):
    from qmoe_plugin.vllm.loading.trace import Trace

    def load_weights(weights):
        for name, weight in weights:
            if name == K and as_bytes:
                weight.view(torch.uint8)
            elif name == K:
                torch.empty(weight.shape, dtype=torch.float8_e4m3fn).copy_(weight)

    Trace(open_checkpoint(folder), [], torch.bfloat16).run(load_weights)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_a_model_that_takes_codes_itself_is_refused(pool, tiny, as_bytes):
    with pytest.raises(QmoeError, match=r"1\.self_attn\.k_proj\.weight: .* as codes"):
        pool.submit(trace_into_codes, tiny("qwen3_moe", "mxfp8"), as_bytes).result()


def method(model, config):
    return type(model.model.layers[0].self_attn.o_proj.quant_method).__name__


def test_other_models_in_the_process_load_as_usual(load, tiny):
    assert load(tiny("llama"), method) == "QmoeLinearMethod"
    assert load(tiny("llama"), method, quantization=None) == "UnquantizedLinearMethod"
