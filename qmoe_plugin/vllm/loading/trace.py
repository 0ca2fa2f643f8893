"""Learn where a checkpoint's tensors go by watching the model's own `load_weights`.

The model is given placeholders under the names of a float checkpoint. Whatever it renames, fuses, splits
over ranks or permutes, each slot ends up knowing its rows of each stored matrix, and none has been read.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from qmoe_kernels import QmoeError
from qmoe_kernels.compat import TorchDispatchMode, is_mutating, storage_of, tree_leaves, tree_map_only
from qmoe_kernels.tensor import FLOAT_DTYPES
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.stored import read_values
from qmoe_plugin.vllm.loading.placeholder import Matrices, Placeholder, rearranged
from qmoe_plugin.vllm.loading.slots import Slot, Write, same_view

_SHAPE_ONLY = {torch.ops.aten.empty_like, torch.ops.aten.new_empty}
LoadWeights = Callable[[Iterable[tuple[str, Tensor]]], Iterable[str] | None]


class Trace(TorchDispatchMode):
    """One run of `load_weights`. Small tensors are loaded as usual; writes to slots are only noted.

    Attributes:
        shapes: the tensors offered to the model, by name.
        taken: how many elements of each it used.
        written: how many elements it wrote to each other tensor, by `storage_of`.
        reported: the parameters that it says it loaded.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        slots: Sequence[Slot],
        dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> None:
        super().__init__()
        self._device = device or torch.device("cpu")
        self.matrices = Matrices(list(checkpoint.weights.values()))
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.taken: Counter[str] = Counter()
        self.written: Counter[int] = Counter()
        self.reported: set[str] = set()
        self._slots = {storage_of(slot.parameter): slot for slot in slots}
        self._names: dict[int, str] = {}
        self._offered: dict[str, Tensor] = dict(self.matrices.placeholders(dtype))
        for name, stored in checkpoint.tensors.items():
            self._offered[name] = read_values(stored).clone()
            self._names[storage_of(self._offered[name])] = name

    def run(self, load_weights: LoadWeights) -> None:
        def offer() -> Iterator[tuple[str, Tensor]]:
            for name in sorted(self._offered):
                self.shapes[name] = tuple(self._offered[name].shape)
                yield name, self._offered[name]

        for slot in self._slots.values():
            slot.open()
        try:
            with torch.no_grad(), self:
                self.reported = set(load_weights(offer()) or ())
        except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
            if isinstance(error, QmoeError) or not self.shapes:
                raise
            name, shape = self.shapes.popitem()
            raise QmoeError(
                f"{name} of shape {list(shape)} does not fit the model that config.json describes ({error!r})"
            ) from error
        finally:
            for slot in self._slots.values():
                slot.close()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with self:
            # In inference mode, ops such as `reshape` and `to` arrive whole.
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if (result := rearranged(func, args, kwargs)) is not None:
            return result
        if not func.is_view:
            self._note_reads(tree_leaves((args, kwargs)))
        target = args[0] if is_mutating(func) and isinstance(args[0], Tensor) else None
        if isinstance(target, Placeholder):
            raise NotImplementedError(f"the model changes a loaded weight in place, by {func}")
        if any(isinstance(operand, Placeholder) for operand in args) and (
            func is torch.ops.aten.view.dtype or (target is not None and target.dtype not in FLOAT_DTYPES)
        ):
            raise QmoeError(
                f"{next(reversed(self.shapes))}: vLLM's model takes this weight as codes for a kernel of its "
                "own, which qmoe does not support"
            )
        if not func.is_view and func.overloadpacket not in _SHAPE_ONLY:
            kept = int(target is not None)
            args = *args[:kept], *tree_map_only(Tensor, self._written_so_far, args[kept:])
        if target is not None:
            if (slot := self._slots.get(storage_of(target))) is not None:
                if func is torch.ops.aten.copy_.default and args[1].shape != target.shape:
                    raise ValueError(f"expected {list(target.shape)}")
                if target.numel():
                    slot.writes.append(Write(func, target, args[1:]))
                return target
            self.written[storage_of(target)] += target.numel()

        def read(placeholder: Placeholder) -> Tensor:
            return self.matrices.values(placeholder, (placeholder if target is None else target).dtype)

        args, kwargs = tree_map_only(Placeholder, read, (args, kwargs))
        return func(*args, **kwargs)

    def _written_so_far(self, operand: Tensor) -> Tensor:
        """The values of a slot's parameter, for a loader that derives another tensor from it."""
        if not operand.is_meta or (slot := self._slots.get(storage_of(operand))) is None:
            return operand
        whole = torch.zeros_like(slot.parameter.data, device=self._device)
        return same_view(operand, slot.replay(self.matrices, whole))

    def _note_reads(self, operands: list[Any]) -> None:
        for operand in operands:
            if isinstance(operand, Placeholder):
                for _, stored in self.matrices.sources(operand):
                    self.taken[f"{stored.name}.weight"] += operand.numel()
            elif isinstance(operand, Tensor) and (name := self._names.get(storage_of(operand))):
                self.taken[name] += operand.numel()
