"""The tuner, on layers whose candidates take scripted times on a scripted clock."""

import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from typer.testing import CliRunner

from qmoe_kernels import QmoeError
from qmoe_kernels.triton.launching.launch import INTERPRETED
from qmoe_kernels.triton.launching.target import TARGETS
from qmoe_kernels.triton.tuning import cache
from qmoe_kernels.triton.tuning.choices import RANGES, Problem
from qmoe_kernels.triton.tuning.search import Tuner, allowed_seconds
from qmoe_plugin.cli.app import app

TIMES = {"rule": lambda tokens: 10, "short": lambda tokens: tokens + 0.5, "tall": lambda tokens: 900 / tokens}
FASTEST = {end: "short" if end <= 8 else "rule" if end <= 64 else "tall" for end in RANGES}
RULE = dict.fromkeys(RANGES, "rule")


class Scripted(Problem):
    def candidates(self, tokens):
        return [*TIMES]

    def invariant(self):
        return "rule"

    def crowd(self, choice):
        return 5000


class Layer:
    """Checking takes no time, and timing takes a second."""

    most_tokens, tunable = RANGES[-1], True

    def __init__(self, name="layer", times=TIMES, faults=None, target="sm90"):
        self.problem = Scripted(name, [], torch.device("cpu"), TARGETS[target])
        self.times, self.faults, self.checked, self.now = times, faults or {}, [], 0

    def verify(self, tokens):
        self.checked.append((choice := self.problem.choose(tokens), tokens))
        if choice in self.faults:
            raise self.faults[choice]

    def batch(self, tokens):
        return lambda: self.times[self.problem.choose(tokens)](tokens)

    def timer(self, call, device):
        self.now += 1
        return call()

    def tuned(self, seconds=1000):
        self.dropped = Tuner(seconds, lambda: self.now, self.timer).run([self])
        return {end: self.problem.choose(end) for end in RANGES}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QMOE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QMOE_TUNE_SECONDS", "")


def test_the_fastest_wins_each_range_after_a_check_that_fills_the_device():
    layer = Layer()
    assert layer.tuned() == FASTEST
    assert {(choice, 5000) for choice in TIMES} <= set(layer.checked)
    assert [layer.problem.choose(tokens) for tokens in (8, 9, 64, 65, 10**6)] == [
        *("short", "rule", "rule", "tall", "tall")
    ]


@pytest.mark.parametrize("fault", [QmoeError("it disagrees"), RuntimeError("no such\ninstruction")])
def test_a_failing_candidate_is_dropped_with_one_log_line(fault, caplog):
    layer = Layer(faults={"tall": fault})
    with caplog.at_level(logging.WARNING, "qmoe"):
        assert layer.tuned() == {end: "short" if end <= 8 else "rule" for end in RANGES}
    (line,) = caplog.messages
    assert "dropped the kernel tall" in line and " ".join(str(fault).split()) in line


def test_a_candidate_that_raises_while_it_is_timed_is_dropped():
    layer = Layer(times=TIMES | {"tall": lambda tokens: 1 / 0})
    assert "tall" not in layer.tuned().values()
    assert "ZeroDivisionError" in layer.dropped[0]


@pytest.mark.parametrize("seconds", [0, 1000])
def test_the_load_stops_only_if_nothing_passes(seconds):
    faults = {name: QmoeError(f"{name} disagrees") for name in TIMES}
    with pytest.raises(QmoeError, match="rule disagrees, and no other kernel passes"):
        Layer(faults=faults).tuned(seconds)
    del faults["tall"]
    assert set(Layer(faults=faults).tuned(seconds).values()) == {"tall"}


def test_it_keeps_to_its_time_and_only_a_longer_search_goes_on():
    layer = Layer()
    assert layer.tuned(10) == {end: "short" if end <= 8 else "rule" for end in RANGES}
    assert layer.now == 10
    again = Layer()
    assert again.tuned(10) == layer.problem.chosen and again.now == 0
    assert Layer().tuned(100) == FASTEST


def test_a_second_start_times_nothing_but_checks_again():
    Layer().tuned()
    second = Layer()
    assert second.tuned() == FASTEST and second.now == 0
    assert "tall" not in Layer(faults={"tall": QmoeError("it disagrees")}).tuned().values()


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: "",
        lambda text: text[: len(text) // 2],
        lambda text: "[" * 100_000,
        lambda text: "null",
        lambda text: text.replace("tall", "other"),
        lambda text: text.replace("10", "NaN"),
        lambda text: text.replace("10", "-10"),
        lambda text: text.replace('"64"', '"65"'),
        lambda text: text.replace("sm90", "sm80"),
        lambda text: text.replace(torch.__version__, "2.0"),
    ],
)
def test_a_damaged_or_foreign_cache_is_ignored_and_replaced(damage):
    Layer().tuned()
    (path,) = cache.folder().glob("*.json")
    sound = path.read_text()
    path.write_text(damage(sound))
    assert Layer().tuned(0) == RULE
    assert Layer().tuned() == FASTEST
    assert path.read_text() == sound


@pytest.mark.parametrize("other", [{"name": "wider"}, {"target": "sm89"}])
def test_the_cache_is_by_shape_and_device(other):
    Layer().tuned()
    assert Layer(**other).tuned(0) == RULE


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, caplog):
    (tmp_path / "tuning").touch()
    assert Layer().tuned() == FASTEST
    assert "cannot be saved" in caplog.text


def test_ranks_that_tune_at_once_end_with_the_same_kernels():
    together = threading.Barrier(3, timeout=60)

    def rank(favourite):
        layer = Layer(times={name: lambda tokens, name=name: 1 + (name != favourite) for name in TIMES})
        timer = layer.timer
        layer.timer = lambda *call: (layer.now or together.wait(), timer(*call))[1]
        return layer.tuned()

    with ThreadPoolExecutor(3) as pool:
        first, second, third = pool.map(rank, TIMES)
    assert first == second == third == Layer().tuned(0)
    assert len(set(first.values())) == 1


@pytest.mark.parametrize(("name", "value"), [("QMOE_TUNE_SECONDS", "0"), ("VLLM_BATCH_INVARIANT", "1")])
def test_with_tuning_off_even_the_cache_is_not_used(name, value, monkeypatch):
    assert allowed_seconds() == 120
    Layer().tuned()
    monkeypatch.setenv(name, value)
    layer = Layer()
    assert layer.tuned(allowed_seconds()) == RULE
    assert layer.now == 0 and {choice for choice, _ in layer.checked} == {"rule"}


@pytest.mark.parametrize("text", ["soon", "-1", "inf", "nan"])
def test_a_bad_time_limit(text, monkeypatch):
    monkeypatch.setenv("QMOE_TUNE_SECONDS", text)
    with pytest.raises(QmoeError, match="QMOE_TUNE_SECONDS is"):
        allowed_seconds()


def test_the_command_prints_each_gain(tmp_path, monkeypatch):
    monkeypatch.setenv("QMOE_BACKEND", "triton")
    arguments = "--shape", "2,1,64,32", "--tokens", "2", "--json", str(tmp_path / "times.json")
    result = CliRunner().invoke(app, ["tune", *arguments, "--device", "cpu" if INTERPRETED else "cuda"])
    assert result.exit_code == 0, result.exception
    (record,) = json.loads((tmp_path / "times.json").read_text())
    assert [*record["times"]] == ["1", "2"]
    for times in record["times"].values():
        rule, *others = times.values()
        assert f"{rule / min(rule, *others):.2f}x  {min(times, key=times.get)}" in result.output
