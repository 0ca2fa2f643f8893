"""Checkpoint -> this rank's packed weights, one layer at a time, on every platform."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from qmoe_plugin.checkpoint import Checkpoint, StoredExperts, StoredWeight, checkpoint_from_tensors
from qmoe_plugin.checkpoint.config import Config, without_quantization
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.loading.fused import fused_groups
from qmoe_plugin.loading.offload import Offload
from qmoe_plugin.vllm import compat, settings
from qmoe_plugin.vllm.experts import QmoeMoEMethod, activation_of
from qmoe_plugin.vllm.loading import accounting, balancing
from qmoe_plugin.vllm.loading.drafts import AwaitingTarget
from qmoe_plugin.vllm.loading.dummy import DUMMY, dummy_checkpoint, dummy_loading
from qmoe_plugin.vllm.loading.guard import WeightGuard, on_every_rank
from qmoe_plugin.vllm.loading.install import install
from qmoe_plugin.vllm.loading.offloading import choose_offload, plain_offloader
from qmoe_plugin.vllm.loading.own_experts import check_experts_can_run, with_plain_experts
from qmoe_plugin.vllm.loading.reloading import check_same_formats, check_same_model, expert_formats
from qmoe_plugin.vllm.loading.slots import Slot, make_slots, slots_in
from qmoe_plugin.vllm.loading.trace import LoadWeights, Trace


@dataclass
class Destinations:
    """Where each matrix of a checkpoint goes. None has been read."""

    checkpoint: Checkpoint
    builder: Builder
    trace: Trace
    experts: list[tuple[Any, StoredExperts]]
    formats: dict[str, str]


class ModelWeights:
    """Loads checkpoints into one model: the first, and any that replace it while the engine runs."""

    def __init__(self, model: Any, vllm_config: Any, model_config: Any, device: torch.device) -> None:
        self.model, self.device = model, device
        self.vllm_config, self.model_config = vllm_config, model_config
        self.is_draft = model_config.runner_type == "draft"
        self._own = weakref.WeakSet(make_slots(model, self._needs_float_head()))
        self._built = set(accounting.plain_parameters(model))
        self.experts = {
            name: module
            for name, module in model.named_modules()
            if isinstance(getattr(module, "quant_method", None), QmoeMoEMethod)
        }
        self.guard: WeightGuard | None = None
        self.offload: Offload | None = None
        self._formats: dict[str, str] = {}
        self._load_weights = model.load_weights

    @staticmethod
    def of(model: Any) -> "ModelWeights | None":
        """None for a model that another loader has loaded."""
        weights = getattr(model.load_weights, "__self__", None)
        return weights if isinstance(weights, ModelWeights) else None

    @property
    def slots(self) -> list[Slot]:
        """Without those that a draft has from its target, or has lost to them."""
        return [slot for slot in slots_in(self.model) if slot in self._own]

    def _needs_float_head(self) -> bool:
        """vLLM multiplies by the head's weight itself to get wider logits, and may copy it for a draft."""
        dtypes = {part.head_dtype for part in self.model.modules() if isinstance(part, LogitsProcessor)}
        copied = getattr(self.vllm_config.speculative_config, "draft_lm_head_quantization", None)
        return bool(dtypes - {None, self.model_config.dtype} or copied)

    def load(self, checkpoint: Checkpoint) -> dict[nn.Module, StoredWeight]:
        """The first load. Returns the stored matrix of each embedding and head."""
        destinations = self._plan(checkpoint, self._load_weights)
        filled = (slot for slot in self.slots if slot.is_table and slot.writes)
        sources = {
            layer: slot.source(destinations.trace.matrices) for slot in filled for layer in slot.layers
        }
        self._start(destinations)
        return {layer: stored for layer, stored in sources.items() if stored is not None}

    def load_dummy(self, config: Config) -> None:
        like = torch.empty(0, dtype=self.model_config.dtype, device=self.device)
        named = settings.named_recipe(self.model_config.quantization, settings.read_options(self.vllm_config))
        checkpoint = dummy_checkpoint(config, self.slots, list(self.experts.values()), like, not named)
        self._start(
            self._plan(checkpoint, dummy_loading(self.slots, accounting.plain_parameters(self.model)))
        )

    def _start(self, destinations: Destinations) -> None:
        """From here on, vLLM's reloads come to `reload`, and its own restoring is off."""
        self._write(destinations)
        balancing.check_same_layout([*self.experts.values()], self.vllm_config)
        self._remember(destinations)
        # The target checks every token of a draft, whatever the draft's weights are.
        if not self.is_draft:
            self.guard = WeightGuard(self.model, self.vllm_config)
        self.model.load_weights = self._reload_tensors
        for module in self.model.modules():
            compat.skip_layerwise_reload(module)

    def reload(self, open_new: Callable[[], Checkpoint]) -> set[str]:
        """No rank changes a matrix until every rank has accepted the headers."""
        changed = False
        try:
            with set_current_vllm_config(self.vllm_config):
                with self._undoing_on_failure(), on_every_rank():
                    balancing.check_reloadable(self.vllm_config)
                    checkpoint = open_new()
                    check_same_model(without_quantization(self._config), checkpoint.float_config)
                    destinations = self._plan(checkpoint, self._load_weights)
                    check_same_formats(self._formats, destinations.formats)
                changed = True
                with on_every_rank():
                    self._write(destinations)
        except BaseException:
            if self.guard is not None:
                self.guard.reload_failed(changed)
            # vLLM has already noted the new path, as the one to reload when it is given none.
            self.model_config.model, self.model_config.revision = self._source
            raise
        self._remember(destinations)
        return destinations.trace.reported

    def _reload_tensors(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        copies = ((name, tensor.to("cpu", copy=True)) for name, tensor in weights)
        return self.reload(lambda: checkpoint_from_tensors(self._config, dict(copies)))

    @contextmanager
    def _undoing_on_failure(self) -> Iterator[None]:
        """Planning runs the model's `load_weights`, which writes norms and biases as it goes."""
        small = [*accounting.plain_parameters(self.model).values(), *self.model.buffers()]
        saved = [(tensor.data, tensor.data.to("cpu", copy=True)) for tensor in small if not tensor.is_meta]
        try:
            yield
        except BaseException:
            with torch.inference_mode():
                for tensor, values in saved:
                    if not torch.equal(tensor.cpu(), values):
                        tensor.copy_(values)
            raise

    def _plan(self, checkpoint: Checkpoint, load_weights: LoadWeights) -> Destinations:
        options = settings.read_options(self.vllm_config)
        schemes = settings.choose_schemes(checkpoint, self.model_config, self.vllm_config)
        dtype = self.model_config.dtype
        activations = None if options.quantize_activations else False
        builder = Builder(self.device, dtype, schemes, activations, fused_groups(checkpoint))

        check_experts_can_run(self.model, self.experts, checkpoint)
        if (
            not self.experts
            and not self.is_draft
            and self.vllm_config.parallel_config.pipeline_parallel_size == 1
        ):
            checkpoint = with_plain_experts(checkpoint)
        trace = Trace(checkpoint, slots_in(self.model), dtype, self.device)
        with set_default_torch_dtype(dtype):
            trace.run(load_weights)
        slots = [slot for slot in self.slots if slot.writes or not (self.is_draft and slot.is_table)]
        accounting.check_nothing_missing(self.model, slots, self._built, trace)
        if checkpoint.dialect == DUMMY:
            experts = [(layer, checkpoint.experts[layer.layer_name]) for layer in self.experts.values()]
        else:
            sources = {slot.name: found.name for slot in slots if (found := slot.source(trace.matrices))}
            experts = accounting.match_experts(self.experts, checkpoint.experts, sources)
        balancing.check_movable(experts, builder, self.vllm_config)
        # A draft model takes only its own part of the target's checkpoint.
        if self.model_config is self.vllm_config.model_config:
            unused = checkpoint.experts.keys() - {stored.name for _, stored in experts}
            accounting.check_nothing_left(trace, unused, checkpoint.config, self.vllm_config)

        formats = {slot.name: slot.format(trace.matrices, builder) for slot in slots}
        for layer, stored in experts:
            formats |= {f"{layer.layer_name}.{k}": v for k, v in expert_formats(stored, builder).items()}
        return Destinations(checkpoint, builder, trace, experts, formats)

    def _write(self, destinations: Destinations) -> None:
        matrices, builder = destinations.trace.matrices, destinations.builder
        for slot in self.slots:
            if slot.writes:
                slot.make_room(matrices, builder)
            elif not self._formats:
                slot.leave_empty(AwaitingTarget(slot.name))
        splits = [self._split(layer) for layer, _ in destinations.experts]
        is_first, plain = not self._formats, None
        if is_first and not self.is_draft:
            self.offload = self._choose_offload(destinations, splits)
            plain = plain_offloader(self.vllm_config, self.device, self.offload)
        if self.offload is not None:
            builder = self.offload.building(destinations.checkpoint, builder)
        # Largest first: a float embedding is read while little else is in memory.
        for slot in sorted(self.slots, key=lambda slot: -slot.parameter.numel()):
            if slot.writes:
                slot.fill(matrices, builder)
                if plain is not None and slot.floats is None and not slot.is_table:
                    plain.wrap_modules(layer.quantized for layer in slot.layers)
        for (layer, stored), split in zip(destinations.experts, splits, strict=True):
            options = activation_of(layer.moe_config), layer.apply_router_weight_on_input
            install(layer, builder.experts(stored, *options, **split), stored.name)
        if is_first and self.offload is not None:
            self.offload.open()
        self._finish()

    def _split(self, layer: Any) -> dict[str, Any]:
        """What this rank holds of a layer of experts, as `Builder.share` takes it."""
        moe, places = layer.moe_config, layer.expert_map
        return {
            "members": None if places is None else (places >= 0).nonzero()[:, 0].tolist(),
            "rank": moe.tp_rank,
            "ranks": moe.tp_size,
            "placement": balancing.placement(self.model, layer),
        }

    def _choose_offload(self, destinations: Destinations, splits: list[dict[str, Any]]) -> Offload | None:
        matrices, builder = destinations.trace.matrices, destinations.builder
        shares = [
            builder.share(x, **split) for (_, x), split in zip(destinations.experts, splits, strict=True)
        ]
        rest = sum(slot.bytes_to_come(matrices, builder) for slot in self.slots)
        return choose_offload(self.vllm_config, destinations.checkpoint, builder, shares, rest)

    def _finish(self) -> None:
        with set_default_torch_dtype(self.model_config.dtype):
            for module in self.model.modules():
                if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase):
                    method.process_weights_after_loading(module)
            finalize_model_weights(self.model, self.device)
        for slot in self.slots:
            slot.settle()

    def _remember(self, destinations: Destinations) -> None:
        """Keep what the next checkpoint is held against."""
        self._config = destinations.checkpoint.config
        floats = {slot.name: "float" for slot in self.slots if slot.floats is not None}
        self._formats = destinations.formats | floats
        self._source = self.model_config.model, self.model_config.revision
