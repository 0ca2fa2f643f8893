"""Finding a place in the model for each of an adapter's modules. vLLM passes over those that have none."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import PackedLoRALayerWeights
from vllm.lora.utils import parse_fine_tuned_lora_name

from qmoe_kernels import QmoeError
from qmoe_plugin.vllm.lora.experts import AdaptedExperts
from qmoe_plugin.vllm.lora.layouts import Layout

_EXPERTS = re.compile(r"(.*\.experts)(\..*|)")
_LAYER = re.compile(r".*?\.\d+\.")


def _layer_of(name: str) -> str:
    """Such as `model.layers.3.`, or nothing."""
    return found[0] if (found := _LAYER.match(name)) else ""


def _same_layer(served: str, adapted: str) -> bool:
    """An adapter that was trained on a language model alone lacks the prefix of the model around it."""
    return bool(layer := _layer_of(adapted)) and f".{_layer_of(served)}".endswith(
        "." + layer.removeprefix("model.")
    )


class Places:
    """Those that one rank's manager has. `experts` are by the names under which it holds them."""

    def __init__(self, manager: Any, experts: Mapping[str, tuple[AdaptedExperts, Layout]]) -> None:
        self._experts, self._strict = experts, manager.lora_config.target_modules is None
        self._modules = {name for name, _ in manager.model.named_modules(remove_duplicate=False)}
        reorders = (getattr(part, "permute_qk_weight_for_rotary", None) for part in manager.model.modules())
        self._reorder = next(filter(None, reorders), None)
        self._known: dict[str, set[str]] = defaultdict(set)
        for name in manager.modules:
            self._known[_layer_of(name)] |= {name, *manager.packed_modules.get(name, ())}

    def model_class(self) -> type:
        """A `LoRAModel` whose modules are in these places once it is read."""

        def from_lora_tensors(_: type, **arguments: Any) -> Any:
            adapter = LoRAModel.from_lora_tensors(**arguments)
            self._place_experts(adapter.loras, **arguments)
            self._place_others(adapter.loras)
            self._reorder_rows(adapter.loras)
            return adapter

        return type("LoRAModel", (LoRAModel,), {"from_lora_tensors": classmethod(from_lora_tensors)})

    def _place_experts(
        self, loras: dict[str, Any], tensors: Any, peft_helper: Any, weights_mapper: Any = None, **_: Any
    ) -> None:
        layers: dict[str, dict[str, Any]] = defaultdict(dict)
        for name, module in loras.items():
            if found := _EXPERTS.fullmatch(name):
                layers[found[1]][found[2]] = module
        # The config's patterns are for PEFT's own names, of parameters that the file does not name.
        originals = {
            parse_fine_tuned_lora_name(key, weights_mapper)[0]: parse_fine_tuned_lora_name(key)[0]
            for key in tensors
            if key.endswith((".experts.lora_A.weight", ".experts.base_layer.lora_A.weight"))
        }
        for name, modules in layers.items():
            places = [place for place in self._experts if _same_layer(place, name)]
            if len(places) > 1:
                places = [place for place in places if place.startswith(f"{name}.")]
            if len(places) != 1 or places[0] in loras:
                continue

            def scaling(ending: str, parameter: str, name: str = name) -> float:
                holder = originals.get(name + ending, name).removesuffix(".base_layer")
                return peft_helper.get_rank_and_scaling(f"{holder}.{parameter}")[1]

            layer, layout = self._experts[places[0]]
            if unknown := modules.keys() - set(layout.endings):
                raise QmoeError(f"the model has no place for the adapter's {name}{min(unknown)}")
            a, b = layer.shares_of(layout.read(name, modules, scaling, layer.rank))
            for ending in modules:
                del loras[name + ending]
            loras[places[0]] = PackedLoRALayerWeights(places[0], layer.rank, [1] * len(a), a, b, [1] * len(a))

    def _place_others(self, loras: dict[str, Any]) -> None:
        """transformers has renamed some blocks, such as Mixtral's `block_sparse_moe`, and vLLM has not."""
        for name in list(loras):
            known = self._known.get(layer) if (layer := _layer_of(name)) else None
            if known is None or name in known:
                continue
            block, _, rest = name.removeprefix(layer).partition(".")
            alike = [other for other in known if other.removeprefix(layer).partition(".")[2] == rest]
            if layer + block not in self._modules and len(alike) == 1 and alike[0] not in loras:
                loras[alike[0]] = loras.pop(name)
            elif self._strict:
                raise QmoeError(
                    f"vLLM's model has no place for the adapter's {name}; to serve the adapter without it, "
                    "list the other modules in --lora-target-modules"
                )

    def _reorder_rows(self, loras: dict[str, Any]) -> None:
        """vLLM reorders the rows of Llama 4's q and k as it loads them, but not those of their adapters."""
        for name, module in loras.items():
            if self._reorder and not module.is_packed and "vision" not in name:
                module.lora_b = self._reorder(f"{name}.weight", module.lora_b)[1]
