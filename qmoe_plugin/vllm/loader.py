"""The model loader: checkpoint -> this rank's packed weights, one layer at a time, on every platform."""

import functools
import logging
from collections.abc import Iterable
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
from qmoe_kernels.backend import default_backend
from qmoe_plugin.checkpoint import Checkpoint, checkpoint_from_tensors, open_checkpoint
from qmoe_plugin.convert.build import Builder
from qmoe_plugin.vllm import accounting, report, settings
from qmoe_plugin.vllm.config import NAMES
from qmoe_plugin.vllm.experts import QmoeMoEMethod, activation_of
from qmoe_plugin.vllm.install import install, layout_of
from qmoe_plugin.vllm.slots import find_slots
from qmoe_plugin.vllm.trace import Trace
from qmoe_plugin.vllm.warm_up import warm_up

logger = init_logger("vllm.qmoe")


class ModelWeights:
    """Loads checkpoints into one model: the first, and any that replace it while the engine runs."""

    def __init__(self, model: Any, vllm_config: Any, model_config: Any, device: torch.device) -> None:
        self.model, self.vllm_config, self.model_config, self.device = (
            model,
            vllm_config,
            model_config,
            device,
        )
        self.slots = find_slots(model.named_modules())
        self.experts = [
            m for m in model.modules() if isinstance(getattr(m, "quant_method", None), QmoeMoEMethod)
        ]
        self._load_weights = model.load_weights

    def load(self, checkpoint: Checkpoint) -> set[str]:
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
            accounting.check_nothing_left(trace, unused, self.vllm_config)

        # Largest first: a float embedding is read while little else is in memory.
        for slot in sorted(self.slots, key=lambda slot: -slot.parameter.numel()):
            slot.fill(trace.matrices, builder)
        for layer, stored in experts:
            moe, places = layer.moe_config, layer.expert_map
            module = builder.experts(
                stored,
                activation_of(moe),
                layer.apply_router_weight_on_input,
                members=None if places is None else (places >= 0).nonzero()[:, 0].tolist(),
                rank=moe.tp_rank,
                ranks=moe.tp_size,
            )
            install(layer, module, stored.name)
        self._finish()
        return trace.reported

    def _finish(self) -> None:
        with set_default_torch_dtype(self.model_config.dtype):
            for module in self.model.modules():
                if isinstance(method := getattr(module, "quant_method", None), QuantizeMethodBase):
                    method.process_weights_after_loading(module)
            finalize_model_weights(self.model, self.device)

    def take_over_reloading(self, config: dict[str, Any]) -> None:
        """Tensors that vLLM streams into the running model come here too, and its own restoring is off."""

        def load_weights(weights: Iterable[tuple[str, Tensor]]) -> set[str]:
            tensors = {name: tensor.to("cpu", copy=True) for name, tensor in weights}
            with set_current_vllm_config(self.vllm_config):
                return self.load(checkpoint_from_tensors(config, tensors))

        self.model.load_weights = load_weights
        for module in self.model.modules():
            module._skip_layerwise_reload = True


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

        self._weights = ModelWeights(model, vllm_config, model_config, device)
        with set_current_vllm_config(vllm_config):
            self._weights.load(checkpoint)
        self._weights.take_over_reloading(checkpoint.config)
        settings.extend_compile_key(vllm_config, layout_of(model))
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
        with set_current_vllm_config(vllm_config):
            self._weights.load(self._open(model_config))


@functools.cache
def register_loader() -> None:
    """Stand in for the default loader, since a quantization config cannot choose a load format."""
    # vLLM warns that the formats already have a loader, which is as intended.
    quiet = logging.Filter("qmoe")
    model_loader.logger.addFilter(quiet)
    for load_format in settings.LOAD_FORMATS:
        model_loader.register_model_loader(load_format)(QmoeLoader)
    model_loader.logger.removeFilter(quiet)
