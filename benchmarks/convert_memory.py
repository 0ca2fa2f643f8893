"""Convert a synthetic 20 GB model under a 4 GB cap, and report the peak resident memory. Linux only.

python benchmarks/convert_memory.py SCRATCH_FOLDER

The model has Qwen3-30B-A3B's shapes and 16 of its layers. It takes 28 GB of disk until the run ends.
"""

import json
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

CAP = 4 * 10**9
LAYERS, EXPERTS, HIDDEN, INTERMEDIATE, VOCABULARY = 16, 128, 2048, 768, 151_936


def write_model(folder: Path) -> None:
    import torch
    from safetensors.torch import save_file

    @cache
    def values(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16).mul_(0.02)

    files = [{f"{name}.weight": (VOCABULARY, HIDDEN)} for name in ("model.embed_tokens", "lm_head")]
    shapes = {"mlp.gate": (EXPERTS, HIDDEN), "input_layernorm": (HIDDEN,), "self_attn.o_proj": (HIDDEN, 4096)}
    shapes |= {f"self_attn.{x}_proj": (rows, HIDDEN) for x, rows in (("q", 4096), ("k", 512), ("v", 512))}
    shapes |= {"post_attention_layernorm": (HIDDEN,), "self_attn.q_norm": (128,), "self_attn.k_norm": (128,)}
    for expert in range(EXPERTS):
        shapes |= {f"mlp.experts.{expert}.{x}_proj": (INTERMEDIATE, HIDDEN) for x in ("gate", "up")}
        shapes[f"mlp.experts.{expert}.down_proj"] = (HIDDEN, INTERMEDIATE)
    files += [{f"model.layers.{n}.{name}.weight": x for name, x in shapes.items()} for n in range(LAYERS)]
    layer = {name: values(*shape).clone() for name, shape in shapes.items()}
    for number, file in enumerate(files):
        held = layer.values() if len(file) > 1 else [values(VOCABULARY, HIDDEN)]
        save_file(dict(zip(file, held, strict=True)), folder / f"part{number}.safetensors")
    save_file({"model.norm.weight": values(HIDDEN)}, folder / "norm.safetensors")
    config = {"model_type": "qwen3_moe", "num_experts": EXPERTS, "hidden_size": HIDDEN}
    config |= {"num_hidden_layers": LAYERS, "moe_intermediate_size": INTERMEDIATE, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config | {"num_attention_heads": 32, "head_dim": 128}))


def main(scratch: str) -> None:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        source = Path(folder) / "source"
        source.mkdir()
        # In a process of its own: a child starts with its parent's high-water mark.
        builder = multiprocessing.Process(target=write_model, args=(source,))
        builder.start()
        builder.join()
        print(f"source: {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB", flush=True)
        command = [Path(sys.executable).with_name("qmoe"), "convert", source, Path(folder) / "out"]
        resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP))
        child = subprocess.Popen([*command, "--recipe", "int4-g64", "--no-search"])
        _, status, usage = os.wait4(child.pid, 0)
    print(
        f"exit code {os.waitstatus_to_exitcode(status)}; peak resident {usage.ru_maxrss * 1024 / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
