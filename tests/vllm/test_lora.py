"""Adapters in a real engine give the logits of the float32 model with each of them merged."""

import asyncio
import runpy
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.tiny import write_tiny
from tests.tiny.adapters import Adapter
from tests.tiny.families import float_model, save_tokenizer
from tests.tiny.write import INPUT_IDS, quantized_model
from tests.vllm.engine import PROCESSES, assert_logits_match, with_engine

pytestmark = pytest.mark.engine

IDS, ENDS = INPUT_IDS[0].tolist(), [0, 6, 23]
TENSOR = {"tensor_parallel_size": 2}
EXPERT = TENSOR | {"enable_expert_parallel": True}
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj", "q_b_proj", "kv_b_proj")


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def request_for(number, path):
    from vllm.lora.request import LoRARequest

    return path and LoRARequest(f"adapter{number}", number + 1, path)


def logits_with(paths, llm):
    """[adapters, ends, vocabulary], from requests that are submitted together. A path may be None."""
    from vllm import SamplingParams

    cases = [(end, request_for(number, path)) for end in ENDS for number, path in enumerate(paths)]
    outputs = llm.generate(
        [{"prompt_token_ids": IDS[: end + 1]} for end, _ in cases],
        SamplingParams(max_tokens=1, logprobs=-1, detokenize=False),
        lora_request=[request for _, request in cases],
        use_tqdm=False,
    )
    rows = [output.outputs[0].logprobs[0] for output in outputs]
    found = np.array([[row[token].logprob for token in range(len(row))] for row in rows])
    return found.reshape(len(ENDS), len(paths), -1).swapaxes(0, 1)


def prepare(folder, family, dialect, *changes):
    """The checkpoint, the adapters' paths and the merged models' logits. The last has no adapter."""
    model, _ = quantized_model(family, dialect)
    adapters = [change(Adapter(model, family, seed)) for seed, change in enumerate(changes)]
    paths = [adapter.save(folder / f"adapter{number}") for number, adapter in enumerate(adapters)]
    with torch.no_grad():
        expected = np.array(
            [each(INPUT_IDS).logits[0, ENDS] for each in (*(a.model for a in adapters), model)]
        )
    for logits in expected[:-1]:
        assert np.abs(logits - expected[-1]).max() > 0.05 * np.abs(logits).max(), "the adapter hardly shows"
    return write_tiny(folder / "base", family, dialect), [*paths, None], expected


def assert_same(found, expected):
    print("largest errors:", np.abs(found - expected).max((1, 2)) / np.abs(expected).max())
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-4 * np.abs(expected).max())


def attention(adapter):
    return adapter.linear(*ATTENTION)


def refusal_of(number, path, llm):
    with pytest.raises(Exception) as caught:
        llm.llm_engine.add_lora(request_for(number, path))
    return str(caught.value)


def watch_batches(model):
    """Notes the slots in each step, and the tokens that each kind of call gives to experts."""
    model.steps = []
    adapted = next(m for name, m in model.lora_manager.modules.items() if name.endswith(".adapters"))
    adapted.register_forward_pre_hook(
        lambda *_: model.steps.append({"slots": len(adapted.tokens.token_lora_mapping.unique())})
    )
    adapted.experts.register_forward_pre_hook(
        lambda _, args: model.steps[-1].update(
            {"staged" if len(args) > 3 else "fused": int((args[1][:, 0] >= 0).sum())}
        )
    )


def steps_of(model):
    return model.steps


def serve_in_turn(paths, broken, llm):
    llm.apply_model(watch_batches)
    mixed, alone = logits_with([*paths[:2], None], llm), logits_with([None], llm)
    (steps,) = llm.apply_model(steps_of)
    refusals = [refusal_of(number, path, llm) for number, path in enumerate(broken, 100)]
    return mixed, alone, list(steps), refusals, logits_with(paths, llm)


