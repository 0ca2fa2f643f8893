"""What a transformers experts module computes, found from the module itself."""

import math
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor, nn

from qmoe_kernels import Activation, Nonlinearity, QmoeError
from qmoe_kernels.compat import own_parameters
from qmoe_plugin.checkpoint.stored import StoredExperts, read_values, values_of
from qmoe_plugin.models import compat


def is_experts(module: nn.Module) -> bool:
    """Whether these are routed experts. Stacked shared ones, as in Inkling, keep their gates apart."""
    down = own_parameters(module).get("down_proj")
    return down is not None and down.ndim == 3 and "gate_proj" not in own_parameters(module)


def expert_parameters(module: nn.Module) -> list[str]:
    """The names of the matrices and biases that `StoredExperts` holds for this module."""
    return [name for name in own_parameters(module) if "_proj" in name] if is_experts(module) else []


def extends_experts(module: nn.Module) -> bool:
    """Whether it does more than weigh its experts' outputs, so that it must stay in the model."""
    return getattr(module, "has_post_expert_norm", False) or "novices" in own_parameters(module)


def weights_its_input(experts: nn.Module) -> bool:
    """Whether these are Llama 4's, which are outside transformers' common interface."""
    return type(experts).__name__ == "Llama4TextExperts"


def size_of(experts: nn.Module) -> tuple[int, int, int]:
    """The number of experts, and their hidden and intermediate sizes."""
    count, rows, columns = experts.get_parameter("down_proj").shape
    return (count, columns, rows) if is_transposed(experts) else (count, rows, columns)


def is_transposed(experts: nn.Module) -> bool:
    return getattr(experts, "is_transposed", weights_its_input(experts))


@torch.no_grad()
def fill_in_float(experts: nn.Module, stored: StoredExperts, device: torch.device) -> None:
    """Give a module on the meta device its parameters, in its own layout."""
    for name in expert_parameters(experts):
        if (empty := own_parameters(experts)[name]) is not None:
            setattr(experts, name, nn.Parameter(torch.empty_like(empty, device=device), empty.requires_grad))
    inward = "gate_up_proj" if stored.gate else "up_proj"
    for name, parts in ((inward, stored.projections[:-1]), ("down_proj", [stored.down])):
        parameter = experts.get_parameter(name)
        matrices = parameter.mT if is_transposed(experts) else parameter
        for position, part in enumerate(parts):
            height = part.weights[0].shape[0]
            rows = slice(position * height, (position + 1) * height)
            if not getattr(experts, "is_concatenated", True):
                rows = slice(position, None, len(parts))
            for matrix, weight in zip(matrices, part.weights, strict=True):
                matrix[rows] = values_of(weight.read(), matrix.dtype)
            if part.bias:
                experts.get_parameter(f"{name}_bias")[:, rows] = read_values(part.bias)


def activation_of(experts: nn.Module, name: str) -> Activation:
    """The activation that gives the module's own values on a grid of inputs."""
    kind = type(experts).__name__
    if not hasattr(experts, "has_gate") and not weights_its_input(experts):
        raise QmoeError(f"{name}: {kind} does not follow transformers' interface for experts")
    gated = getattr(experts, "has_gate", True)
    magnitudes = torch.logspace(-2, 3, 21, dtype=torch.float64, device="cpu")
    gate, up = torch.cartesian_prod(*[torch.cat([-magnitudes, magnitudes])] * 2).T
    expected = _apply(experts, gate, up) if gated else experts.act_fn(up)  # type: ignore[operator]
    for activation in _candidates(experts, gated):
        if torch.allclose(activation(torch.cat([gate, up]) if gated else up), expected.double(), 1e-6, 1e-6):
            return activation
    raise QmoeError(f"{name}: the activation of {kind} is not supported")


def _candidates(experts: nn.Module, gated: bool) -> Iterator[Activation]:
    """Every activation that the module's own numbers can make, the plainest first."""
    alphas = (1.0, *_numbers(experts, "alpha", "swiglu_alpha"))
    limits = (math.inf, *_numbers(experts, "limit", "swiglu_limit"))
    caps = (math.inf, *(cap for part in experts.modules() for cap in _numbers(part, "softcap") if cap > 0))
    for gate_cap, up_cap, after in product(caps, caps, (False, True)):
        functions = list(Nonlinearity) if gate_cap == math.inf else [Nonlinearity.SILU]
        for function, alpha, limit, up_offset in product(functions, alphas, limits, (0.0, 1.0)):
            yield Activation(function, gated, alpha, limit, up_offset, after, gate_cap, up_cap)


def _apply(experts: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    if weights_its_input(experts):
        return experts.act_fn(gate) * up  # type: ignore[operator]
    joined = torch.stack([gate, up], dim=0 if experts.is_concatenated else 1).view(1, -1)
    return compat.apply_gate(experts, joined)[0]


def _numbers(module: nn.Module, *names: str) -> list[float]:
    return [float(value) for name in names if isinstance(value := getattr(module, name, None), int | float)]
