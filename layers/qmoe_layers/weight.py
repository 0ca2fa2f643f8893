"""A packed weight as a module: it moves between devices, and saves in a form that suits them all."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from qmoe_kernels import PackedWeight, QmoeError, QuantizedTensor, Scheme, pack, quantize
from qmoe_kernels.protocol.backend import get_backend
from qmoe_kernels.schemes import FLOAT
from qmoe_kernels.selfcheck import Trial, check
from qmoe_kernels.tensor import TENSOR_FIELDS

_uses: set[Hashable] = set()


def frozen(tensor: Tensor | None) -> nn.Parameter | None:
    """A copy of `tensor` as a parameter that does not train."""
    return None if tensor is None else nn.Parameter(tensor.detach().clone(), requires_grad=False)


class WeightModule(nn.Module):
    """Holds one weight, packed for its device.

    Its `state_dict` has the fields of `QuantizedTensor`, and the scheme's name as the bytes `scheme`.
    Casting the module leaves codes and scales as they are. `quantize_activations` is as for `pack`.
    """

    def __init__(
        self, weight: QuantizedTensor | PackedWeight, quantize_activations: bool | None = None
    ) -> None:
        super().__init__()
        self.quantize_activations = quantize_activations
        self._in_parameters = False
        self._hold(weight if isinstance(weight, PackedWeight) else pack(weight, None, quantize_activations))

    def _hold(self, packed: PackedWeight) -> None:
        self._buffers.clear()
        self._parameters.clear()
        self.spec, self.key, self.shape = packed.spec, packed.key, packed.shape
        self._names = tuple(f"packed{index}" for index in range(len(packed.operands)))
        for name, tensor in zip((*self._names, "columns"), (*packed.operands, packed.columns), strict=True):
            self.register_buffer(name, tensor, persistent=False)
        if self._in_parameters:
            self.expose_as_parameters()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_buffers": {}, "_parameters": {}, "weight": self.packed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Version 0.1.0 pickled the packed tensors, and its spec may not say that int8 is forbidden."""
        packed = state.pop("weight", None)
        super().__setstate__(state)
        if self.quantize_activations is False:
            self.spec = replace(self.spec, quantize_activations=False)
        self._hold(packed or self.packed.repacked())

    @property
    def packed(self) -> PackedWeight:
        held: dict[str, Any] = self._parameters if self._in_parameters else self._buffers
        return PackedWeight(
            self.spec, self.key, [held[name] for name in self._names], self.shape, held["columns"]
        )

    @property
    def scheme(self) -> Scheme:
        return self.spec.scheme

    def unpack(self) -> QuantizedTensor:
        return self.packed.unpack()

    def expose_as_parameters(self) -> None:
        """Hold the packed tensors as frozen parameters, for engines that offload or discard those."""
        for name, tensor in list(self._buffers.items()):
            delattr(self, name)
            self.register_parameter(
                name, None if tensor is None else nn.Parameter(tensor, requires_grad=False)
            )
        self._in_parameters = True

    def extra_repr(self) -> str:
        return f"{self.scheme}, {list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def move(tensor: Tensor) -> Tensor:
            if self.scheme.is_float and tensor.is_floating_point():
                return fn(tensor)
            return fn(tensor.reshape(-1).view(torch.uint8)).view(tensor.dtype).view(tensor.shape)

        device = self.packed.device
        if (
            not self.scheme.is_float
            and move(torch.empty(1, dtype=torch.uint8, device=device)).device == device
        ):
            return super()._apply(move, recurse)
        weight = self.unpack()
        moved = {name: move(tensor) for name, tensor in weight.tensors().items()}
        self._hold(
            pack(weight.with_tensors(moved, weight.shape), quantize_activations=self.quantize_activations)
        )
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + "scheme"] = torch.tensor(list(self.scheme.name.encode()), dtype=torch.uint8)
        for name, tensor in self.unpack().tensors().items():
            destination[prefix + name] = tensor.detach().contiguous()

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        current = self.unpack()
        given = {
            key.removeprefix(prefix): value for key, value in state_dict.items() if key.startswith(prefix)
        }
        unexpected_keys += [prefix + name for name in given if name not in ("scheme", *TENSOR_FIELDS)]
        if "scheme" in given and (saved := bytes(given["scheme"].tolist()).decode()) != self.scheme.name:
            error_msgs.append(f"{prefix}scheme: the state holds {saved}, but this layer is {self.scheme}")
            return
        if missing := [prefix + name for name in ("scheme", *current.tensors()) if name not in given]:
            missing_keys += missing
            return
        assign = local_metadata.get("assign_to_params_buffers", False)
        device = given["codes"].device if assign else current.device
        tensors = {name: given[name].to(device, copy=not assign) for name in TENSOR_FIELDS if name in given}
        try:
            packed = pack(replace(current, **tensors), quantize_activations=self.quantize_activations)
        except QmoeError as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")
            return
        held = self.packed
        if assign or packed.key != held.key or (packed.columns is None) != (held.columns is None):
            self._hold(packed)
            return
        with torch.no_grad():
            for target, source in zip(
                (*held.operands, held.columns), (*packed.operands, packed.columns), strict=True
            ):
                if target is not None and source is not None:
                    target.copy_(source)


def merged(segments: Sequence[WeightModule], addend: Tensor, dtype: torch.dtype) -> WeightModule:
    """The segments' rows plus `addend`, in float: rounding them again would lose a small addend."""
    values = torch.cat([segment.unpack().dequantize(torch.float32) for segment in segments], -2)
    return WeightModule(quantize((values + addend.detach()).to(dtype), FLOAT))


def check_at_first_use(
    weight: PackedWeight, x: Tensor, detail: Hashable, trials: Callable[[], list[Trial]]
) -> None:
    """Check kernels that are compiled on demand, the first time that such a weight meets such an input.

    A call that is traced or captured cannot wait for the device, so it leaves that to the next.
    """
    if (
        torch.compiler.is_compiling()
        or not get_backend(weight.spec.backend).compiles
        or type(x) is not Tensor
    ):
        return
    use = weight.key, x.device, x.dtype, detail
    if use not in _uses and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        check(trials())
        _uses.add(use)
