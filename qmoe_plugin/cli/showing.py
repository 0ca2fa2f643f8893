"""What several commands print: names, commands to run next, and whether a model fits."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from qmoe_plugin.sizes import megabytes

if TYPE_CHECKING:
    from qmoe_plugin.evaluate.footprint import Fit, Footprint


def printable(text: str) -> str:
    """Names come from the checkpoint, so they must not steer the terminal."""
    return text if text.isprintable() else ascii(text)


def argument(name: str | Path) -> str:
    """A path or hub id as one word of a shell's command, which no program takes for an option."""
    text = os.path.expanduser(name)
    text = f"./{text}" if text.startswith("-") else text
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(f"\\x{byte:02x}" for byte in os.fsencode(text)) + "'"


def needs(footprint: "Footprint") -> str:
    active, cached = footprint.active_parameters, footprint.kv_bytes_per_token
    return (
        f"For each token: {f'{active:,}' if active else 'an unknown number of'} active parameters, "
        f"{f'{cached:,}' if cached else 'an unknown number of'} bytes of KV cache"
    )


def rate(tokens_per_second: float) -> str:
    """To two digits, which is as much as a forecast knows."""
    return f"{float(f'{tokens_per_second:.2g}'):,g}"


def verdict(footprint: "Footprint", fit: "Fit", tokens_per_second: float | None) -> str:
    memory = f"this machine's {megabytes(footprint.memory)} ({footprint.device})"
    if not fit.fits:
        return f"It does not fit in {memory}"
    room = f", with room to cache {fit.kv_tokens:,} tokens" if fit.kv_tokens else ""
    speed = f", and would decode about {rate(tokens_per_second)} tokens a second" if tokens_per_second else ""
    return f"It fits in {memory}{room}{speed}"
