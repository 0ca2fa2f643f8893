"""The host platform: vLLM's stock wheel on a machine without a GPU.

That wheel has the Python of vLLM's CPU model runner but none of its compiled ops. This package supplies them.
"""

from collections.abc import Callable


def detect() -> str | None:
    """vLLM's platform hook. It names our platform only where vLLM would otherwise find none."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    if any(map(_claims_machine, builtin_platform_plugins.values())):
        return None
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()
    if any(_claims_machine(plugin) for plugin in plugins if plugin is not detect):
        return None
    return "qmoe_plugin.vllm.host.platform.HostPlatform"


def _claims_machine(probe: Callable[[], str | None]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM reports a failing probe itself, and counts it as no claim.
        return False
