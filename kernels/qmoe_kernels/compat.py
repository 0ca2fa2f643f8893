"""Every use of torch's private names."""

from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only"]

CALL_HOOKS = (
    "_forward_pre_hooks",
    "_forward_pre_hooks_with_kwargs",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_forward_hooks",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
)
HOOK_STATE = (*CALL_HOOKS, "_is_full_backward_hook")
"""The attributes in which a module keeps the hooks around its calls."""
_SAVE_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks")
_LOAD_HOOKS = ("_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")

assert_on_device, idle_gpu = torch._assert_async, torch.cuda._sleep
SOFTMAX = torch.ops.aten._softmax.default
TO_COPY, UNSAFE_VIEW = torch.ops.aten._to_copy, torch.ops.aten._unsafe_view.default


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers, without those of its children."""
    return {name: x for name, x in (module._parameters | module._buffers).items() if x is not None}


def unsaved_buffers(module: nn.Module) -> list[str]:
    return [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]


def forward_hooks(model: nn.Module) -> list[dict[int, Any]]:
    """The live tables of every hook that a forward pass runs."""
    own = [
        hooks for module in model.modules() for hooks in (module._forward_pre_hooks, module._forward_hooks)
    ]
    return [*own, modules._global_forward_pre_hooks, modules._global_forward_hooks]


def is_compiled(module: nn.Module) -> bool:
    """By its own method `compile`."""
    return module._compiled_call_impl is not None


def bound_hooks(module: nn.Module) -> dict[str, bool]:
    """Whether it has each kind of hook that depends on its tensors, and so suits no other module."""
    return {
        "a state-dict hook": any(getattr(module, key) for key in _SAVE_HOOKS + _LOAD_HOOKS),
        "a hook from `register_backward_hook`": bool(module._get_backward_hooks()[1]),
        "a hook on a parameter's gradient": any(
            x._backward_hooks or x._post_accumulate_grad_hooks for x in module.parameters()
        ),
    }


def write_count(tensor: Tensor) -> int:
    """Rises with each change in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and all its views, also on the meta device."""
    return tensor.untyped_storage()._cdata


def is_mutating(op: Any) -> bool:
    return op._schema.is_mutable


def is_unobserved(tensor: Tensor) -> bool:
    """Whether it is a plain tensor, and nothing traces, transforms or profiles the ops on it."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch._C._autograd._profiler_enabled()
    )


def children_of(module: nn.Module, name: str) -> Any:
    """Those of a `ModuleList` attribute, several times as fast as by the public way."""
    return own_children(module)[name]._modules.values()


def subclass_of(kind: Any, data: Tensor) -> Any:
    return Tensor._make_subclass(kind, data)


def without_storage(kind: Any, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Any:
    return Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def tensors_come_last() -> bool:
    """Whether torch is in its format without zip, where tensors get their values after unpickling."""
    return any(frame.f_code.co_name in ("_legacy_save", "_legacy_load") for frame, _ in walk_stack(None))


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def allow_recompiles(count: int) -> None:
    torch._dynamo.config.recompile_limit = count


def scaled_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=torch.bfloat16)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def scaled_grouped_mm(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, ends: Tensor) -> Tensor:
    return torch._scaled_grouped_mm(a, b, a_scale, b_scale, ends, out_dtype=torch.bfloat16)
