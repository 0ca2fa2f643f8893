"""The weight of one vLLM linear or embedding layer, from the model's writes to what runs."""

import math
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.platforms import current_platform

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.compat import subclass_of
from qmoe_layers import QuantEmbedding, QuantLinear
from qmoe_plugin.checkpoint import StoredWeight
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.vllm.linear import QmoeLinearMethod, QmoeRouterMethod
from qmoe_plugin.vllm.loading.direct_reads import FloatCopy, foreseen_reads
from qmoe_plugin.vllm.loading.install import install
from qmoe_plugin.vllm.loading.placeholder import Excerpt, Matrices, Placeholder
from qmoe_plugin.vllm.loading.reloading import format_of


@dataclass(frozen=True)
class Write:
    """An in-place op on `target`, which is a view of a slot's parameter."""

    func: Any
    target: Tensor
    args: tuple[Any, ...]

    def rows(self, width: int) -> range:
        first = int(self.target.storage_offset())
        extent = sum(
            (size - 1) * step for size, step in zip(self.target.shape, self.target.stride(), strict=True)
        )
        return range(first // width, (first + extent) // width + 1)


@dataclass(eq=False)
class Slot:
    """A weight matrix of the model. Several layers share it when they are tied.

    While the model loads, `parameter` is their `weight`: it holds no data, and collects `writes`. Only the
    layers refer to a slot, as their `weight_slot`, so a head that vLLM drops from a draft is freed.

    Attributes:
        floats: the weight that runs, if it is not quantized. It starts as what the model allocated.
        quantizable: false where the model or vLLM is known to need `floats`.
    """

    name: str
    parameter: nn.Parameter
    floats: nn.Parameter | None
    quantizable: bool = True
    layers: list[Any] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)

    @property
    def is_table(self) -> bool:
        """Whether it is a token embedding or an output head."""
        return isinstance(self.layers[0], VocabParallelEmbedding)

    @property
    def height(self) -> int:
        """Without the rows that pad a vocabulary, which are never read."""
        return self.layers[0].shard_indices.num_org_elements if self.is_table else len(self.parameter)

    def open(self) -> None:
        self.writes = []
        for layer in self.layers:
            vars(layer).pop("weight", None)
            layer.weight = self.parameter

    def close(self) -> None:
        """Give the layers back what they held before `open`."""
        for layer in self.layers:
            del layer.weight
            if self.floats is not None:
                layer.weight = self.floats

    def leave_empty(self, method: Any) -> None:
        """Free a weight that the checkpoint lacks, and that vLLM is yet to supply."""
        self.floats, self.quantizable = None, False
        for layer in self.layers:
            if hasattr(layer, "weight"):
                del layer.weight
            layer.weight, layer.quant_method, layer.use_fused_embedding = self.parameter.data, method, False

    def missing_rows(self) -> range | None:
        """The first run of rows that nothing was written to."""
        height, width = self.height, self.parameter.shape[1]
        reached = 0
        for run in sorted((write.rows(width) for write in self.writes), key=lambda run: run.start):
            if run.start > reached and reached < height:
                return range(reached, run.start)
            reached = max(reached, run.stop)
        return range(reached, height) if reached < height else None

    def format(self, matrices: Matrices, builder: Builder) -> str:
        """What `fill` would make, from the headers alone."""
        excerpts = self._quantized_excerpts(matrices, builder)
        runs = groupby(excerpts, lambda excerpt: format_of(excerpt.stored, builder))
        return (
            " and ".join(f"{sum(len(p.rows) for p in run)} rows of {kind}" for kind, run in runs) or "float"
        )

    def source(self, matrices: Matrices) -> StoredWeight | None:
        """The stored matrix that the first rows come from."""
        first = next((a for write in self.writes for a in write.args if isinstance(a, Placeholder)), None)
        return None if first is None else matrices.sources(first)[0][1]

    def make_room(self, matrices: Matrices, builder: Builder) -> None:
        """Free the float weight that the model allocated, if a quantized one will take its place."""
        if self.floats is not None and self._quantized_excerpts(matrices, builder):
            self.floats = None
            for layer in self.layers:
                del layer.weight

    def bytes_to_come(self, matrices: Matrices, builder: Builder) -> int:
        """About what `fill` will allocate, after `make_room`."""
        if self.floats is not None or (source := self.source(matrices)) is None:
            return 0
        if not self.quantizable:
            return self.parameter.nbytes
        return self.parameter.numel() * builder.weight_bytes(source) // max(math.prod(source.shape), 1)

    def fill(self, matrices: Matrices, builder: Builder) -> None:
        """Read what the model wrote here, keeping it quantized wherever the layer can run that."""
        if excerpts := self._quantized_excerpts(matrices, builder):
            self._fill_quantized([excerpt.read(builder) for excerpt in excerpts], builder)
        else:
            self._fill_floats(matrices, builder.device)
        self.writes = []

    def _quantized_excerpts(self, matrices: Matrices, builder: Builder) -> list[Excerpt]:
        """Empty for a weight that runs in float."""
        excerpts = (self._excerpts(matrices) if self.quantizable else None) or []
        return [] if all(builder.scheme_of(excerpt.stored).is_float for excerpt in excerpts) else excerpts

    def _excerpts(self, matrices: Matrices) -> list[Excerpt] | None:
        """None unless the model only copied whole rows here, and an embedding's all from one matrix."""
        width = self.parameter.shape[1]
        found: list[Excerpt] = []
        for start, write in sorted({write.rows(width).start: write for write in self.writes}.items()):
            if start >= self.height:
                break
            source = write.args[0] if write.func is torch.ops.aten.copy_.default else None
            if not isinstance(source, Placeholder) or source.shape != write.target.shape:
                return None
            if write.target.stride() != (width, 1) or source.shape[1] != width:
                return None
            if (excerpts := matrices.excerpts(source)) is None:
                return None
            found += excerpts
        rows = sum(len(excerpt.rows) for excerpt in found)
        if not found or rows < self.height or rows > len(self.parameter):
            return None
        if len(found) > 1 and any(map(_is_embedding, self.layers)):
            return None
        # Any row will do as padding.
        padding = found[-1].rows[-1:].expand(len(self.parameter) - rows)
        return [*found[:-1], replace(found[-1], rows=torch.cat([found[-1].rows, padding]))]

    def _fill_quantized(self, parts: list[QuantizedTensor], builder: Builder) -> None:
        table = None
        for layer in sorted(self.layers, key=_is_embedding, reverse=True):
            module: nn.Module
            if _is_embedding(layer):
                module = table = table or QuantEmbedding.from_quantized(parts[0], self.parameter.dtype)
            elif table is not None:
                module = QuantLinear.tied_to(table)
            else:
                # MLA recovers this weight by multiplying an identity matrix, which must stay exact.
                allowed = False if hasattr(layer, "is_mla_kv_b_proj") else builder.quantize_activations
                module = QuantLinear.from_quantized(parts, quantize_activations=allowed)
            install(layer, module, self.name)
            if (copy := FloatCopy.of(layer)) is not None:
                copy.refresh()
            else:
                _take_over(layer, builder.device)
                FloatCopy(layer, self.name, self.parameter)

    def settle(self) -> None:
        """After the model's hooks. One that rewrote a quantized layer's `weight` makes it a float layer."""
        for layer in self.layers:
            if (copy := FloatCopy.of(layer)) is None or self.floats is not None:
                continue
            if (rewritten := getattr(layer, "weight", copy.changed())) is not None:
                self.quantizable, self.floats = False, _like(self.parameter, rewritten.data)
            copy.end_loading()
        if self.floats is not None and FloatCopy.of(self.layers[0]) is not None:
            for layer in self.layers:
                FloatCopy.remove(layer)
                del layer.quantized, layer.qweight
            self._run_floats()

    def replay(self, matrices: Matrices, floats: Tensor) -> Tensor:
        """Do to `floats` what the model has done to `parameter`."""
        for write in self.writes:
            values = (
                matrices.values(a, floats.dtype) if isinstance(a, Placeholder) else a for a in write.args
            )
            write.func(same_view(write.target, floats), *values)
        return floats

    def _fill_floats(self, matrices: Matrices, device: torch.device) -> None:
        if self.floats is None or self.floats.shape != self.parameter.shape:
            self.floats = _like(self.parameter, torch.empty_like(self.parameter.data, device=device))
        self.replay(matrices, self.floats.data)
        self._run_floats()

    def _run_floats(self) -> None:
        for layer in self.layers:
            vars(layer).pop("weight", None)
            layer.weight = self.floats
            if isinstance(layer.quant_method, QmoeLinearMethod):
                is_table = isinstance(layer, VocabParallelEmbedding)
                layer.quant_method = UnquantizedEmbeddingMethod() if is_table else UnquantizedLinearMethod()
                if isinstance(layer, GateLinear):
                    layer.is_unquantized = True


