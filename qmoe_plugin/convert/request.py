"""What a conversion is asked for, and every check of that which headers allow."""

from dataclasses import dataclass, field
from pathlib import Path

from qmoe_kernels import QmoeError
from qmoe_plugin.checkpoint import Checkpoint, open_checkpoint
from qmoe_plugin.checkpoint.config import check_count
from qmoe_plugin.checkpoint.writers.base import Writer
from qmoe_plugin.checkpoint.writers.files import MAX_BYTES, SHARD_BYTES, check_shard_size
from qmoe_plugin.checkpoint.writers.formats import writers_for
from qmoe_plugin.convert.budget import Budget, tensor_bytes
from qmoe_plugin.convert.companions import Companions, find_companions
from qmoe_plugin.convert.data import Data, asked_for, by_default, check_data
from qmoe_plugin.convert.plan import Options, plan
from qmoe_plugin.convert.workspace import check_destination, partial_of
from qmoe_plugin.evaluate.running import checked_device
from qmoe_plugin.evaluate.text import check_tokens
from qmoe_plugin.loading.recipe import Recipe, load_recipe
from qmoe_plugin.models.fit import check_fit, match_with_model

CALIBRATION_TOKENS = 40960

CARD_BYTES = 2000
"""The most that a card adds to the source's."""


@dataclass(frozen=True)
class Request:
    """The arguments of `qmoe convert`. `source` is a folder or a hub id, and `size` is in bytes."""

    source: str | Path
    out: str | Path
    recipe: Recipe | str | Path | None = None
    options: Options = field(default_factory=Options)
    size: int | None = None
    bits: float | None = None
    calibration: str | Path | None = None
    tokens: int = CALIBRATION_TOKENS
    shard_bytes: int = SHARD_BYTES
    revision: str | None = None

    @property
    def destination(self) -> Path:
        return Path(self.out).expanduser().absolute()

    @property
    def has_budget(self) -> bool:
        return self.size is not None or self.bits is not None


@dataclass(frozen=True)
class Checked:
    """A conversion that has passed every check of headers. Under a budget, `writer` is a first guess."""

    checkpoint: Checkpoint
    hub_id: str | None
    recipe: Recipe | None
    companions: Companions
    budget: Budget | None
    writer: Writer
    data: Data
    notes: list[str]

    @property
    def tensor_bytes(self) -> int:
        return self.budget.nbytes if self.budget else tensor_bytes(self.writer)


def check(request: Request, fetch: bool = True) -> Checked:
    """Unless it may `fetch`, no weight is downloaded."""
    recipe = None if request.recipe is None else load_recipe(request.recipe)
    options, out = request.options, request.destination
    _check_arguments(request)
    data = asked_for(request.calibration, options)
    check_tokens(request.tokens)
    check_shard_size(request.shard_bytes)
    check_destination(out)
    checkpoint = open_checkpoint(request.source, request.revision, headers_only=not fetch)
    problems, notes = match_with_model(checkpoint, must_run=False)
    check_fit(problems)
    hub_id = None if Path(request.source).expanduser().is_dir() else str(request.source)
    companions, budget = find_companions(checkpoint, hub_id if fetch else None, (out, partial_of(out))), None
    if request.has_budget:
        budget = Budget(
            checkpoint, recipe, options, request.size, request.bits, companions.nbytes + CARD_BYTES
        )
        writer = budget.first_plan
    else:
        writer = plan(checkpoint, recipe, options)
    if data is None:
        data, reasons = by_default(checkpoint, None if budget else writer, options, is_known=not notes)
        notes = notes + reasons
    if not budget:
        check_data(data, writer)
    return Checked(checkpoint, hub_id, recipe, companions, budget, writer, data, notes + companions.notes)


def _check_arguments(request: Request) -> None:
    options, size, bits = request.options, request.size, request.bits
    writers_for(options.format, ())
    checked_device(options.device)
    if size is not None and bits is not None:
        raise QmoeError("give --size or --bits, not both")
    if size is not None:
        check_count("--size in bytes", size, 1, MAX_BYTES)
    if bits is not None and not (isinstance(bits, int | float) and 0 < bits <= 32):
        raise QmoeError(f"--bits must be above 0 and at most 32, found {bits}")
    if options.activations and request.has_budget:
        raise QmoeError("a budget chooses among integer schemes, which take no --activations")
