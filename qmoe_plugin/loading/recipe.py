"""Recipes: which weight gets which scheme."""

import difflib
import fnmatch
import functools
import hashlib
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, NoReturn

import yaml

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.schemes import FLOAT, Element, Scheme, Shift, affine, get_scheme
from qmoe_plugin.checkpoint.config import explained
from qmoe_plugin.checkpoint.roles import Role, role_of
from qmoe_plugin.checkpoint.stored import StoredWeight

MAX_RECIPE_BYTES = 256_000
MAX_PATTERN_LENGTH = 256

SHIPPED = {path.stem: path for path in sorted(Path(__file__).with_name("recipes").glob("*.yaml"))}

_KEPT_IN_FLOAT = (Role.ROUTER, Role.OTHER)

Modules = Mapping[str, Sequence[StoredWeight]]


@dataclass(frozen=True)
class Recipe:
    """Schemes for a model's weight matrices.

    Attributes:
        default: for the projections of attention, MLPs and experts.
        embeddings: for the token embedding and the output head. Unless `default` is `float`, `None`
            means 8-bit integers: they lose far more than other weights at fewer bits.
        modules: glob pattern -> scheme. A pattern matches a module or one of its parents, and the first
            match wins. Routers and whatever is not a linear layer stay in float, unless a pattern
            matches nothing else. A pattern that matches no module may match single experts.
    """

    default: Scheme
    embeddings: Scheme | None = None
    modules: Mapping[str, Scheme] = field(default_factory=dict)

    def to_yaml(self) -> str:
        fields = {
            "default": self.default.name,
            "embeddings": self.embeddings and self.embeddings.name,
            "modules": {pattern: scheme.name for pattern, scheme in self.modules.items()},
        }
        return yaml.safe_dump({key: value for key, value in fields.items() if value}, sort_keys=False)

    @property
    def digest(self) -> str:
        """Equal for recipes that say the same, however their files are spelled."""
        return hashlib.sha256(self.to_yaml().encode()).hexdigest()[:16]

    def resolve(self, modules: Modules) -> dict[str, Scheme]:
        """The scheme of each module. Pass all of a model's: a pattern with no effect is an error.

        A layer's routed experts count as `<block>.experts.gate_proj`, `up_proj` and `down_proj`. Single
        experts that a pattern takes are there too, under their own names; see `scheme_in`.
        """
        wide = _widened(self.default)
        general = {name: wide if role_of(name) is Role.EMBEDDING else FLOAT for name in modules}
        return general | self.stated(modules)

    def stated(self, modules: Modules) -> dict[str, Scheme]:
        """`resolve`, without the modules that the recipe leaves to the general rules."""
        by_role = {Role.PROJECTION: self.default, Role.EMBEDDING: self.embeddings}
        general = {name: scheme for name in modules if (scheme := by_role.get(role_of(name)))}
        return general | self.matched(modules)

    def matched(self, modules: Modules) -> dict[str, Scheme]:
        """`resolve`, for only what a pattern takes."""
        homes = {x.name: name for name, weights in modules.items() for x in weights if x.name != name}
        chosen: dict[str, Scheme] = {}
        whole, single = sorted(modules), sorted(homes)
        for pattern, scheme in self.modules.items():
            matched = _matches(pattern, whole) or _matches(pattern, single) or _refuse(pattern, modules)
            if not scheme.is_float:
                matched = [name for name in matched if role_of(name) not in _KEPT_IN_FLOAT] or matched
            if not (
                free := [name for name in matched if name not in chosen and homes.get(name) not in chosen]
            ):
                raise QmoeError(
                    f"the recipe's pattern {pattern!r} has no effect: earlier patterns take every module "
                    f"that it matches, such as {matched[0]}. The first match wins, so move it up"
                )
            chosen |= dict.fromkeys(free, scheme)
        return chosen


def scheme_in(schemes: Mapping[str, Scheme], module: str, weight: StoredWeight) -> Scheme | None:
    """What a recipe's `schemes` give one matrix of a module. A single expert's entry comes first."""
    return schemes.get(weight.name) or schemes.get(module)


def _widened(scheme: Scheme) -> Scheme:
    if scheme.element is Element.UINT:
        return affine(8, scheme.block_k, scheme.shift)
    return scheme if scheme.is_float else affine(8, 64, Shift.SYMMETRIC)


