"""The files that go with a model's weights: its tokenizer, chat templates, code, card and licence."""

import shutil
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import SIDE_FILES
from qmoe_plugin.checkpoint.folder import allowed_roots
from qmoe_plugin.checkpoint.writers.files import whole_file

RECIPE_FILE = "qmoe-recipe.yaml"

_PATTERNS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py", "*.md", "LICENSE*", "NOTICE*")
_NESTED_PATTERNS = ("additional_chat_templates/*.jinja",)


def companion_files(folder: Path) -> list[Path]:
    """Relative to `folder`. Whatever describes the source's weights is left out."""
    found = {path for pattern in (*_PATTERNS, *_NESTED_PATTERNS) for path in folder.glob(pattern)}
    kept, roots = [], allowed_roots(folder.resolve())
    for path in sorted(found):
        describes_weights = path.name in ("config.json", *SIDE_FILES) or path.name.endswith(".index.json")
        if describes_weights or path.name.startswith(".") or path.is_dir():
            continue
        if not path.is_file() or not any(path.resolve().is_relative_to(root) for root in roots):
            raise QmoeError(
                f"{path} links to {path.resolve()}, which is missing or outside the checkpoint's folder; "
                "put a copy in its place, or remove it"
            )
        kept.append(path.relative_to(folder))
    return kept


def copy_companions(source: Path, files: list[Path], folder: Path) -> None:
    for path in files:
        (folder / path).parent.mkdir(exist_ok=True)
        with whole_file(folder / path) as draft:
            shutil.copyfile(source / path, draft)
