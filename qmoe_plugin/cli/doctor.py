"""`qmoe doctor`."""

import importlib.metadata
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from qmoe_plugin.sizes import megabytes

if TYPE_CHECKING:
    import torch

    from qmoe_kernels.selfcheck import Trial
    from qmoe_kernels.selfcheck.samples import Sample

_PACKAGES = ("qmoe", "torch", "triton", "vllm", "transformers")
_VARIABLES = ("QMOE_", "TRITON_INTERPRET", "VLLM_BATCH_INVARIANT", "CUDA_VISIBLE_DEVICES")


def doctor(
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N.", show_default="a GPU if any")] = None,
    only: Annotated[
        str, Option(help="Run only the checks whose names hold this text.", show_default=False)
    ] = "",
    compile_for: Annotated[
        list[str] | None,
        Option(help="Only compile for a GPU (sm90, gfx942, ... or all) and inspect the code. Repeatable."),
    ] = None,
    repeats: Annotated[
        int, Option(min=2, max=100_000, help="Runs of each kernel that must give the same bits.")
    ] = 4,
) -> None:
    """Check every kernel against the reference on this machine, and print a report to paste into a bug."""
    from qmoe_kernels import QmoeError

    lines = _compile(compile_for, only) if compile_for else _run(open_device(device), only, repeats)
    count = failures = 0
    for line, fault in lines:
        if not count:
            print(*_environment(), "", sep="\n")
        print(f"FAIL  {line}: {fault}" if fault else f"ok    {line}", flush=True)
        count, failures = count + 1, failures + bool(fault)
    if not count:
        raise QmoeError(f"no check has {only!r} in its name")
    print(f"\n{failures} of {count} checks failed" if failures else f"\nall {count} checks passed")
    raise Exit(int(failures > 0))


def open_device(name: str | None) -> "torch.device":
    """By default, a GPU if there is one."""
    import torch

    from qmoe_kernels import QmoeError

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    name = {None: gpus[0] if gpus else "cpu", "cuda": "cuda:0"}.get(name, name)
    if name not in ("cpu", *gpus):
        raise QmoeError(f"there is no device {name!r}; use {' or '.join(['cpu', *gpus])}")
    return torch.device(name)


def _environment() -> Iterator[str]:
    import torch

    yield f"Python {platform.python_version()} on {sys.platform} {platform.machine()}"
    installed = {found.name: found.version for found in importlib.metadata.distributions()}
    yield ", ".join(f"{name} {installed.get(name, 'absent')}" for name in _PACKAGES)
    yield f"CPU: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        yield f"cuda:{index}: {gpu.name} ({gpu.major}.{gpu.minor}), {megabytes(gpu.total_memory)}, {runtime}"
    yield from (
        f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)
    )


def _trials(sample: "Sample", device: "torch.device", repeats: int) -> list["Trial"]:
    from qmoe_kernels import pack
    from qmoe_kernels.selfcheck import EmbeddingTrial, MatmulTrial, MoeTrial

    hidden, experts = (1024, 16) if device.type == "cuda" else (128, 4)
    shapes = (256, hidden), (experts, 256, hidden), (experts, hidden, 128)
    linear, gate_up, down = (pack(sample.weight(shape, device)) for shape in shapes)
    return [
        EmbeddingTrial(linear, sample.dtype, repeats=repeats),
        MatmulTrial(linear, sample.dtype, repeats=repeats, tunable=False),
        MoeTrial([gate_up], down, 4, sample.dtype, repeats=repeats, tunable=False),
    ]


def _check_layers(trials: Callable[[], list["Trial"]]) -> str:
    """A kernel that fails is a fault here, even though a load would go on with another."""
    from qmoe_kernels import QmoeError
    from qmoe_kernels.selfcheck import check

    made = trials()
    if dropped := check(made):
        raise QmoeError("; ".join(dropped))
    return f" ({made[0].weights[0].kernel})"


def _check_call(call: Callable[[], "torch.Tensor"]) -> str:
    from qmoe_kernels import QmoeError
    from qmoe_kernels.backends import use_backend
    from qmoe_kernels.selfcheck import agrees

    found = call()
    with use_backend("reference"):
        if not agrees(found, call()):
            raise QmoeError("the result disagrees with the reference")
    return ""


def _check_cache(device: "torch.device") -> str:
    from qmoe_kernels.selfcheck.offloaded import check_cache

    for experts in (32, 128, 384) if device.type == "cuda" else (4,):
        check_cache(device, experts, 200 if device.type == "cuda" else 8)
    return ""


def _run(device: "torch.device", only: str, repeats: int) -> Iterator[tuple[str, str]]:
    from qmoe_kernels.backends import default_backend
    from qmoe_kernels.selfcheck.samples import SAMPLES, library_calls

    checks = {
        sample.name: partial(_check_layers, partial(_trials, sample, device, repeats)) for sample in SAMPLES
    }
    checks |= {name: partial(_check_call, call) for name, call in library_calls(device).items()}
    if default_backend(device) == "triton":
        checks["expert cache"] = partial(_check_cache, device)
    for name, check in checks.items():
        try:
            if only in name:
                yield name + check(), ""
        except Exception as error:
            # A report needs every failure, whatever its kind.
            yield name, f"{type(error).__name__}: {error}"


def _compile(names: list[str], only: str) -> Iterator[tuple[str, str]]:
    from qmoe_kernels import QmoeError
    from qmoe_kernels.selfcheck.audit import audit
    from qmoe_kernels.triton.launching.target import TARGETS

    if unknown := set(names) - {"all", *TARGETS}:
        raise QmoeError(f"unknown target {unknown.pop()!r}; use all or one of {', '.join(TARGETS)}")
    for target in TARGETS if "all" in names else names:
        for found in audit(TARGETS[target], lambda name: only in name):
            loop = "" if found.per_weight is None else f", {found.per_weight:.2f} instructions a weight"
            usage = f"{found.shared_memory} B shared, {found.registers} registers{loop}"
            yield f"{target} {found.workload} ({found.kernel}): {usage}", "; ".join(found.faults)