def _matches(pattern: str, names: list[str]) -> list[str]:
    """`names` are sorted, so that only those that begin as the pattern does are tried."""
    start = re.split(r"[*?[]", pattern)[0]
    first, last = (
        side(names, start, key=lambda name: name[: len(start)]) for side in (bisect_left, bisect_right)
    )
    rule = re.compile(f"{fnmatch.translate(pattern)}|{fnmatch.translate(pattern + '.*')}")
    return list(filter(rule.match, names[first:last]))


def _refuse(pattern: str, names: Iterable[str]) -> NoReturn:
    kinds = sorted({re.sub(r"\.\d+\.", ".*.", name) for name in names})
    nearest = difflib.get_close_matches(pattern, kinds, n=8, cutoff=0)
    raise QmoeError(
        f"the recipe's pattern {pattern!r} matches no weight. Patterns are globs over whole names; "
        f"this model has {', '.join(nearest)}"
    )


@functools.cache
def _recipe_file() -> Any:
    """The fields of a recipe file. Made late, since a scheme's name needs no pydantic."""
    import pydantic

    SchemeName = Annotated[str, pydantic.AfterValidator(lambda name: get_scheme(name.strip().lower()).name)]
    Pattern = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=MAX_PATTERN_LENGTH)]

    class RecipeFile(pydantic.BaseModel, extra="forbid"):
        default: SchemeName
        embeddings: SchemeName | None = None
        modules: dict[Pattern, SchemeName] | None = None

    return RecipeFile


class _UniqueKeyLoader(yaml.SafeLoader):
    """YAML forbids a repeated key, but PyYAML silently keeps the last."""

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        """Merging with `<<` can double a file's size with every line."""
        for key, _ in node.value:
            if key.value == "<<":
                raise yaml.MarkedYAMLError(None, None, "a recipe cannot merge with <<", key.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if (name := key.value.strip()) in seen:
                raise yaml.MarkedYAMLError(None, None, f"the key {name!r} appears twice", key.start_mark)
            seen.add(name)
        return mapping


def _explain(error: Mapping[str, Any]) -> str:
    where = ": ".join(f"{part!s:.80}" for part in error["loc"])
    if error["type"] == "extra_forbidden":
        return f"unknown key {where!r} (the keys are {', '.join(_recipe_file().model_fields)})"
    if error["type"] == "missing":
        return f"the key {where!r} is missing"
    if error["type"] == "model_type":
        return "expected keys and values, as in `default: int4-g64`"
    return f"{where}: {error['msg'].removeprefix('Value error, ')}"


def _read(path: Path) -> Recipe:
    import pydantic

    with path.open("rb") as stream:
        text = stream.read(MAX_RECIPE_BYTES + 1)
    if len(text) > MAX_RECIPE_BYTES:
        raise QmoeError(f"the recipe {path} is larger than the limit of {MAX_RECIPE_BYTES:,} bytes")
    try:
        with explained(f"the recipe {path} is not valid YAML"):
            content = yaml.load(text, _UniqueKeyLoader)
        parsed = _recipe_file().model_validate(content)
    except QmoeError as error:
        hint = "; put quotes around a pattern that starts with *" if "alias" in str(error) else ""
        raise QmoeError(f"{error}{hint}") from None
    except pydantic.ValidationError as error:
        raise QmoeError(f"in the recipe {path}: {'; '.join(map(_explain, error.errors()[:6]))}") from None
    return Recipe(
        get_scheme(parsed.default),
        get_scheme(parsed.embeddings) if parsed.embeddings else None,
        {pattern: get_scheme(name) for pattern, name in (parsed.modules or {}).items()},
    )


def load_recipe(recipe: Recipe | Scheme | str | os.PathLike[str]) -> Recipe:
    """A recipe from a scheme, the name of a scheme or of a shipped recipe, or the path of a YAML file."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, Scheme):
        return Recipe(recipe)
    if isinstance(recipe, str) and re.fullmatch(r"[\w-]*", recipe):
        try:
            return Recipe(get_scheme(recipe.lower()))
        except QmoeError as error:
            if not os.path.isfile(recipe):
                if recipe.lower() not in SHIPPED:
                    raise QmoeError(f"{error}. The shipped recipes are {', '.join(SHIPPED)}") from None
                recipe = SHIPPED[recipe.lower()]
    if not isinstance(recipe, str | os.PathLike):
        raise QmoeError(f"a recipe is a scheme or the path of a YAML file, found {type(recipe).__name__}")
    path = Path(recipe).expanduser()
    if not os.path.exists(path) or path.is_dir():
        raise QmoeError(f"there is no recipe file {path}; give a YAML file or a scheme such as int4-g64")
    return _read(path)