def test_adapters_share_a_batch_and_take_turns_in_slots(tmp_path):
    base, paths, expected = prepare(
        *(tmp_path, "mixtral", "gptq-actorder", attention, Adapter.stacked, Adapter.by_expert),
        lambda adapter: adapter.stacked("gate_up_proj", alpha=11),
        lambda adapter: adapter.stacked("down_proj").linear(".gate"),
        lambda adapter: adapter.stacked(swap=True),
        lambda adapter: adapter.by_expert(roles=[1, 2], numbers=[0, 3]).linear("o_proj"),
    )
    model, faults = quantized_model("mixtral", "gptq-actorder")[0], {}
    name = "base_model.model.model.layers.1.mlp.experts.lora_A.weight"
    for cause, change in {
        "only one of lora_A and lora_B": lambda tensors: tensors.pop(name),
        "are not those of 4 experts": lambda tensors: tensors.update({name: tensors[name][:-1]}),
        "is for matrices of": lambda tensors: tensors.update({name: tensors[name][:, :-1]}),
        "no place for the adapter's model.layers.1.cross.q_norm.o_proj": lambda tensors: tensors.update(
            {name.replace("mlp.experts", "cross.q_norm.o_proj"): torch.ones(4, 4)}
        ),
    }.items():
        change((adapter := Adapter(model, "mixtral").stacked()).tensors)
        faults[cause] = adapter.save(tmp_path / f"broken{len(faults)}")
    check = partial(serve_in_turn, paths, list(faults.values()))
    mixed, alone, steps, refusals, every = with_engine(
        base, check, dtype="float32", enable_lora=True, max_loras=2
    )

    assert_same(mixed, expected[[0, 1, -1]])
    assert_same(every, expected)
    assert_same(alone, expected[-1:])
    tokens = sum(ENDS) + len(ENDS)
    assert steps == [{"slots": 3, "fused": 2 * tokens, "staged": tokens}, {"slots": 1, "fused": tokens}]
    assert all(cause in refusal for cause, refusal in zip(faults, refusals, strict=True)), refusals


@pytest.mark.parametrize(
    ("family", "dialect", "options"),
    [
        slow("gpt_oss", "mxfp4", TENSOR),
        slow("mixtral", "gptq-actorder", TENSOR),
        slow("qwen3_moe", "ct-nvfp4", EXPERT),
        slow("qwen3_moe", "ct-nvfp4", {"lora_target_modules": ["experts", "qkv_proj", "o_proj"]}),
        slow("deepseek_v3", "fp8-block", TENSOR | {"fully_sharded_loras": True}),
        slow("glm4_moe", "ct-mixed", EXPERT),
        slow("granitemoe", "mlx", {"pipeline_parallel_size": 2}),
        slow("llama4", "modelopt-nvfp4", {}),
        slow("olmoe", "mlx", {}),
        slow("nemotron_h", "modelopt-nvfp4", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)
def test_families_and_splits(family, dialect, options, tmp_path):
    changes = [attention, partial(Adapter.stacked, swap=family == "llama4")]
    changes += [Adapter.by_expert] * (family not in ("gpt_oss", "llama4"))
    base, paths, expected = prepare(tmp_path, family, dialect, *changes)
    options = options | {"dtype": "float32", "enable_lora": True, "max_loras": 3}
    assert_same(with_engine(base, partial(logits_with, paths), **options), expected)


@pytest.mark.slow
def test_on_a_quantized_head_and_in_the_shared_outer_layout(tmp_path):
    changes = lambda adapter: adapter.linear("lm_head"), Adapter.shared_outer
    base, paths, expected = prepare(tmp_path, "mixtral", "mlx", *changes)
    options = {"dtype": "float32", "enable_lora": True, "max_loras": 2, "enable_lora_embedding_modules": True}
    assert_same(with_engine(base, partial(logits_with, paths), **options), expected)


@pytest.mark.slow
def test_in_bfloat16(tmp_path):
    base, paths, expected = prepare(tmp_path, "qwen3_moe", "ct-actorder", attention, Adapter.stacked)
    found = with_engine(base, partial(logits_with, paths), enable_lora=True, max_loras=2)
    for rows, wanted in zip(found, expected, strict=True):
        assert_logits_match(rows, wanted)


def on_data_parallel_ranks(base, paths, options):
    """The last logits. Rank 0 gets the requests with an adapter, and rank 1 the one without."""
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def ask(llm, number, path):
        params = SamplingParams(max_tokens=1, logprobs=-1, detokenize=False)
        request = {"lora_request": request_for(number, path), "data_parallel_rank": int(path is None)}
        outputs = [
            output async for output in llm.generate({"prompt_token_ids": IDS}, params, str(number), **request)
        ]
        row = outputs[-1].outputs[0].logprobs[0]
        return [row[token].logprob for token in range(len(row))]

    async def serve():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(base), **options))
        try:
            return await asyncio.wait_for(
                asyncio.gather(*(ask(llm, *each) for each in enumerate(paths))), 300
            )
        finally:
            llm.shutdown()

    return np.array(asyncio.run(serve()))


