"""Quantized experts that PEFT can adapt as it does the stacked parameters of the float module."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from qmoe_kernels import Adapter, Factors, QmoeError
from qmoe_kernels.compat import own_children
from qmoe_kernels.ops.adapter import gate_first
from qmoe_layers import QuantExperts
from qmoe_layers.weight import merged
from qmoe_plugin.models.experts import is_transposed


class StandIn(nn.Parameter):
    """A stacked parameter without values, which notes what PEFT adds to it.

    PEFT finds the shape in `ds_shape`, as for a parameter that DeepSpeed has emptied. For a forward pass it
    calls `baddbmm` or `+`, and to merge it assigns a sum to `data`.
    """

    layer: "ModelExperts"
    role: str
    empty: Any
    ds_shape: torch.Size
    product: tuple[Tensor, Tensor] | None
    addend: Tensor | None

    @classmethod
    def of(cls, layer: "ModelExperts", role: str, empty: Tensor, **terms: Any) -> Self:
        made = cls(empty.data, requires_grad=False)
        vars(made).update(layer=layer, role=role, empty=empty, ds_shape=layer.stacked_shapes[role])
        vars(made).update({"product": None, "addend": None} | terms)
        return made

    def plus(self, **terms: Any) -> Self:
        if self.product is not None or self.addend is not None:
            raise QmoeError(f"the quantized {self.role} takes one parametrization at a time")
        return self.of(self.layer, self.role, self.empty, **terms)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.baddbmm:
            return args[0].plus(product=(args[1] * (kwargs or {}).get("alpha", 1), args[2]))
        return nn.Parameter.__torch_function__(function, types, args, kwargs or {})

    def __add__(self, other: Any) -> Self:
        return self.plus(addend=other)

    def __sub__(self, other: Any) -> Self:
        return self.plus(addend=-other)

    __iadd__, __isub__ = __add__, __sub__

    def clone(self, **_: Any) -> Self:
        return self

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, StandIn):
            raise QmoeError(f"the quantized {self.role} cannot be assigned to")
        if new.addend is not None:
            self.layer.merge(self.role, new.addend)


class ModelExperts(QuantExperts):
    """It has the float module's stacked parameters by name. They are empty, and are never saved."""

    stacked_shapes: dict[str, torch.Size]

    def stand_in_for(self, old: nn.Module) -> None:
        stacked = {name: x for name, x in old.named_parameters(recurse=False) if x.ndim == 3}
        self.stacked_shapes = {name: x.shape for name, x in stacked.items()}
        self._inputs_first, self._interleaved = is_transposed(old), not getattr(old, "is_concatenated", True)
        self.is_transposed = getattr(old, "is_transposed", False)
        for name, x in stacked.items():
            empty = torch.empty(0, dtype=x.dtype, device=self.banks[0].down.packed.device)
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return StandIn.of(self, name, found) if name in vars(self).get("stacked_shapes", ()) else found  # type: ignore[arg-type]

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param.empty if isinstance(param, StandIn) else param)

    def _save_to_state_dict(self, *args: Any) -> None:
        """The banks hold everything."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        own = {prefix + name: x for name, x in self.named_parameters(recurse=False)}
        super()._load_from_state_dict(own | state_dict, prefix, *args)

    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: Any = None
    ) -> Tensor:
        if adapters is None and (adapted := own_children(self).get("parametrizations")):
            whole = Adapter(**{_field(role): self._factors(getattr(self, role)) for role in adapted})
            adapters = [bank.own_channels(bank.own_experts(whole)) for bank in self.banks]
        return super().forward(hidden_states, top_k_index, top_k_weights, adapters)

    def _factors(self, value: Tensor) -> Any:
        if isinstance(value, StandIn) and value.product is not None:
            left, right = value.product
        elif isinstance(value, StandIn) and value.addend is not None:
            # PEFT sums several active adapters itself.
            left = value.addend
            right = torch.eye(left.shape[2], dtype=left.dtype, device=left.device).expand(len(left), -1, -1)
        else:
            raise QmoeError("quantized experts take only parametrizations that add to them, as LoRA's does")
        a, b = (left.mT, right.mT) if self._inputs_first else (right, left)
        return Factors(a, self._gate_first(value.role, b))

    def _gate_first(self, role: str, rows: Tensor) -> Tensor:
        return gate_first(rows) if self._interleaved and role == "gate_up_proj" else rows

    @torch.no_grad()
    def merge(self, role: str, addend: Tensor) -> None:
        """Add to a stacked parameter. It becomes float, as rounding it again would lose a small addend."""
        addend = self._gate_first(role, addend.mT if self._inputs_first else addend)
        # Channels are the rows of gate and up's `b`, and the columns of down's `a`.
        whole = Adapter(**{_field(role): Factors(addend, addend)})  # type: ignore[arg-type]
        for bank in self.banks:
            part = bank.own_channels(bank.own_experts(whole))
            if part.gate_up is not None:
                bank.gate_up = nn.ModuleList([merged(bank.gate_up, part.gate_up.b, addend.dtype)])  # type: ignore[assignment]
            if part.down is not None:
                bank.down = merged([bank.down], part.down.a, addend.dtype)


def _field(role: str) -> str:
    return "down" if role == "down_proj" else "gate_up"
