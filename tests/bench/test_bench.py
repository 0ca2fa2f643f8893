import json
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from qmoe_kernels import CLAMPED_SWIGLU, QmoeError, get_scheme
from qmoe_layers import QuantExperts
from qmoe_plugin.bench import harness, report
from qmoe_plugin.bench.contenders import ours, torch_loop
from qmoe_plugin.bench.ggml import Ggml
from qmoe_plugin.bench.harness import Benchmark, measure
from qmoe_plugin.bench.layer import Layer, Routing
from qmoe_plugin.bench.machine import Cpu, Gpu
from qmoe_plugin.bench.shapes import SHAPES, LayerShape
from qmoe_plugin.cli.app import app
from tests.kernels import oracle

SMALL = LayerShape("small", experts=8, top_k=2, hidden=64, intermediate=32)
INT4 = get_scheme("int4-g32")


@pytest.fixture(autouse=True)
def small_caches(monkeypatch):
    monkeypatch.setattr(Cpu, "rotation_bytes", 1 << 16)


class Stopwatch(Cpu):
    """Runs the calls, and says that they took 1 ms, then 3 ms, in turn."""

    turns = 0

    def time(self, calls):
        super().time(calls)
        self.turns += 1
        return [1e-3 if self.turns % 2 else 3e-3] * len(calls)

    def bandwidth(self):
        return 1e9

    def peak(self, scheme):
        return 2e9


def run(machine, peers, shape=SMALL, scheme=INT4, tokens=(1,)):
    return list(measure(Benchmark(machine, peers, tokens, [Routing.EVEN], seconds=0), shape, scheme))


def doubled(contender):
    def load():
        ready = contender.load()
        return lambda batch: lambda: 2 * ready(batch)()

    return replace(contender, name="[bold]wrong", load=load, capturable=False)


def test_the_figures_follow_from_the_times():
    (result,) = run(Stopwatch(), [torch_loop])
    weights = 2 * 3 * 64 * 32
    assert result.speedup == pytest.approx(3)
    assert result.bandwidth_share == pytest.approx(weights * 5 / 8 / 1e-3 / 1e9)
    assert result.peak_share == pytest.approx(2 * weights / 1e-3 / 2e9)
    assert 0 < result.ours.error < 0.025


def test_a_wrong_peer_is_named_and_gives_no_ratio():
    (result,) = run(Stopwatch(), [lambda layer, scheme: map(doubled, torch_loop(layer, scheme))])
    assert result.speedup is None
    assert report.table([result]).caption.plain.endswith("wrong: [bold]wrong")


def test_a_peer_that_fails_on_one_batch_size_misses_only_that_row(capsys):
    def fragile(layer, scheme):
        (contender,) = torch_loop(layer, scheme)
        ready = contender.load()
        yield replace(contender, load=lambda: lambda batch: ready(batch) if len(batch.x) > 1 else 1 / 0)

    assert [len(result.peers) for result in run(Stopwatch(), [fragile], tokens=(1, 64))] == [0, 1]
    assert "leaving out torch bf16 loop at 1 tokens: ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("tokens", [1, 300])
def test_a_graph_holds_sixteen_layers_and_a_result_is_for_one(tokens, monkeypatch):
    """The clock counts calls of the layer."""
    calls, graphs = [], []
    monkeypatch.setattr(
        QuantExperts, "__call__", lambda *given: calls.append(1) or QuantExperts.forward(*given)
    )

    def count(work):
        calls.clear()
        work()
        return len(calls)

    class Graphs(Stopwatch):
        captured_layers = Gpu.captured_layers

        def capture(self, call):
            graphs.append(count(call))
            return call

        def time(self, calls):
            return [*map(count, calls)]

    (result,) = run(Graphs(), [], tokens=(tokens,))
    assert set(graphs) == {16} and result.ours.seconds == 1


def test_a_wrong_output_of_ours_is_an_error(monkeypatch):
    monkeypatch.setattr(harness, "ours", lambda layer, scheme: doubled(ours(layer, scheme)))
    with pytest.raises(QmoeError, match="off by 100%"):
        run(Stopwatch(), [])


