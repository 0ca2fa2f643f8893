"""LoRA adapters in the layouts that PEFT saves, and the float models with them merged."""

import copy
import json

import torch
from safetensors.torch import save_file

from tests.tiny.families import EXPERTS, FAMILIES, as_matrices

RANK, ALPHA = 4, 6


class Adapter:
    """Each method adds factors, and merges them into `self.model`, which is a copy."""

    def __init__(self, model, family, seed=0):
        self.model, self.family = copy.deepcopy(model).requires_grad_(False), FAMILIES[family]
        self.tensors, self.config = {}, dict(r=RANK, lora_alpha=ALPHA, target_modules=[])
        self._generator = torch.Generator().manual_seed(seed)

    def _factors(self, *shape, rank=RANK, writes_stream=False):
        *lead, height, width = shape
        a = torch.randn(*lead, rank, width, generator=self._generator) / width**0.5
        b = torch.randn(*lead, height, rank, generator=self._generator) * 0.3 / rank**0.5
        if writes_stream:
            b[..., :EXPERTS, :] = 0  # what the routers read
        return a.bfloat16().float(), b.bfloat16().float()

    def _add(self, module, a, b):
        self.tensors |= {
            f"base_model.model.{module}.lora_{n}.weight": x for n, x in zip("AB", (a, b), strict=True)
        }

    def linear(self, *endings):
        for name, module in self.model.named_modules():
            if name.endswith(endings) and hasattr(module, "weight"):
                a, b = self._factors(
                    *module.weight.shape, writes_stream=name.endswith(("o_proj", "down_proj"))
                )
                self._add(name, a, b)
                module.weight += ALPHA / RANK * b @ a
        return self

    def _experts(self):
        return [(name, module) for name, module in self.model.named_modules() if name.endswith(".experts")]

    def stacked(self, *parameters, swap=False, alpha=ALPHA):
        """`target_parameters`; by default, both. `alpha` is that of the first."""
        for name, module in self._experts():
            chosen = [
                key for key, x in module.named_parameters() if x.ndim == 3 and key in (parameters or [key])
            ]
            for depth, key in enumerate(chosen):
                matrices = as_matrices(self.family, key, module.get_parameter(key))
                a, b = self._factors(*matrices.shape, writes_stream=key == "down_proj")
                matrices += (ALPHA if depth else alpha) / RANK * b @ a
                a, b = (b.mT, a.mT) if swap else (a, b)
                wrapper = name + ".base_layer" * (len(chosen) - 1 - depth)
                self._add(wrapper, a.flatten(0, 1), b.permute(1, 2, 0).flatten(1))
            self.config["alpha_pattern"] = {f"experts.{chosen[0]}": alpha}
        return self

    def by_expert(self, roles=(0, 1, 2), numbers=range(EXPERTS)):
        """Modules of single experts, as transformers 4 had them. The roles are gate, up and down."""
        for name, module in self._experts():
            inward = (
                module.gate_up_proj.chunk(2, 1) if hasattr(module, "gate_up_proj") else (None, module.up_proj)
            )
            for role in roles:
                for number in numbers if (matrices := (*inward, module.down_proj)[role]) is not None else ():
                    a, b = self._factors(*matrices.shape[1:], writes_stream=role == 2)
                    matrices[number] += ALPHA / RANK * b @ a
                    self._add(f"{self.family.on_disk(name)}.{number}.{self.family.projections[role]}", a, b)
        return self

    def shared_outer(self):
        """vLLM's own layout, in which experts share the factors that face the hidden states."""
        for name, module in self._experts():
            stacks = *module.gate_up_proj.chunk(2, 1), module.down_proj
            for projection, matrices in zip(("w1", "w3", "w2"), stacks, strict=True):
                a, b = self._factors(*matrices.shape, writes_stream=projection == "w2")
                a, b = (a, b[:1]) if projection == "w2" else (a[:1], b)
                matrices += ALPHA / RANK * b @ a
                self._add(f"{name}.{projection}", a, b)
        return self

    def save(self, folder):
        folder.mkdir()
        save_file(
            {name: x.contiguous() for name, x in self.tensors.items()}, folder / "adapter_model.safetensors"
        )
        (folder / "adapter_config.json").write_text(json.dumps(self.config))
        return str(folder)
