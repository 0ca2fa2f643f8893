"""What users and libraries attach to a layer. It moves to the quantized layer, or the layer is refused."""

from types import MethodType

from torch import nn

from qmoe_kernels import QmoeError
from qmoe_kernels.compat import CALL_HOOKS, HOOK_STATE, bound_hooks, own_tensors

_ACCELERATE = ("forward", "_old_forward", "_hf_hook")
"""What accelerate sets on a hooked layer. Only this file uses its private names."""
_QUANTIZED = {"weight", "bias"} | {
    f"{role}_proj{suffix}" for role in ("gate_up", "up", "down") for suffix in ("", "_bias")
}


def check_attachments(name: str, layer: nn.Module, replaced: bool) -> None:
    """Refuse a layer that would lose something. One that is not `replaced` only changes its class."""
    found = {"a `forward` of its own": _has_own_forward(layer)}
    if replaced:
        children = [key for key, x in layer.named_children() if key != "act_fn" or _is_hooked(x)]
        extras = [key for key in (*own_tensors(layer), *children) if key not in _QUANTIZED]
        found |= {f"the added or hooked `{'`, `'.join(extras)}`": bool(extras)} | bound_hooks(layer)
    if lost := [what for what, present in found.items() if present]:
        raise QmoeError(
            f"{name} has {' and '.join(lost)}, which a quantized layer cannot keep; "
            "remove that first, or leave the layer in float through the recipe"
        )


def move_hooks(old: nn.Module, new: nn.Module) -> None:
    """`new` is the layer that took the place of `old`, or `old` itself with a new class."""
    if _is_hooked(old):  # Hooks keep their state on the layer.
        vars(new).update({k: x for k, x in vars(old).items() if k not in _QUANTIZED and not hasattr(new, k)})
    # The same dictionaries, so that each hook's handle still removes it.
    vars(new).update({key: getattr(old, key) for key in HOOK_STATE})
    placing = vars(old).get("_hf_hook")
    for key in _ACCELERATE:
        vars(new).pop(key, None)
    if placing is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, placing)


def _is_hooked(layer: nn.Module) -> bool:
    return (
        any(getattr(layer, key) for key in CALL_HOOKS) or "_hf_hook" in vars(layer) or _has_own_forward(layer)
    )


def _has_own_forward(layer: nn.Module) -> bool:
    """Other than accelerate's, which only runs `_hf_hook` around the class's."""
    forward = layer.forward
    if getattr(getattr(forward, "func", None), "__module__", None) == "accelerate.hooks":
        forward = vars(layer)["_old_forward"]
    return forward != MethodType(type(layer).forward, layer)
