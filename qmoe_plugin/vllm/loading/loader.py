"""The model loader that vLLM calls, for targets and drafts."""

import functools
import logging
from contextlib import suppress
from typing import Any, ClassVar

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.offloader import set_offloader
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.utils.torch_utils import set_default_torch_dtype

from qmoe_kernels import QmoeError
from qmoe_kernels.backends import default_backend
from qmoe_plugin.checkpoint import (
    Checkpoint,
    StoredWeight,
    open_checkpoint,
)
from qmoe_plugin.checkpoint.config import CONFIG
from qmoe_plugin.vllm import settings
from qmoe_plugin.vllm.kv_scales import describe_head_scales
from qmoe_plugin.vllm.loading import drafts, report
from qmoe_plugin.vllm.loading.dummy import DUMMY
from qmoe_plugin.vllm.loading.install import signature_of
from qmoe_plugin.vllm.loading.warm_up import warm_up
from qmoe_plugin.vllm.loading.weights import ModelWeights
from qmoe_plugin.vllm.names import NAMES
from qmoe_plugin.vllm.traffic import Reporter

logger = init_logger("vllm.qmoe")


class QmoeLoader(model_loader.DefaultModelLoader):
    """vLLM's default loader, except for models that ask for qmoe."""

    _weights: ModelWeights | None = None
    _target_tables: ClassVar[dict[str, StoredWeight]] = {}
    """What the embedding and head of this process's target were read from, until its draft has loaded."""

    def _open(self, model_config: Any) -> Checkpoint:
        return open_checkpoint(model_config.model, model_config.revision, self.load_config.download_dir)

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> nn.Module:
        is_draft, target = model_config.runner_type == "draft", vllm_config.model_config
        if is_draft and target.quantization in NAMES and self._follows_target(model_config, target):
            model_config.quantization = target.quantization
        if model_config.quantization in NAMES:
            model, tables = self._load(vllm_config, model_config, prefix)
        else:
            if target.quantization in NAMES:
                vllm_config = drafts.with_own_quantization(vllm_config, model_config)
            model, tables = self._stock().load_model(vllm_config, model_config, prefix), {}
        if is_draft:
            drafts.disown_copies(model, self._target_tables, tables)
        self._target_tables.clear()
        if not is_draft and vllm_config.speculative_config is not None:
            for layer, stored in tables.items():
                self._target_tables.setdefault(drafts.flag_of(layer), stored)
        return model

    def _follows_target(self, draft: Any, target: Any) -> bool:
        """Unasked, qmoe serves a draft that is in the target's checkpoint, or is a MoE that it can read."""
        if draft.quantization in NAMES or not (draft.is_moe or draft.model == target.model):
            return False
        with suppress(QmoeError):
            return self.load_config.load_format == DUMMY or bool(self._open(draft))
        return False

    def _stock(self) -> Any:
        is_dummy = self.load_config.load_format == DUMMY
        return DummyModelLoader(self.load_config) if is_dummy else super()

    def _load(
        self, vllm_config: Any, model_config: Any, prefix: str
    ) -> tuple[nn.Module, dict[nn.Module, StoredWeight]]:
        settings.check_features(vllm_config)
        options = settings.read_options(vllm_config)
        device = torch.empty(0, device=self.load_config.device or vllm_config.device_config.device).device
        checkpoint = None if self.load_config.load_format == DUMMY else self._open(model_config)
        facts: object = DUMMY, settings.named_recipe(model_config.quantization, options)
        if checkpoint is not None:
            facts = checkpoint.digest, settings.choose_schemes(checkpoint, model_config, vllm_config)
            describe_head_scales(checkpoint, vllm_config, model_config)
        # Now, because parts of a model copy the config as they are built.
        settings.extend_compile_key(vllm_config, facts, default_backend(device))
        # vLLM's offloader would take the few floats that exist before loading, and none of our weights.
        set_offloader(None)
        logging.getLogger("qmoe").parent = logging.getLogger("vllm")
        with set_default_torch_dtype(model_config.dtype), device:
            model = self.create_model(vllm_config, model_config, prefix)
        if vllm_config.lora_config is not None and model_config.runner_type != "draft":
            from qmoe_plugin.vllm.lora.manager import prepare_for_adapters

            prepare_for_adapters(model, vllm_config)

        self._weights, tables = ModelWeights(model, vllm_config, model_config, device), {}
        with set_current_vllm_config(vllm_config):
            if checkpoint is None:
                self._weights.load_dummy(
                    get_hf_file_to_dict(CONFIG, model_config.model, model_config.revision) or {}
                )
            else:
                tables = self._weights.load(checkpoint)
        settings.extend_compile_key(vllm_config, signature_of(model))
        warm_up(model, model_config.dtype)
        cache = None if self._weights.offload is None else self._weights.offload.cache
        if cache is not None:
            cache.count_from_now()
            Reporter(cache, model, vllm_config)
        for line in report.describe(model, model_config.dtype, cache.nbytes if cache else 0):
            logger.info("qmoe: %s", line)
        model_loader.bind_model_loader(model, self)
        return model.eval(), tables

    def reload_model(self, vllm_config: Any, model_config: Any, model: nn.Module, **kwargs: Any) -> None:
        if (weights := ModelWeights.of(model)) is None:
            return self._stock().reload_model(vllm_config, model_config, model, **kwargs)
        weights.model_config = model_config
        weights.reload(lambda: self._open(model_config))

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
