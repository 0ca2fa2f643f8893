"""Stopping stock transformers where it would load what we write and give wrong results.

It alone reads `transformers_weights` in a config. If that names no weights file, it raises with the text.
"""

from qmoe_kernels.schemes import NVFP4, Element
from qmoe_plugin.checkpoint.config import WEIGHTS_KEY, Config
from qmoe_plugin.checkpoint.contents import Contents
from qmoe_plugin.checkpoint.roles import Role, role_of


def misreading(model: Contents) -> str | None:
    """What transformers 5.27 would do wrong with the model, if it would not refuse it."""
    family = str(model.config.get("model_type"))
    experts = {weight.scheme for part in model.projections() for weight in part.weights}
    if experts and model.is_quantized and family.startswith(("granitemoe", "gpt_oss")):
        return "give its experts random weights"
    if any(role_of(name) is Role.ROUTER and not x.scheme.is_float for name, x in model.weights.items()):
        return "give its routers random weights"
    if family.startswith("llama4"):  # Its experts become linear layers, which are read rightly.
        return None
    if NVFP4 in experts:
        return "drop its experts' tensor-wide scales"
    quantized = [scheme for scheme in experts if not scheme.is_float]
    if len(quantized) > 1 and any(scheme.element is not Element.E4M3 for scheme in quantized):
        return "unpack all its experts by one scheme"
    return None


def guard(model: Contents) -> Config:
    """What to add to the config."""
    fault = misreading(model)
    return (
        {WEIGHTS_KEY: f"Load this model with qmoe or vLLM, as transformers would {fault}."} if fault else {}
    )