def same_view(view: Tensor, whole: Tensor) -> Tensor:
    """The part of `whole` that `view` is of a slot's parameter."""
    return whole.as_strided(view.shape, view.stride(), whole.storage_offset() + view.storage_offset())


def slots_in(model: nn.Module) -> list[Slot]:
    return list(dict.fromkeys(filter(None, (vars(layer).get("weight_slot") for layer in model.modules()))))


def make_slots(model: nn.Module, float_head: bool) -> list[Slot]:
    """One for the weight of each linear and embedding layer. With `float_head`, logits come from floats."""
    layers = {name: layer for name, layer in model.named_modules() if _has_matrix(layer)}
    # Under `torch.compile` a float copy cannot be made on demand. vLLM never quantizes the other layers.
    in_float = {
        id(layer)
        for layer, compiled in foreseen_reads(model)
        if compiled or not isinstance(getattr(layer, "quant_method", None), QmoeLinearMethod)
    }
    if float_head:
        tables = [layer for layer in layers.values() if isinstance(layer, VocabParallelEmbedding)]
        in_float |= set(map(id, [table for table in tables if not _is_embedding(table)] or tables))
    slots: dict[int, Slot] = {}
    for name, layer in layers.items():
        if id(weight := layer.weight) not in slots:
            dtype = weight.dtype if weight.is_floating_point() else layer.params_dtype
            parameter = _like(weight, torch.empty(weight.shape, dtype=dtype, device="meta"))
            slots[id(weight)] = Slot(name, parameter, None if weight.is_meta else weight)
        slot = layer.weight_slot = slots[id(weight)]
        slot.layers.append(layer)
        slot.quantizable &= _runs_method(layer) and id(layer) not in in_float
    return list(slots.values())


