"""The weight of one vLLM linear or embedding layer, from the model's writes to what runs."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.platforms import current_platform

from qmoe_kernels import QuantizedTensor
from qmoe_kernels.compat import subclass_of
from qmoe_layers import QuantEmbedding, QuantLinear
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.vllm.linear import QmoeLinearMethod, QmoeRouterMethod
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


@dataclass
class Slot:
    """A weight matrix of the model. Several layers share it when they are tied.

    While the model loads, `parameter` is their `weight`: it holds no data, and collects `writes`.
    """

    name: str
    parameter: nn.Parameter
    layers: list[Any] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    _floats: nn.Parameter | None = None

    def open(self) -> None:
        self.writes = []
        for layer in self.layers:
            layer.weight = self.parameter

    def close(self) -> None:
        """Give the layers back what they held before `open`."""
        for layer in self.layers:
            del layer.weight
            if self._floats is not None:
                layer.weight = self._floats

    def missing_rows(self) -> range | None:
        """The first run of rows that nothing was written to."""
        height, width = self.parameter.shape
        reached = 0
        for run in sorted((write.rows(width) for write in self.writes), key=lambda run: run.start):
            if run.start > reached:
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

    def fill(self, matrices: Matrices, builder: Builder) -> None:
        """Read what the model wrote here, keeping it quantized wherever the layer can run that."""
        if excerpts := self._quantized_excerpts(matrices, builder):
            self._fill_quantized([excerpt.read(builder) for excerpt in excerpts], builder)
        else:
            self._fill_floats(matrices, builder.device)
        self.writes = []

    def _quantized_excerpts(self, matrices: Matrices, builder: Builder) -> list[Excerpt]:
        """Empty for a weight that runs in float."""
        excerpts = (self._excerpts(matrices) if all(map(_runs_method, self.layers)) else None) or []
        return [] if all(builder.scheme_of(excerpt.stored).is_float for excerpt in excerpts) else excerpts

    def _excerpts(self, matrices: Matrices) -> list[Excerpt] | None:
        height, width = self.parameter.shape
        found: list[Excerpt] = []
        for _, write in sorted({write.rows(width).start: write for write in self.writes}.items()):
            source = write.args[0] if write.func is torch.ops.aten.copy_.default else None
            if isinstance(source, Placeholder) and source.shape == write.target.shape:
                if write.target.stride() != (width, 1) or source.shape[1] != width:
                    return None
                if (excerpts := matrices.excerpts(source)) is None:
                    return None
                found += excerpts
            elif found and isinstance(self.layers[0], VocabParallelEmbedding):
                # Padding of the vocabulary is never read, so any row will do.
                last = found.pop()
                found.append(
                    replace(last, rows=torch.cat([last.rows, last.rows[-1:].expand(len(write.target))]))
                )
            else:
                return None
        return found if sum(len(excerpt.rows) for excerpt in found) == height else None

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
            _take_over(layer, builder.device)

    def _fill_floats(self, matrices: Matrices, device: torch.device) -> None:
        if self._floats is None or self._floats.shape != self.parameter.shape:
            self._floats = _like(self.parameter, torch.empty_like(self.parameter.data, device=device))
        floats = self._floats.data
        for write in self.writes:
            view = floats.as_strided(write.target.shape, write.target.stride(), write.target.storage_offset())
            write.func(
                view,
                *(matrices.values(a, floats.dtype) if isinstance(a, Placeholder) else a for a in write.args),
            )
        for layer in self.layers:
            layer.weight = self._floats
            if isinstance(layer.quant_method, QmoeLinearMethod):
                layer.quant_method = UnquantizedLinearMethod()
                if isinstance(layer, GateLinear):
                    layer.is_unquantized = True


def find_slots(modules: Iterable[tuple[str, nn.Module]]) -> list[Slot]:
    """Take the weights away from the linear and embedding layers, freeing any that the model allocated."""
    layers = [
        (name, layer, layer.weight)
        for name, layer in modules
        if isinstance(layer, LinearBase | VocabParallelEmbedding) and hasattr(layer, "weight")
    ]
    slots: dict[int, Slot] = {}
    for name, layer, weight in layers:
        if weight.ndim != 2:
            continue
        if id(weight) not in slots:
            dtype = weight.dtype if weight.is_floating_point() else layer.params_dtype
            slots[id(weight)] = Slot(
                name, _like(weight, torch.empty(weight.shape, dtype=dtype, device="meta"))
            )
        slots[id(weight)].layers.append(layer)
        del layer.weight
    return list(slots.values())


def _like(parameter: nn.Parameter, data: Tensor) -> nn.Parameter:
    """`data`, with the class and the loading attributes of `parameter`."""
    twin = subclass_of(type(parameter), data)
    vars(twin).update(vars(parameter))
    return twin


def _is_embedding(layer: nn.Module) -> bool:
    return isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)


def _runs_method(layer: Any) -> bool:
    """A model may read the `weight` of a layer that it builds unquantized, embeddings and routers aside."""
    if isinstance(layer.quant_method, QmoeLinearMethod) or isinstance(layer, VocabParallelEmbedding):
        return True
    # On ROCm, gpt-oss and the fused shared experts read their routers' weights.
    return role_of(layer.prefix) is Role.ROUTER and not current_platform.is_rocm()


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
