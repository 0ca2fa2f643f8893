"""Registering a function as `torch.ops.qmoe.<name>`."""

from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("qmoe", "FRAGMENT")


def define(
    name: str, kernel: Callable[..., Any], fake: Callable[..., Any], mutates: tuple[str, ...] = ()
) -> Any:
    """`mutates` names the arguments that it writes. A call costs less than with `torch.library.custom_op`."""
    _LIBRARY.define(
        name + torch.library.infer_schema(kernel, mutates_args=mutates), tags=(torch.Tag.pt2_compliant_tag,)
    )
    _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qmoe::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.qmoe, name).default
