"""Checking a producer's quantization settings. A bad value gets an error of one line."""

import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint.config import Config

Settings = TypeVar("Settings", bound=BaseModel)
Meaning = TypeVar("Meaning")

MAX_BLOCK = 65536
BlockSize = Annotated[int, Field(ge=1, le=MAX_BLOCK)]
GroupSize = Annotated[int, Field(ge=-1, le=MAX_BLOCK)]
"""-1 and 0 mean a whole row."""

# One producer writes several dialects, so these hold for all.
_UNSUPPORTED = {
    "rotation": "rotations",  # GPTQModel
    "transform_config": "rotations",  # llm-compressor
    "rotation_config": "rotations",  # AutoRound
    "spinquant_config": "rotations",
    "adapter": "low-rank corrections",  # GPTQModel
    "weight_scale_encoding": "specially encoded scales",  # ModelOpt
}


def refuse_unsupported(settings: Config) -> None:
    """Refuse the keys under which tensors of the usual shapes mean something else."""
    for key, meaning in _UNSUPPORTED.items():
        if settings.get(key):
            raise QmoeError(f"`{key}` declares {meaning}, which are not supported")


def parse_settings(model: type[Settings], settings: object) -> Settings:
    try:
        return model.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        place = " ".join(".".join(map(str, problem["loc"])).split())
        found = "" if problem["type"] == "missing" else f", found {reprlib.repr(problem['input'])}"
        raise QmoeError(f"quantization settings: `{place}`: {problem['msg']}{found}") from None


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise QmoeError(
            f"quantization settings: {reprlib.repr(pattern)} is not a regular expression: {error}"
        ) from None


class _Overrides(BaseModel):
    dynamic: dict[str, Config | None] | None = None


def by_module(settings: Config, interpret: Callable[[Config], Meaning]) -> Callable[[str], Meaning]:
    """What the settings mean for each module. In GPTQModel's `dynamic`, the first regex to match wins."""
    default = interpret(settings)
    overrides = [
        (compile_pattern(key.removeprefix("+:")), interpret(settings | changes))
        for key, changes in (parse_settings(_Overrides, settings).dynamic or {}).items()
        if changes is not None and not key.startswith("-:")
    ]
    return lambda module: next((found for key, found in overrides if key.match(module)), default)


def first_fit(attempts: Iterable[Callable[[], Meaning]]) -> Meaning:
    """The result of the first attempt that raises nothing, or else the first one's error."""
    errors = []
    for attempt in attempts:
        try:
            return attempt()
        except QmoeError as error:
            errors.append(error)
    raise errors[0]


def layout_name(settings: Config, default: str) -> str:
    """The layout of GPTQ or AWQ tensors. It has three keys, and readers differ in which one they trust."""
    keys = [key for key in ("checkpoint_format", "format", "version") if settings.get(key)]
    names = {str(settings[key]).lower() for key in keys}
    if len(names) > 1:
        found = " and ".join(f"`{key}` is {reprlib.repr(settings[key])}" for key in keys)
        raise QmoeError(f"quantization settings: {found}; keep the one that is true")
    return names.pop() if names else default
