"""The model card of a converted checkpoint: what it is and how to run it, above the source's own text."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from huggingface_hub import ModelCardData

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import RECIPE_FILE, explained
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import write_text
from qmoe_plugin.checkpoint.writers.formats import WRITERS
from qmoe_plugin.checkpoint.writers.guard import misreading
from qmoe_plugin.convert.summary import weights_by_scheme
from qmoe_plugin.sizes import megabytes

if TYPE_CHECKING:
    from qmoe_plugin.evaluate.quality import Comparison, Quality

CARD = "README.md"
PLAIN_ROUNDING = "with `--no-search`"

_FRONT_MATTER = re.compile(r"\s*---\r?\n(.*?)\r?\n---[ \t]*(\r?\n|$)", re.DOTALL)
_END = "<!-- The card of the source model follows. -->\n"
_QUALITY = "| Quality | "
_OF_THE_SOURCE = ("model-index", "eval_results", "library_name", "quantized_by", "new_version")
"""Metadata that is not true of a conversion."""


def as_text(name: str) -> str:
    """HTML code that shows a name as it is, in Markdown and in a table's cell."""
    shown = name if name.isprintable() else ascii(name)
    return "<code>" + re.sub(r"[^A-Za-z0-9 ,/-]", lambda match: f"&#{ord(match[0])};", shown) + "</code>"


def card_text(
    writer: Writer, nbytes: int, source: Path, hub_id: str | None, method: str | None, title: str = ""
) -> str:
    """`nbytes` is the size of the tensors. `method` says how they were rounded, if by a recipe.

    The base model is named `title`, or else by its `hub_id` or its folder, `source`.
    """
    path = source / CARD
    metadata, text = _split(path.read_bytes().decode("utf-8-sig", "replace") if path.is_file() else "")
    counts, name = weights_by_scheme(writer), as_text(title or hub_id or source.resolve().name)
    bits = 8 * nbytes / writer.contents.parameter_count
    facts = {
        "Format": writer.name,
        "Schemes": ", ".join(f"`{x}` {count / sum(counts.values()):.1%}" for x, count in counts.items()),
        "Recipe": f"[{RECIPE_FILE}]({RECIPE_FILE}), {method}" if method else "The source's schemes",
        "Size of the weights": f"{megabytes(nbytes)}, {bits:.2f} bits each",
        "Quality": "Not measured",
        "Read by": _readers(writer),
    }
    lines = [
        "---",
        yaml.safe_dump(_metadata(metadata, writer, hub_id), sort_keys=False, allow_unicode=True) + "---\n",
        f"# {name}, quantized with qmoe\n",
        f"| Base model | {name} |\n|---|---|",
        *(f"| {key} | {value} |" for key, value in facts.items()),
        "\nTo serve it, with MODEL as this folder or its id on the hub:\n",
        "```\nvllm serve MODEL --quantization qmoe\n```\n",
        'In PyTorch, call `qmoe_plugin.from_pretrained("MODEL")`.',
    ]
    return "\n".join([*lines, "", _END]) + text.split(_END, 1)[-1]


def check_card(folder: Path) -> None:
    """Refuse a folder whose card has no place for figures."""
    text = (folder / CARD).read_bytes().decode(errors="replace") if (folder / CARD).is_file() else ""
    if _END not in text or f"\n{_QUALITY}" not in text.partition(_END)[0]:
        raise QmoeError(f"--card needs a folder with the {CARD} that `qmoe convert` wrote, found {folder}")


def record_quality(folder: Path, comparison: "Comparison", model: "Quality") -> None:
    """Put a model's figures into a card that has passed `check_card`. Of a path, only the end is shown."""
    base = comparison.models[0]
    name = as_text(Path(base.model).resolve().name)
    figures = (
        f"KL divergence {model.kl_divergence:.3g}, top-1 agreement {model.top1_agreement:.1%} and perplexity "
        f"{model.perplexity:,.2f}, where {name} has {base.perplexity:,.2f}, on "
        f"{comparison.tokens:,} tokens of {as_text(Path(comparison.text).name)}"
    )
    text = (folder / CARD).read_bytes().decode(errors="replace")
    row = f"{_QUALITY}{figures} |"
    write_text(folder / CARD, re.sub(f"(?m)^{re.escape(_QUALITY)}.*", lambda _: row, text, count=1))


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Front matter that the hub would refuse, or that aliases could make huge, stays in the text."""
    if match := _FRONT_MATTER.match(card):
        with suppress(QmoeError), explained("the front matter"):
            if not any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(match[1], yaml.SafeLoader)):
                found = yaml.safe_load(match[1]) or {}
                kept = {key: value for key, value in found.items() if key not in _OF_THE_SOURCE}
                ModelCardData(**kept)
                return kept, card[match.end() :]
    return {}, card


def _metadata(source: Mapping[str, Any], writer: Writer, hub_id: str | None) -> dict[str, Any]:
    metadata, tags = dict(source), source.get("tags")
    if metadata.get("base_model_relation") != "quantized":  # Its base is then not this model's.
        metadata = {key: value for key, value in metadata.items() if not key.startswith("base_model")}
        metadata |= {"base_model": hub_id, "base_model_relation": "quantized"} if hub_id else {}
    kept = [tag for tag in tags if tag not in (*WRITERS, "qmoe")] if isinstance(tags, list) else []
    return metadata | {"tags": [*kept, "qmoe", writer.name]}


def _readers(writer: Writer) -> str:
    others = {
        "mlx": "mlx-lm, if it has the family",
        "fp8": "engines that read the fp8 format",
        "compressed-tensors": "engines that read compressed-tensors and have kernels for these schemes",
    }
    but = ", but not stock transformers" if misreading(writer.contents) else ""
    return f"qmoe, in vLLM and PyTorch; {others[writer.name]}{but}"
