"""The table and plot of docs/quality.md. Conversions that WORK_FOLDER already holds are used as they are.

python benchmarks/quality.py WORK_FOLDER WINDOWS.npy

WINDOWS.npy holds token ids, [windows, length], of text that people wrote.
"""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from qmoe_plugin.checkpoint import open_checkpoint
from qmoe_plugin.evaluate.streamed import StreamedModel
from qmoe_plugin.loading.recipe import SHIPPED

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
BUDGETS = [f"--size {size}MB --calibrate self --format compressed-tensors" for size in (504, 625, 757)]
RECIPES = [f"--recipe {name}" for name in ("int4-g64", *SHIPPED)]

PEER = {"IQ2_KL": (504, 0.517), "IQ3_K": (620, 0.186), "IQ4_KS": (752, 0.055), "Q4_K_S": (790, 0.054)}
"""ik_llama.cpp's megabytes and divergence, on the windows that docs/quality.md describes."""

Point = tuple[float, float]


@torch.no_grad()
def log_probabilities(model: str | Path, ids: Tensor) -> Tensor:
    streamed = StreamedModel(open_checkpoint(model), torch.device("cpu"), lambda count: None)
    return streamed.logits(ids).flatten(0, 1).log_softmax(-1)


def plot(found: Mapping[str, Point], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.semilogy(*zip(*PEER.values(), strict=True), "s-", color="gray", label="ik_llama.cpp")
    axes.semilogy(*zip(*(found[x] for x in BUDGETS), strict=True), "o-", label="qmoe --size --calibrate self")
    axes.semilogy(*zip(*(found[x] for x in RECIPES), strict=True), "^", label="qmoe --recipe")
    for name, point in (PEER | {options.split()[1]: found[options] for options in RECIPES}).items():
        offset = (-30, -12) if name == "IQ4_KS" else (7, -4)
        axes.annotate(name, point, xytext=offset, textcoords="offset points", fontsize=8)
    axes.set(xlabel="MB", ylabel="KL divergence from float32", title="Granite 3.1 1B-A400M")
    axes.margins(x=0.22, y=0.1)
    axes.grid(which="both", alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=110)


def main(work: Path, windows: Path) -> None:
    ids, found = torch.from_numpy(np.load(windows)).long(), {}
    base = log_probabilities(GRANITE, ids)
    for options in BUDGETS + RECIPES:
        if not (out := work / options.split()[1]).exists():
            command = Path(sys.executable).with_name("qmoe"), "convert", GRANITE, out, *options.split()
            subprocess.run(command, check=True)
        divergence = float((base.exp() * (base - log_probabilities(out, ids))).sum(-1).mean())
        found[options] = sum(path.stat().st_size for path in out.glob("*.safetensors")) / 1e6, divergence
        print(f"| `{options}` | {found[options][0]:.0f} | {divergence:.3f} |", flush=True)
    plot(found, work / "quality.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
