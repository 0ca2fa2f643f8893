"""The tuner: for each layer and range of tokens, the fastest candidate that passes the check.

Every range first gets a choice that passes, which serving needs anyway. The other candidates then take turns,
one for each range in a round, until none is left or the time is up.
"""

import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from qmoe_kernels.errors import QmoeError
from qmoe_kernels.protocol.options import is_batch_invariant
from qmoe_kernels.triton.launching.compiling import compile_ahead
from qmoe_kernels.triton.launching.launch import INTERPRETED, Launch, recording
from qmoe_kernels.triton.launching.target import Target
from qmoe_kernels.triton.tuning import cache
from qmoe_kernels.triton.tuning.cache import Record
from qmoe_kernels.triton.tuning.choices import RANGES, Choice, Problem, trying
from qmoe_kernels.triton.tuning.timing import device_seconds

logger = logging.getLogger("qmoe")

DEFAULT_SECONDS = 120.0


def allowed_seconds() -> float:
    """The time for tuning a model. Zero means that only the rule chooses."""
    text = os.environ.get("QMOE_TUNE_SECONDS") or str(DEFAULT_SECONDS)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise QmoeError(f"QMOE_TUNE_SECONDS is {text!r}; use a number of seconds, or 0 for no tuning")
    return 0 if is_batch_invariant() else seconds


class Subject(Protocol):
    """A layer, as the tuner sees it. No batch is larger than `most_tokens`."""

    problem: Problem
    most_tokens: int
    tunable: bool

    def verify(self, tokens: int) -> None:
        """Raises unless such a batch is right, and the same each time."""

    def batch(self, tokens: int) -> Callable[[], object]:
        """A call with a batch like those of serving."""


@dataclass
class Contest:
    """One layer's range of tokens up to `end`. `seconds` has the candidates that were timed."""

    subject: Subject
    end: int
    candidates: list[Choice]
    best: Choice = None
    seconds: dict[Choice, float] = field(default_factory=dict)

    def prefer(self, record: Record | None) -> list[Choice]:
        """The candidates, the record's winner first."""
        winner = record and record.winner(self.end)
        return sorted(self.candidates, key=lambda choice: str(choice) != winner)


