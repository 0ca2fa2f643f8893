"""Compiles, checks, tunes and races the GPU kernels, then generates with a whole model.

    python benchmarks/gpu_run.py OUT [--part NAME]... [--peers DIR] [--model PATH] [--rehearse]

It runs from a checkout in which qmoe is not installed, and needs no network. See docs/gpu-run.md.
"""

import argparse
import importlib.util
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from runner import Runner, Step

ROOT = Path(__file__).resolve().parent.parent
QMOE = (sys.executable, "-m", "qmoe_plugin.cli.app")
PYTEST = (sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")

SHAPES = ("qwen3-30b", "deepseek-v3", "gpt-oss")
PEERS = {
    "int4-g64": ("humming", "torch-bf16"),
    "mxfp4": ("humming", "triton-kernels", "torch-bf16"),
    "fp8-block": ("humming", "vllm-kernel", "torch-fp8"),
}
WHOLE_VLLM = {"int4-g64": "vllm-marlin", "mxfp4": "vllm-marlin", "fp8-block": "vllm-triton"}
"""One more peer for each scheme, where vLLM is installed."""

TUNE_SECONDS = 30
"""For each layer of the sweep, and for a model. The races find the sweep's choices in the cache."""

CPU_ISA = "portable"
"""The CPU is not what is measured, so one of its libraries will do."""

TINY_SHAPE = "4,2,128,128"
INTERPRETED = {"TRITON_INTERPRET": "1", "QMOE_BACKEND": "triton"}

_PROBE = """
import torch, triton
print(f"torch {torch.__version__}, Triton {triton.__version__}")
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    print(gpu.name, gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm{gpu.major}{gpu.minor}")
"""


@dataclass(frozen=True)
class Run:
    """The steps of each part. `target` is the GPU's architecture, and `data` is where a step writes JSON."""

    rehearse: bool
    target: str
    data: str
    peers: Path | None
    model: Path | None
    scratch: Path

    def parts(self) -> dict[str, list[Step]]:
        shapes = [TINY_SHAPE] if self.rehearse else SHAPES
        races = {f"race-{'tiny' if self.rehearse else shape}": self.race(shape) for shape in shapes}
        return {
            "compile": self.compile(),
            "check-doctor": self.doctor(),
            "check-tests": self.tests(),
            "check-sanitizer": self.sanitizer(),
            "sweep": [self.tune(shape, scheme) for shape in shapes for scheme in PEERS],
            **races,
            "generate": self.generate(),
            "offload": [self.offload()],
        }

    def compile(self) -> list[Step]:
        only = ["--only", "mxfp4"] if self.rehearse else []
        return [Step(f"kernels for {self.target}", [*QMOE, "doctor", "--compile-for", self.target, *only])]

    def doctor(self) -> list[Step]:
        doctor, repeats = [*QMOE, "doctor"], 2 if self.rehearse else 200
        doctor += ["--only", "int4-g64 x bfloat16", "--repeats", "2"] * self.rehearse
        return [
            Step("each variant", doctor, self._kernels, share=2),
            Step(f"{repeats} repeats of each variant", [*doctor, "--repeats", str(repeats)], self._kernels),
        ]

    def tests(self) -> list[Step]:
        folders = ["tests/gpu", "tests/ops", "tests/kernels", "tests/layers", "tests/offload/test_pinned.py"]
        if self.rehearse:
            folders = ["tests/gpu/test_device.py", "tests/gpu/test_peers.py", "tests/kernels/test_numbers.py"]
        workers = min(8, (os.cpu_count() or 1) // 2) if importlib.util.find_spec("xdist") else 0
        command = [*PYTEST, *(["-n", str(workers)] if workers else []), *folders]
        return [*_cpu_library(), Step("pytest", command, {"OMP_NUM_THREADS": "2"}, share=5)]

    def sanitizer(self) -> list[Step]:
        step = Step("compute-sanitizer", [*PYTEST, "-m", "gpu and slow", "tests/gpu"], share=5)
        if self.rehearse or not shutil.which("compute-sanitizer"):
            return [replace(step, skip="it needs a GPU" if self.rehearse else "it is not on the PATH")]
        return [*_cpu_library(), step]

    def tune(self, shape: str, scheme: str) -> Step:
        limits = ["--tokens", "4", "--seconds", "10"] if self.rehearse else ["--seconds", str(TUNE_SECONDS)]
        command = [*QMOE, "tune", "--shape", shape, "--scheme", scheme, "--json", self.data, *limits]
        return Step(f"{shape} {scheme}", command, self._kernels)

    def race(self, shape: str) -> list[Step]:
        """A process for each scheme, so that a peer that breaks the device's context costs only that one."""
        steps, variables = self._install_peers(), self._peers_path
        options = ["--shape", shape, "--json", self.data, "--no-torch-loop", "--seconds"]
        if self.rehearse:
            steps, variables = steps + _cpu_library(), variables | {"TRITON_INTERPRET": "1"}
            options += ["0", "--tokens", "16", "--routing", "even", "--eager"]
        else:
            options += ["0.5"]
        for scheme, names in PEERS.items():
            whole = [WHOLE_VLLM[scheme]] if importlib.util.find_spec("vllm") else []
            peers = [f"--peer={name}" for name in (*names, *whole)]
            command = [*QMOE, "bench", "--scheme", scheme, *peers, *options]
            steps.append(Step(scheme, command, variables, share=5, notes=_race_notes))
        return steps

    def generate(self) -> list[Step]:
        script = [sys.executable, "benchmarks/generation.py"]
        sizes = ["--prompt", "5", "--new-tokens", "2", "--batch", "2"] * self.rehearse
        variables = self._kernels | self._peers_path

        def step(name: str, *arguments: str | Path) -> Step:
            command = [*script, "run", *map(str, arguments), "--json", self.data, *sizes]
            return Step(name, command, variables, share=5, notes=lambda output, _: output.splitlines()[-2:])

        if self.model:
            return [*self._install_peers(), step(self.model.name, self.model)]
        folder = self.scratch / "model"
        write = Step("a random model", [*script, "write", str(folder), *["--tiny"] * self.rehearse], share=3)
        return [write, *(step(scheme, folder, "--scheme", scheme) for scheme in PEERS)]

    def offload(self) -> Step:
        command = [
            sys.executable,
            "benchmarks/offload_gpu.py",
            "--json",
            self.data,
            *["--tiny"] * self.rehearse,
        ]
        return Step("the expert cache", command, self._kernels, notes=lambda out, _: out.splitlines()[-4:])

    @property
    def _kernels(self) -> dict[str, str]:
        return INTERPRETED if self.rehearse else {}

    @property
    def _peers_path(self) -> dict[str, str]:
        folders = [self.peers, self.scratch / "wheels"] if self.peers else []
        return {"PYTHONPATH": os.pathsep.join([os.environ["PYTHONPATH"], *map(str, folders)])}

    def _install_peers(self) -> list[Step]:
        if not self.peers or not (wheels := sorted(map(str, self.peers.glob("*.whl")))):
            return []
        pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-compile", "--upgrade"]
        return [
            Step("the peers' wheels", [*pip, "--quiet", "--target", str(self.scratch / "wheels"), *wheels])
        ]


def _cpu_library() -> list[Step]:
    """A step that builds it, if it is missing. A second such step finds the objects of the first."""
    script = "kernels/qmoe_kernels/cpu/compiler.py"
    if runpy.run_path(script)["library_path"](CPU_ISA).exists():
        return []
    return [Step("the CPU library", [sys.executable, "-P", script, CPU_ISA], share=5)]


def _race_notes(output: str, data: Any) -> list[str]:
    """Our rates, then geometric means of our speed over the peers', then who did not race."""
    from qmoe_plugin.bench.results import LARGEST_ERROR, Result, Timing

    notes, ratios, wrong = [], defaultdict(list), set()
    for row in data["results"] if data else []:
        timings = {"ours": Timing(**row["ours"]), "peers": [Timing(**peer) for peer in row["peers"]]}
        found = Result(**row | timings)
        if found.routing == "even" and 16 <= found.tokens <= 64:
            notes.append(
                f"{found.tokens} tokens: {found.bandwidth_share:.0%} of {found.bandwidth / 1e9:.0f} GB/s"
            )
        if found.routing == "even" and found.tokens == 4096:
            notes.append(f"4096 tokens: {found.flops / found.ours.seconds / 1e12:.0f} TFLOP/s")
        if found.speedup:
            ratios["the fastest peer"].append(found.speedup)
        for peer in found.peers:
            if peer.error <= LARGEST_ERROR:
                ratios[peer.name].append(peer.seconds / found.ours.seconds)
            else:
                wrong.add(peer.name)
    return [
        *notes,
        *(f"{geometric_mean(each):.2f}x {name}, in {len(each)} rows" for name, each in ratios.items()),
        *(f"{name} gave wrong outputs, whose times do not count" for name in sorted(wrong)),
        *(line for line in output.splitlines() if line.startswith("leaving out")),
    ]


def _describe_machine(rehearse: bool) -> tuple[str, str]:
    """A heading for the results, and the architecture to compile for."""
    probe = subprocess.run([sys.executable, "-c", _PROBE], capture_output=True, text=True, timeout=120)
    if probe.returncode:
        sys.exit(f"{sys.executable} cannot start torch and Triton:\n{probe.stderr}")
    versions, *gpus = probe.stdout.splitlines()
    if rehearse:
        return f"REHEARSAL with {versions}: nothing ran on a GPU, and the times mean nothing", "sm90"
    if not gpus:
        sys.exit("torch finds no GPU; --rehearse tries the steps without one")
    return f"{gpus[0]}, {versions}", gpus[0].split()[-1]


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path, help="a folder for summary.txt, results.json and log.txt")
    parser.add_argument(
        "--part", action="append", help="compile, check, sweep, race, generate or offload; repeatable"
    )
    parser.add_argument("--seconds", type=int, default=540, help="the limit for each part (default: 540)")
    parser.add_argument("--peers", type=_folder, help="a folder of the peers' packages or wheels")
    parser.add_argument("--model", type=_folder, help="a quantized checkpoint, in place of a random model")
    parser.add_argument("--rehearse", action="store_true", help="use tiny shapes, and no GPU")
    options = parser.parse_args()
    if options.seconds < 1:
        parser.error("--seconds must be at least 1")
    out, rehearse = options.out.resolve(), options.rehearse

    os.chdir(ROOT)
    sys.path.insert(0, str(ROOT))
    paths = [ROOT, ROOT / "layers", ROOT / "kernels", *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ |= {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}
    os.environ |= {"HF_HUB_OFFLINE": "1", "QMOE_CPU_ISA": CPU_ISA} | (
        {"CUDA_VISIBLE_DEVICES": ""} if rehearse else {}
    )
    os.environ.setdefault("QMOE_TUNE_SECONDS", str(TUNE_SECONDS))
    for name in INTERPRETED:
        os.environ.pop(name, None)
    # Leaving by an exception stops the running step, and deletes the random model.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))

    heading, target = _describe_machine(rehearse)
    with tempfile.TemporaryDirectory(prefix="qmoe-gpu-run-") as scratch:
        runner = Runner(out, heading)
        parts = Run(
            rehearse, target, str(runner.data_file), options.peers, options.model, Path(scratch)
        ).parts()
        names = {name: (name, name.partition("-")[0]) for name in parts}
        if unknown := set(options.part or []).difference(*names.values()):
            parser.error(f"unknown part {unknown.pop()!r}; use check, race or one of {', '.join(parts)}")
        if options.part:
            parts = {name: steps for name, steps in parts.items() if set(names[name]) & set(options.part)}
        print(heading, flush=True)
        passed = runner.run(parts, options.seconds)
    print(f"\n{runner.summary()}The results are in {out}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    try:
        main()
    except (OSError, subprocess.TimeoutExpired) as error:
        sys.exit(str(error))