def test_rotations_keep_the_routing_and_share_no_expert():
    batch = Layer.random(replace(SMALL, experts=40), torch.device("cpu")).batch(3, Routing.SKEWED)
    rotations = [each.index for each in harness._rotations(batch, 40)]
    touched = batch.index.unique(return_counts=True)[1].sort().values
    assert len(torch.stack(rotations).unique()) == len(rotations) * len(touched) > 40 - len(touched)
    assert all(torch.equal(index.unique(return_counts=True)[1].sort().values, touched) for index in rotations)


def test_skewed_routing_is_skewed():
    layer = Layer.random(replace(SMALL, experts=32), torch.device("cpu"))
    even, skewed = (layer.batch(2000, routing).index.flatten().bincount() for routing in Routing)
    assert even.max() < 2 * even.min() and skewed.max() > 10 * skewed.min()


@pytest.mark.parametrize("name", ["granite", "gpt-oss", "llama4-scout", "nemotron3-nano"])
def test_a_replayed_call_computes_the_layer(name):
    shape = replace(SHAPES[name], experts=8, hidden=64, intermediate=32)
    layer = Layer.random(shape, torch.device("cpu"))
    contender, batch = ours(layer, INT4), layer.batch(3, Routing.EVEN)
    replay = Cpu().capture(contender.load()(batch))
    batch.x.normal_()
    weights = contender.gate_up[layer.source], contender.down[layer.source]
    biases = layer.gate_up_bias, layer.down_bias
    expected = oracle.moe(
        batch.x, *weights, batch.index, batch.weights, shape.activation, *biases, shape.weight_on_input
    )
    oracle.assert_near(replay()[-1], expected)


@pytest.mark.skipif("GGML_BUILD" not in os.environ, reason="set GGML_BUILD to a build of llama.cpp")
@pytest.mark.parametrize(
    "changes", [{}, {"activation": CLAMPED_SWIGLU, "biased": True}, {"top_k": 1, "weight_on_input": True}]
)
@pytest.mark.parametrize("scheme", ["int2-g64", "int4-g64", "int6-g64", "nvfp4", "fp8-block"])
def test_ggml_computes_the_same_layer(scheme, changes):
    shape = replace(SMALL, hidden=256, intermediate=256, **changes)
    for result in run(
        Stopwatch(), [Ggml(Path(os.environ["GGML_BUILD"]))], shape, get_scheme(scheme), (1, 40)
    ):
        assert result.peers and all(peer.error < 0.03 for peer in result.peers)


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", "--device", "cpu", "--seconds", "0", *map(str, arguments)])


@pytest.mark.parametrize("mode", ["--eager", "--no-torch-loop"])
def test_the_command_writes_a_table_json_and_a_plot(tmp_path, mode):
    files = "--json", tmp_path / "out.json", "--plot", tmp_path / "out.svg"
    outcome = bench("--shape", "8,2,64,32", "--scheme", "nvfp4", "--tokens", 1, "--tokens", 20, mode, *files)
    assert outcome.exit_code == 0, outcome.exception
    assert "8,2,64,32, nvfp4" in outcome.output
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [(row["tokens"], row["routing"]) for row in results] == [
        (1, "even"),
        (1, "skewed"),
        (20, "even"),
        (20, "skewed"),
    ]
    assert "<svg" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--shape", "llama"], "unknown shape 'llama'"),
        (["--shape", "2,4,64,64"], "unknown shape"),
        (["--shape", "100000,8,100000,100000"], "needs .* MB"),
        (["--tokens", 10**10], "needs .* MB"),
        (["--scheme", "int7-g64"], "unknown scheme"),
        (["--routing", "odd"], "unknown routing 'odd'"),
        (["--peer", "marlin"], "unknown peer 'marlin'"),
        (["--device", "tpu"], "no device 'tpu'"),
        (["--ggml", Path(__file__).parent], "found no libggml-cpu.so"),
        (["--json", Path(__file__).parent / "absent" / "out.json"], "does not exist"),
        (["--plot", "out.txt"], "must end in"),
    ],
)
def test_bad_arguments_are_named_before_any_timing(arguments, message):
    with pytest.raises(QmoeError, match=message):
        raise bench(*arguments).exception