@dataclass
class Tuner:
    """Searches for that many `seconds`. `timer` gives the seconds of a call."""

    seconds: float
    clock: Callable[[], float] = time.monotonic
    timer: Callable[[Callable[[], object], torch.device], float] = device_seconds
    _faults: dict[tuple[Problem, Choice], str] = field(default_factory=dict)

    def run(self, subjects: Sequence[Subject]) -> list[str]:
        """Set every problem's choices, and say why any candidates were dropped. The first are tuned first."""
        allowed = allowed_seconds() > 0
        wishes: list[tuple[Contest, Record | None]] = []
        searched: list[tuple[list[Contest], Record | None]] = []
        for subject in subjects:
            contests, tunable = self._contests(subject), allowed and subject.tunable
            record = cache.read(subject.problem) if tunable else None
            # A search that ran out of time is only made again with more.
            if tunable and self.seconds > (0 if record is None else record.cut_at or math.inf):
                searched.append((contests, record))
                record = None
            wishes += [(contest, record) for contest in contests]
        self._adopt(wishes)
        if searched:
            logger.info("qmoe: tuning %d kinds of layer, for up to %.0f s", len(searched), self.seconds)
        deadline = self.clock() + self.seconds
        finished = self._search([contest for contests, _ in searched for contest in contests], deadline)
        for contests, old in searched:
            agreed = self._agree(contests, old, finished)
            self._adopt([(contest, agreed) for contest in contests])
        return [f"{choice}: {fault}" for (_, choice), fault in self._faults.items() if fault]

    def _agree(self, contests: list[Contest], old: Record | None, finished: bool) -> Record | None:
        """The record that every process follows. One that had no time for timing leaves that to the next."""
        problem = contests[0].subject.problem
        times = {
            str(contest.end): {str(choice): seconds for choice, seconds in contest.seconds.items()}
            for contest in contests
            if contest.seconds
        }
        if not times and not finished:
            return cache.read(problem)
        return cache.publish(problem, Record(problem.title, times, None if finished else self.seconds), old)

    def _contests(self, subject: Subject) -> list[Contest]:
        if is_batch_invariant():
            return [Contest(subject, RANGES[-1], [subject.problem.invariant()])]
        # The interpreter compiles nothing, so it need not prepare for batches that it is too slow to check.
        ends = [end for end in RANGES if not INTERPRETED or end < 2 * subject.most_tokens]
        return [Contest(subject, end, subject.problem.candidates(end)) for end in ends]

    def _adopt(self, wishes: list[tuple[Contest, Record | None]]) -> None:
        """Give each contest the record's winner, or else the first candidate that passes."""
        self._compile([(contest, contest.prefer(record)[0]) for contest, record in wishes], math.inf)
        # A choice that serves several ranges is checked once, on the largest batch.
        for contest, record in reversed(wishes):
            passing = (choice for choice in contest.prefer(record) if self._passes(contest, choice))
            contest.best, problem = next(passing, None), contest.subject.problem
            if contest.best is None:
                raise QmoeError(
                    f"{self._faults[problem, contest.candidates[0]]}, and no other kernel passes; please "
                    "report it with the output of `qmoe doctor`. QMOE_BACKEND=reference avoids the kernels"
                )
            if not is_batch_invariant():
                problem.chosen[contest.end] = contest.best

    def _search(self, contests: list[Contest], deadline: float) -> bool:
        """Whether every candidate was tried."""
        contests = [contest for contest in contests if contest.end <= contest.subject.most_tokens]
        queues = [[(each, choice) for choice in each.candidates if choice != each.best] for each in contests]
        for turn in itertools.zip_longest(*queues):
            entries = [entry for entry in turn if entry]
            # Compiling must leave time for timing what it compiled.
            self._compile(entries, (deadline - self.clock()) * 0.75)
            for contest, choice in entries:
                if self.clock() >= deadline:
                    return False
                if self._passes(contest, choice):
                    self._time(contest, choice)
        return True

    def _time(self, contest: Contest, challenger: Choice) -> None:
        subject = contest.subject
        for choice in (contest.best, challenger):
            if choice not in contest.seconds:
                try:
                    with trying(choice):
                        contest.seconds[choice] = self.timer(
                            subject.batch(contest.end), subject.problem.device
                        )
                except Exception as error:
                    self._drop(subject.problem, choice, error)
                    return
        contest.best = min(contest.seconds, key=contest.seconds.__getitem__)

    def _passes(self, contest: Contest, choice: Choice) -> bool:
        subject, problem = contest.subject, contest.subject.problem
        if (problem, choice) not in self._faults:
            self._faults[problem, choice] = ""
            counts = {min(tokens, subject.most_tokens) for tokens in (contest.end, problem.crowd(choice))}
            try:
                with trying(choice):
                    for tokens in sorted(counts):
                        subject.verify(tokens)
            except Exception as error:
                # Compilers and vendors raise errors of every kind.
                self._drop(problem, choice, error)
        return not self._faults[problem, choice]

    def _drop(self, problem: Problem, choice: Choice, error: Exception) -> None:
        fault = (
            str(error)
            if isinstance(error, QmoeError)
            else f"{problem.title}: {type(error).__name__}: {error}"
        )
        self._faults[problem, choice] = fault
        logger.warning("qmoe: dropped the kernel %s: %s", choice, " ".join(fault.split())[:500])

    def _compile(self, entries: Iterable[tuple[Contest, Choice]], seconds: float) -> None:
        """On all cores. What goes wrong here does so again, and is reported, when the choice is checked."""
        if INTERPRETED or seconds <= 0:
            return
        fresh = {(contest.subject.problem, choice): contest.subject for contest, choice in entries}
        launches: list[tuple[Launch, Target]] = []
        for (problem, choice), subject in fresh.items():
            if (problem, choice) not in self._faults and not isinstance(choice, str):
                with contextlib.suppress(Exception), trying(choice), recording() as recorded:
                    subject.batch(1)()
                launches += [(launch, problem.target) for launch in recorded]
        compile_ahead(launches, seconds)
