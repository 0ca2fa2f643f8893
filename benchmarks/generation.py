"""Generates with a whole model, checks each quantized layer against the reference back end, and times it.

    python benchmarks/generation.py write FOLDER
    python benchmarks/generation.py run FOLDER [--scheme int4-g64]

`write` makes a random float model: four of Qwen3-30B-A3B's layers, 6 GB. Prompts are random token ids.
"""

import argparse
import json
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from qmoe_kernels import QmoeError
from qmoe_kernels.backends import use_backend
from qmoe_layers import QuantEmbedding, QuantExperts, QuantLinear, WeightModule
from qmoe_plugin import from_pretrained

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")

BOUND, QUANTIZED_INPUT_BOUND = 0.02, 0.1
"""For a row's distance from the reference, whose activations stay in float, as a share of its norm."""

_SIZES = {
    # Qwen3-30B-A3B's, then tiny ones for Triton's interpreter.
    "num_hidden_layers": (4, 1),
    "vocab_size": (151_936, 128),
    "hidden_size": (2048, 128),
    "num_attention_heads": (32, 1),
    "num_key_value_heads": (4, 1),
    "num_experts": (128, 4),
    "num_experts_per_tok": (8, 2),
    "moe_intermediate_size": (768, 128),
}


def write(folder: Path, tiny: bool) -> None:
    sizes = {name: pair[tiny] for name, pair in _SIZES.items()}
    with DEVICE:
        config = Qwen3MoeConfig(**sizes, head_dim=128, norm_topk_prob=True)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    # Otherwise attention blurs the tokens together, and they all choose the same few experts.
    nn.init.normal_(model.get_input_embeddings().weight, std=4)
    model.save_pretrained(folder)
    print(f"{model.num_parameters():,} weights")


def generate(model: Any, prompts: Tensor, new_tokens: int) -> Tensor:
    settings = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    return model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings).cpu()


def layer_errors(model: Any, reference: Any, prompts: list[Tensor]) -> dict[str, dict[str, float]]:
    """Each quantized layer's worst row, over a prompt and two decoding steps.

    The reference's layer gets the same inputs. Whole models would differ wherever a router's tie flips.
    """
    errors: dict[str, dict[str, float]] = {}

    def compare(name: str, layer: nn.Module, arguments: Any, keywords: Any, out: Tensor) -> None:
        expected = reference.get_submodule(name)(*arguments, **keywords).double()
        distance = (out - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
        errors[name]["error"] = max(errors[name]["error"], float(distance.nan_to_num(torch.inf).max()))

    hooks = []
    for name, layer in model.named_modules():
        if isinstance(layer, QuantLinear | QuantEmbedding | QuantExperts):
            coded = any(
                part.spec.quantize_activations for part in layer.modules() if isinstance(part, WeightModule)
            )
            errors[name] = {"error": 0.0, "bound": QUANTIZED_INPUT_BOUND if coded else BOUND}
            hooks.append(layer.register_forward_hook(partial(compare, name), with_kwargs=True))
    if not hooks:
        raise QmoeError("the model has no quantized layer; a float checkpoint needs --scheme")
    for each in prompts:
        generate(model, each, 3)
    for hook in hooks:
        hook.remove()
    return errors


def seconds(model: Any, prompts: Tensor, new_tokens: int) -> float:
    times = []
    for _ in range(3 if DEVICE.type == "cuda" else 1):
        start = time.perf_counter()
        generate(model, prompts, new_tokens)
        times.append(time.perf_counter() - start)
    return median(times)


@torch.inference_mode()
def measure(model: Any, reference: Any, options: argparse.Namespace) -> bool:
    """Prints and writes the figures, and gives whether every layer was within its bound."""
    words = model.config.get_text_config().vocab_size
    prompt = torch.randint(words, (1, options.prompt), device=DEVICE)
    batch = torch.randint(words, (options.batch, 1), device=DEVICE)
    errors = layer_errors(model, reference, [prompt, batch])
    worst = max(errors, key=lambda name: errors[name]["error"] / errors[name]["bound"])
    ours, expected = (each(prompt).logits.argmax(-1) for each in (model, reference))
    agreement = float((ours == expected).float().mean())
    speeds = {
        f"a prompt of {options.prompt}": options.prompt / seconds(model, prompt, 1),
        "decoding alone": options.new_tokens / seconds(model, batch[:1], options.new_tokens),
        f"decoding {len(batch)} at once": len(batch)
        * options.new_tokens
        / seconds(model, batch, options.new_tokens),
    }
    if options.json:
        options.json.write_text(
            json.dumps({"layers": errors, "same_token": agreement, "tokens_a_second": speeds})
        )
    print("tokens a second:", ", ".join(f"{speed:.0f} for {name}" for name, speed in speeds.items()))
    error, bound = errors[worst]["error"], errors[worst]["bound"]
    print(
        f"the worst of {len(errors)} layers, {worst}, is {error:.2%} from the reference (bound {bound:.0%}); "
        f"the same next token at {agreement:.0%} of places"
    )
    return error <= bound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["write", "run"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true", help="write a model small enough to interpret")
    parser.add_argument("--scheme", help="with which to quantize a float checkpoint")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    if options.action == "write":
        if options.folder.exists():
            parser.error(f"{options.folder} exists; name a new folder")
        return write(options.folder, options.tiny)
    model = from_pretrained(options.folder, options.scheme, device=DEVICE)
    with use_backend("reference"):
        reference = from_pretrained(options.folder, options.scheme, device=DEVICE, quantize_activations=False)
    sys.exit(0 if measure(model, reference, options) else 1)


if __name__ == "__main__":
    main()
