"""The files that go with a model's weights: its tokenizer, templates, code, licence and anything else."""

import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint
from qmoe_plugin.checkpoint.config import CONFIG, RECIPE_FILE, SIDE_FILES, read_json
from qmoe_plugin.checkpoint.folder import INDEX, allowed_roots
from qmoe_plugin.checkpoint.hub import HubRepository
from qmoe_plugin.checkpoint.raw import Stamp, check_unchanged, stamp_of
from qmoe_plugin.checkpoint.writers.files import whole_file

_OTHER_WEIGHTS = re.compile(
    r"""
    ( (pytorch_|tf_|flax_)?model([-.][^/]*)? | consolidated[^/]* | extra(-\d+-of-\d+)?
    | (original|metal|onnx|openvino|coreml)/.* )
    \.(safetensors|bin|pth?|ckpt|h5|msgpack|onnx(_data\w*)?)(\.index(\.\w+)?\.json)?
    | .*\.gguf
    """,
    re.VERBOSE,
)
"""The same model in another form. Weights elsewhere, as in `2_Dense/`, are another part of it."""


@dataclass
class Companions:
    """The files to copy, by their names in `folder`, and the names that are `left`, with the reason."""

    folder: Path
    files: dict[str, Stamp] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return sum((self.folder / name).stat().st_size for name in self.files)

    @property
    def notes(self) -> list[str]:
        return [
            f"not copied, {reason}: {', '.join(name for name in self.left if self.left[name] == reason)}"
            for reason in dict.fromkeys(self.left.values())
        ]

    def copy_to(self, out: Path) -> None:
        for name, stamp in self.files.items():
            (out / name).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(out / name) as draft:
                shutil.copyfile(self.folder / name, draft)
                check_unchanged(self.folder / name, stamp, stamp_of(self.folder / name))


def find_companions(checkpoint: Checkpoint, hub_id: str | None, outputs: Collection[Path]) -> Companions:
    """Every file but the weights and what describes them. `outputs` are folders that may lie among them."""
    assert checkpoint.folder is not None
    folder, found = checkpoint.folder, Companions(checkpoint.folder)
    replaced = {tensor.file for tensor in checkpoint.raw.values()}
    replaced |= {folder / name for name in (CONFIG, INDEX, *SIDE_FILES)}
    roots, outputs = allowed_roots(folder.resolve()), {path.resolve() for path in outputs}

    def is_wanted(name: str) -> bool:
        if folder / name in replaced:
            return False
        if hidden := re.match(r"(.*?/)??\.[^/]*", name):
            found.left[hidden[0]] = "as they are hidden"
        elif name == RECIPE_FILE or _OTHER_WEIGHTS.fullmatch(name):
            found.left[name] = "as they belong to the old weights"
        else:
            return True
        return False

    def files_under(parent: Path) -> Iterator[Path]:
        for path in sorted(parent.iterdir()):
            if not is_wanted(name := str(path.relative_to(folder))) or path.resolve() in outputs:
                continue
            if not path.is_dir():
                yield path
            elif path.is_symlink():
                found.left[name] = "as they are links to folders"
            elif _model_type(path) == checkpoint.config.get("model_type", ""):
                found.left[name] = "as they hold other versions of the model"
            else:
                yield from files_under(path)

    if hub_id:
        try:
            HubRepository(hub_id, folder.name, None).download_where(is_wanted)
        except QmoeError:
            found.left["whatever the cache lacks"] = "as the hub could not be reached"
    for path in files_under(folder):
        if not path.is_file() or not any(path.resolve().is_relative_to(root) for root in roots):
            raise QmoeError(
                f"{path} links to {path.resolve()}, which is no file inside the checkpoint's folder; "
                "put a copy in its place, or remove it"
            )
        found.files[str(path.relative_to(folder))] = stamp_of(path)
    return found


def _model_type(folder: Path) -> object:
    with suppress(QmoeError):
        return read_json(folder / CONFIG).get("model_type")
    return None