def _has_matrix(layer: Any) -> bool:
    """Not a layer whose weight is derived from others, or one with a method of the model's own."""
    methods = QmoeLinearMethod | UnquantizedLinearMethod | UnquantizedEmbeddingMethod
    return (
        isinstance(layer, LinearBase | VocabParallelEmbedding)
        and isinstance(layer.quant_method, methods)
        and isinstance(weight := getattr(layer, "weight", None), nn.Parameter)
        and weight.ndim == 2
        and weight.is_contiguous()
    )


def _like(parameter: nn.Parameter, data: Tensor) -> nn.Parameter:
    """`data`, with the class and the loading attributes of `parameter`."""
    twin = subclass_of(type(parameter), data)
    vars(twin).update(vars(parameter))
    return twin


def _is_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)


def _runs_method(layer: Any) -> bool:
    """A model may read the `weight` of a layer that it builds unquantized, embeddings and routers aside."""
    if isinstance(layer.quant_method, QmoeLinearMethod):
        # vLLM's mark for a weight that the model multiplies in groups.
        return not getattr(layer, "is_bmm", False)
    # On ROCm, the fused shared experts read their routers' weights.
    is_router = role_of(layer.prefix) is Role.ROUTER and not current_platform.is_rocm()
    return is_router or isinstance(layer, VocabParallelEmbedding)


def _take_over(layer: Any, device: torch.device) -> None:
    """Send the layer through our method, and switch off its short cuts for float weights."""
    layer.quant_method = QmoeRouterMethod() if isinstance(layer, GateLinear) else QmoeLinearMethod()
    for flag in vars(layer):
        if flag in ("is_unquantized", "use_fused_embedding") or (
            flag.startswith("allow_") and flag.endswith("_gemm")
        ):
            setattr(layer, flag, False)
    # vLLM finds a quantized layer's device through this name.
    layer.qweight = torch.empty(0, dtype=torch.uint8, device=device)
