"""Runs commands under time limits, and keeps their results in three files as it goes.

It imports only the standard library, so nothing that it runs can take it down.
"""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Record = dict[str, Any]
"""A step's `part`, `name`, `status`, `seconds`, `notes` for the summary, and the `data` that it wrote."""

_GRACE = 10.0
"""The most seconds that an interrupted command has to print what it found."""


def last_line(output: str, data: Any) -> list[str]:
    return output.strip().splitlines()[-1:]


@dataclass(frozen=True)
class Step:
    """One process.

    Attributes:
        variables: added to its environment.
        share: its claim on the part's time, against those of the other steps.
        skip: a reason not to run it.
        notes: lines for the summary, from what it printed and the JSON that it wrote, or None.
    """

    name: str
    command: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    share: float = 1
    skip: str = ""
    notes: Callable[[str, Any], list[str]] = last_line


class Runner:
    """Writes log.txt, results.json and summary.txt. A part that is run again replaces its earlier results.

    A step may write JSON to `data_file`. That goes into its record, even if the step does not finish.
    """

    def __init__(self, out: Path, heading: str) -> None:
        out.mkdir(parents=True, exist_ok=True)
        self.out, self.heading, self.data_file = out, heading, out / "step.json"
        self.records: list[Record] = []
        if (path := out / "results.json").exists():
            earlier = _read_json(path)
            if not isinstance(earlier, dict) or earlier.get("heading") != heading:
                raise FileExistsError(f"{path} is from another kind of run or machine; name a new folder")
            self.records = earlier["steps"]

    def run(self, parts: Mapping[str, Sequence[Step]], seconds: float) -> bool:
        """Each part has `seconds`. Gives whether no step failed."""
        fresh: dict[str, list[Record]] = {
            part: [
                {
                    "part": part,
                    "name": step.name,
                    "status": "not run",
                    "seconds": 0,
                    "notes": [],
                    "data": None,
                }
                for step in steps
            ]
            for part, steps in parts.items()
        }
        records = [record for found in fresh.values() for record in found]
        self.records = [record for record in self.records if record["part"] not in parts] + records
        for part, steps in parts.items():
            deadline = time.monotonic() + seconds
            for index, (step, record) in enumerate(zip(steps, fresh[part], strict=True)):
                # A step that hangs uses up only its own share, and one that ends early leaves the rest.
                shares = step.share + sum(later.share for later in steps[index + 1 :] if not later.skip)
                record["status"] = "unfinished"
                self._save()
                if step.skip:
                    record |= {"status": "skipped", "notes": [step.skip]}
                else:
                    record |= self._run_step(part, step, (deadline - time.monotonic()) * step.share / shares)
                self._save()
                print(_describe(record), flush=True)
        return all(map(_is_good, records))

    def summary(self) -> str:
        bad = sum(not _is_good(record) for record in self.records)
        skipped = sum(record["status"] == "skipped" for record in self.records)
        total = (
            f"{len(self.records) - bad - skipped} steps passed, {skipped} were skipped, {bad} did not pass"
        )
        return "\n".join([self.heading, "", *map(_describe, self.records), "", total, ""])

    def _run_step(self, part: str, step: Step, seconds: float) -> Record:
        self.data_file.unlink(missing_ok=True)
        began = time.monotonic()
        with (self.out / "log.txt").open("ab+", buffering=0) as log:
            log.write(f"\n=== {part}: {step.name}\n$ {shlex.join(step.command)}\n".encode())
            start = log.tell()
            status = _execute(step, log.fileno(), seconds)
            log.seek(start)
            output = log.read().decode(errors="replace")
        data = _read_json(self.data_file)
        self.data_file.unlink(missing_ok=True)
        try:
            notes = step.notes(output, data)
        except (LookupError, TypeError, ValueError, ArithmeticError) as error:
            notes = [f"its results could not be summed up: {error!r}"]
        if status != "passed":
            notes += [line for line in last_line(output, data) if line not in notes]
        return {"status": status, "seconds": round(time.monotonic() - began, 1), "notes": notes, "data": data}

    def _save(self) -> None:
        steps = ",\n".join(map(json.dumps, self.records))
        results = f'{{"heading": {json.dumps(self.heading)}, "steps": [\n{steps}\n]}}\n'
        for name, text in (("results.json", results), ("summary.txt", self.summary())):
            (draft := self.out / "draft").write_text(text, encoding="utf-8")
            draft.replace(self.out / name)


def _execute(step: Step, log: int, seconds: float) -> str:
    """The step's status. Neither it nor its children are left running."""
    try:
        process = subprocess.Popen(
            step.command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env={**os.environ, **step.variables},
            process_group=0,
        )
    except OSError as error:
        os.write(log, f"{error}\n".encode())
        return "failed"
    grace = min(_GRACE, seconds / 10)
    try:
        code = process.wait(seconds - grace)
    except subprocess.TimeoutExpired:
        _stop(process, signal.SIGINT, grace)
        return "timed out"
    finally:
        _stop(process, signal.SIGKILL, _GRACE)
    return "passed" if code == 0 else "failed" if code > 0 else f"crashed ({signal.strsignal(-code)})"


def _stop(process: subprocess.Popen[bytes], how: signal.Signals, seconds: float) -> None:
    # A process that is stuck in the GPU's driver may outlast even SIGKILL.
    with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, how)
        process.wait(seconds)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None


def _is_good(record: Record) -> bool:
    return record["status"] in ("passed", "skipped")


def _describe(record: Record) -> str:
    status = record["status"] if _is_good(record) else record["status"].upper()
    line = f"{status:<10} {record['seconds']:>4.0f} s  {record['part']}: {record['name']}"
    return "\n".join([line, *(f"{'':<21}{note:.300}" for note in record["notes"])])
