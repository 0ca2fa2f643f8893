"""Linear attention's share of a step, in a real engine on four layers of Qwen3.5-35B-A3B's shape.

    python benchmarks/linear_attention.py

Three layers in four have it, as in the whole model. Weights are random and 4-bit. The share is that of
the convolution, the delta rule and the gated norm in the model's forward pass, which leaves out the head and
the scheduler. Times are CPU time, which other processes disturb little.
"""

import functools
import json
import os
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

from qmoe_kernels.cpu import library

KERNELS = ("qmoe_causal_convolution", "qmoe_delta_rule", "qmoe_gated_rms_norm")
VOCABULARY, GROUP, PROMPT, STEPS, ROUNDS = 1024, 64, 512, 40, 5


def write_checkpoint(folder: Path) -> None:
    """In MLX's format, whose codes can be drawn as they are stored."""
    config = transformers.Qwen3_5MoeTextConfig(num_hidden_layers=4, vocab_size=VOCABULARY, dtype="bfloat16")
    config.architectures = ["Qwen3_5MoeForCausalLM"]
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    tensors = {}

    def add_matrix(module: str, *shape: int) -> None:
        *rows, columns = shape
        tensors[f"{module}.weight"] = (
            torch.empty(*rows, columns // 16, dtype=torch.int64).random_(-(2**63), None).view(torch.uint32)
        )
        tensors[f"{module}.scales"] = torch.full((*rows, columns // GROUP), 2**-8, dtype=torch.bfloat16)
        tensors[f"{module}.biases"] = -7.5 * tensors[f"{module}.scales"]

    for name, parameter in model.named_parameters():
        block, _, kind = name.rpartition(".experts.")
        if block:
            parts = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            experts, rows, columns = parameter.shape
            for part in parts:
                add_matrix(f"{block}.switch_mlp.{part}", experts, rows // len(parts), columns)
        elif parameter.ndim == 2:
            add_matrix(name.removesuffix(".weight"), *parameter.shape)
        else:
            tensors[name] = (0.3 * torch.randn(parameter.shape)).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    settings = {"quantization": {"group_size": GROUP, "bits": 4}}
    (folder / "config.json").write_text(json.dumps(config.to_diff_dict() | settings))


def timed(function: Callable[..., Any], name: str, seconds: Counter[str]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        start = time.process_time()
        result = function(*arguments, **options)
        seconds[name] += time.process_time() - start
        return result

    return call


def time_kernels() -> Counter[str]:
    """From now on, the seconds in each of `KERNELS`. A replayed step goes through `_bind` too."""
    seconds: Counter[str] = Counter()
    bind = library._bind
    library._bind = functools.cache(
        lambda name, letters: (
            timed(bind(name, letters), name, seconds) if name in KERNELS else bind(name, letters)
        )
    )
    return seconds


def main() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder))
        options = dict(skip_tokenizer_init=True, max_model_len=2048, enable_prefix_caching=False)
        engine = LLM(folder, quantization="qmoe", **options).llm_engine
    seconds = time_kernels()
    engine.apply_model(lambda model: setattr(model, "forward", timed(model.forward, "model", seconds)))

    def steps(sequences: int, prompt: int, tokens: int) -> list[Counter[str]]:
        params = SamplingParams(max_tokens=tokens, ignore_eos=True, detokenize=False)
        for number in range(sequences):
            ids = torch.randint(VOCABULARY, (prompt,)).tolist()
            engine.add_request(str(number), {"prompt_token_ids": ids}, params)
        timings = []
        while engine.has_unfinished_requests():
            seconds.clear()
            engine.step()
            timings.append(seconds.copy())
        return timings

    print(f"{library.isa()}, {torch.get_num_threads()} threads")
    for label, timings in {
        f"a {PROMPT}-token prompt": [steps(1, PROMPT, 1)[0] for _ in range(ROUNDS + 1)][1:],
        "a decode step": steps(1, 16, STEPS)[8:],
        "a decode step of 16 sequences": steps(16, 16, STEPS)[8:],
    }.items():
        share = median(sum(step[name] for name in KERNELS) / step["model"] for step in timings)
        each = (f"{name} {1e3 * median(step[name] for step in timings):.2f}" for name in ("model", *KERNELS))
        print(f"{label}: {share:.1%} (ms: {', '.join(each)})")


if __name__ == "__main__":
    main()