@pytest.mark.slow
@pytest.mark.parametrize("expert_parallel", [True, False])
def test_a_data_parallel_rank_without_adapters_serves_those_of_another(expert_parallel, tmp_path):
    base, paths, expected = prepare(tmp_path, "qwen3_moe", "ct-nvfp4", attention, Adapter.stacked)
    options = {"quantization": "qmoe", "dtype": "float32", "skip_tokenizer_init": True, "max_model_len": 64}
    options |= {"max_logprobs": -1, "logprobs_mode": "raw_logits", "kv_cache_memory_bytes": 1 << 25}
    options |= {"data_parallel_size": 2, "enable_expert_parallel": expert_parallel, "enable_lora": True}
    with ProcessPoolExecutor(1, PROCESSES) as pool:
        found = pool.submit(on_data_parallel_ranks, base, paths, options | {"max_loras": 2}).result()
    assert_same(found[:, None], expected[:, -1:])


def reverse_channels(model):
    """As if the running weights had another act-order."""
    for name, layer in model.lora_manager.modules.items():
        if name.endswith(".adapters"):
            layer.experts.banks[0].channels.copy_(layer.experts.banks[0].channels.flip(1))


def after_reloading(base, paths, llm):
    llm.apply_model(reverse_channels)
    logits_with(paths, llm)
    llm.sleep(level=2)
    llm.wake_up()
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(base)})
    return logits_with(paths, llm)


@pytest.mark.slow
def test_after_sleeping_and_reloading(tmp_path):
    base, paths, expected = prepare(tmp_path, "mixtral", "gptq-actorder", attention, Adapter.stacked)
    options = {"dtype": "float32", "enable_lora": True, "max_loras": 2, "enable_sleep_mode": True}
    assert_same(with_engine(base, partial(after_reloading, base, paths), **options), expected)


def test_the_example_trains_an_adapter_that_serves(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    float_model("granitemoe").save_pretrained(base := tmp_path / "base")
    save_tokenizer(base)
    monkeypatch.setattr(sys, "argv", ["example", str(base), path := str(tmp_path / "adapter")])
    model = runpy.run_path(Path(__file__).parents[2] / "examples/peft_experts.py")["model"]
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < 0.8 * losses[0]
    with torch.no_grad():
        expected = model(INPUT_IDS).logits[:, ENDS].numpy()
    options = {"quantization": "qmoe-int4-g64", "dtype": "float32", "enable_lora": True}
    assert_same(with_engine(base, partial(logits_with, [path]), **options), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "dialect", "targets"),
    [
        ("mixtral", "fp8-tensor", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", "mxfp8", {"target_modules": ["gate_proj", "up_proj"], "use_rslora": True}),
        ("deepseek_v3", "fp8-block", {"target_modules": "all-linear"}),
        ("qwen2_moe", "awq", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
        ("qwen3_next", "fp8-block", {"target_modules": "all-linear"}),
        ("gpt_oss", "mxfp4", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("llama4", "ct-mixed", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
        ("nemotron_h", "fp8-tensor", {"target_parameters": ["experts.up_proj", "experts.down_proj"]}),
    ],
)
def test_what_peft_saves_from_the_float_model(family, dialect, targets, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_alpha=2, init_lora_weights=False, **{"target_modules": []} | targets)
    model = peft.get_peft_model(quantized_model(family, dialect)[0], config)
    model.save_pretrained(path := str(tmp_path / "adapter"))
    with torch.no_grad():
        expected = model.merge_and_unload()(INPUT_IDS).logits[:, ENDS].numpy()
    base = write_tiny(tmp_path / "base", family, dialect)
    assert_same(with_engine(base, partial(logits_with, [path]), dtype="float32", enable_lora=True), expected)
