"""The model loader: checkpoint -> this rank's packed weights, one layer at a time, on every platform."""

import functools
import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.utils.torch_utils import set_default_torch_dtype

from qmoe_kernels import QmoeError
from qmoe_kernels.backends import default_backend
from qmoe_plugin.checkpoint import Checkpoint, StoredExperts, checkpoint_from_tensors, open_checkpoint
from qmoe_plugin.checkpoint.config import without_quantization
from qmoe_plugin.loading.builder import Builder
from qmoe_plugin.vllm import compat, settings
from qmoe_plugin.vllm.experts import QmoeMoEMethod, activation_of
from qmoe_plugin.vllm.loading import accounting, report
from qmoe_plugin.vllm.loading.guard import WeightGuard, on_every_rank
from qmoe_plugin.vllm.loading.install import install, signature_of
from qmoe_plugin.vllm.loading.reloading import check_same_formats, check_same_model, expert_formats
from qmoe_plugin.vllm.loading.slots import find_slots
from qmoe_plugin.vllm.loading.trace import Trace
from qmoe_plugin.vllm.loading.warm_up import warm_up
from qmoe_plugin.vllm.names import NAMES

logger = init_logger("vllm.qmoe")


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
        self.slots = find_slots(model.named_modules())
        self.experts = [
            m for m in model.modules() if isinstance(getattr(m, "quant_method", None), QmoeMoEMethod)
        ]
        self.guard: WeightGuard | None = None
        self._load_weights = model.load_weights

    def load(self, checkpoint: Checkpoint) -> None:
        """The first load. From then on, vLLM's reloads come to `reload`, and its own restoring is off."""
        destinations = self._plan(checkpoint)
        self._write(destinations)
        self._remember(destinations)
        # The target checks every token of a draft, whatever the draft's weights are.
        if self.model_config.runner_type != "draft":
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
                    checkpoint = open_new()
                    check_same_model(without_quantization(self._config), checkpoint.float_config)
                    destinations = self._plan(checkpoint)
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
        small = [*accounting.plain_parameters(self.model, self.slots).values(), *self.model.buffers()]
        saved = [(tensor.data, tensor.data.to("cpu", copy=True)) for tensor in small if not tensor.is_meta]
        try:
            yield
        except BaseException:
            with torch.inference_mode():
                for tensor, values in saved:
                    if not torch.equal(tensor.cpu(), values):
                        tensor.copy_(values)
            raise

    def _plan(self, checkpoint: Checkpoint) -> Destinations:
        options = settings.read_options(self.vllm_config)
        schemes = settings.choose_schemes(checkpoint, self.model_config.quantization, options)
        dtype = self.model_config.dtype
        builder = Builder(self.device, dtype, schemes, None if options.quantize_activations else False)

        experts = accounting.match_experts(self.experts, checkpoint.experts)
        trace = Trace(checkpoint, self.slots, dtype)
        with set_default_torch_dtype(dtype):
            trace.run(self._load_weights)
        accounting.check_nothing_missing(self.model, self.slots, trace)
        # A draft model takes only its own part of the target's checkpoint.
        if self.model_config is self.vllm_config.model_config:
            unused = checkpoint.experts.keys() - {stored.name for _, stored in experts}
            accounting.check_nothing_left(trace, unused, checkpoint.config, self.vllm_config)

        formats = {slot.name: slot.format(trace.matrices, builder) for slot in self.slots}
        for layer, stored in experts:
            formats |= {f"{layer.layer_name}.{k}": v for k, v in expert_formats(stored, builder).items()}
        return Destinations(checkpoint, builder, trace, experts, formats)

    def _write(self, destinations: Destinations) -> None:
        # Largest first: a float embedding is read while little else is in memory.
        for slot in sorted(self.slots, key=lambda slot: -slot.parameter.numel()):
            slot.fill(destinations.trace.matrices, destinations.builder)
        for layer, stored in destinations.experts:
            moe, places = layer.moe_config, layer.expert_map
            module = destinations.builder.experts(
                stored,
                activation_of(moe),
                layer.apply_router_weight_on_input,
                members=None if places is None else (places >= 0).nonzero()[:, 0].tolist(),
                rank=moe.tp_rank,
                ranks=moe.tp_size,
            )
            install(layer, module, stored.name)
        self._finish()

    def _finish(self) -> None:
        with set_default_torch_dtype(self.model_config.dtype):
            for module in self.model.modules():
                if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase):
                    method.process_weights_after_loading(module)
            finalize_model_weights(self.model, self.device)

    def _remember(self, destinations: Destinations) -> None:
        """Keep what the next checkpoint is held against."""
        self._config, self._formats = destinations.checkpoint.config, destinations.formats
        self._source = self.model_config.model, self.model_config.revision


class QmoeLoader(model_loader.DefaultModelLoader):
    """vLLM's default loader, except for models that ask for qmoe."""

    _weights: ModelWeights | None = None

    def _open(self, model_config: Any) -> Checkpoint:
        return open_checkpoint(model_config.model, model_config.revision, self.load_config.download_dir)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        if model_config.quantization not in NAMES:
            return super().load_model(vllm_config, model_config, prefix)
        settings.check_features(vllm_config)
        options, checkpoint = settings.read_options(vllm_config), self._open(model_config)
        schemes = settings.choose_schemes(checkpoint, model_config.quantization, options)
        device = torch.empty(0, device=self.load_config.device or vllm_config.device_config.device).device
        # Now, because parts of a model copy the config as they are built.
        settings.extend_compile_key(vllm_config, checkpoint.digest, schemes, default_backend(device))
        with set_default_torch_dtype(model_config.dtype), device:
            model = self.create_model(vllm_config, model_config, prefix)
        if vllm_config.lora_config is not None and model_config.runner_type != "draft":
            from qmoe_plugin.vllm.lora.manager import prepare_for_adapters

            prepare_for_adapters(model, vllm_config)

        self._weights = ModelWeights(model, vllm_config, model_config, device)
        with set_current_vllm_config(vllm_config):
            self._weights.load(checkpoint)
        settings.extend_compile_key(vllm_config, signature_of(model))
        warm_up(model, model_config.dtype)
        for line in report.describe(model, model_config.dtype):
            logger.info("qmoe: %s", line)
        model_loader.bind_model_loader(model, self)
        return model.eval()

    def reload_model(self, vllm_config: Any, model_config: Any, model: nn.Module, **kwargs: Any) -> None:
        if model_config.quantization not in NAMES:
            return super().reload_model(vllm_config, model_config, model, **kwargs)
        if self._weights is None:
            raise QmoeError("weights can be reloaded only through the loader that first loaded them")
        self._weights.model_config = model_config
        self._weights.reload(lambda: self._open(model_config))

    def on_sleep(self, level: int) -> None:
        if self._weights is not None and self._weights.guard is not None:
            self._weights.guard.on_sleep(level)


@functools.cache
def register_loader() -> None:
    """Stand in for the default loader, since a quantization config cannot choose a load format."""
    # vLLM warns that the formats already have a loader, which is as intended.
    quiet = logging.Filter("qmoe")
    model_loader.logger.addFilter(quiet)
    for load_format in settings.LOAD_FORMATS:
        model_loader.register_model_loader(load_format)(QmoeLoader)
    model_loader.logger.removeFilter(quiet)
