"""The harness measures and judges rightly. Nothing here depends on how long anything takes."""

import itertools
import json
import os
import re
import sys
from dataclasses import fields, replace

import pytest
import torch
from harness import (
    Case,
    Group,
    Training,
    cli,
    command,
    measure,
    peak_bytes,
    time_in_turns,
    time_models,
    unchanged,
)
from harness.case import Row, Table
from harness.gpu import Card, Trial, Workload, timing
from harness.gpu.engines import time_trial
from harness.gpu.journal import Journal
from harness.gpu.models import time_workload
from harness.report import markdown
from harness.runner import run_case
from harness.training import run_training

from support.rehearsal import Graph, stand_ins

pytestmark = pytest.mark.once

CPU = torch.device("cpu")


def row(**values):
    ones = dict.fromkeys((field.name for field in fields(Row)), 1)
    names = {"name": "row", "best_peer": "stock", "peer_ms": {"stock": 1}, "queued_ms": None}
    return Row(**ones | names | values)


def test_peak_bytes_counts_what_is_held_at_once():
    def step():
        kept = torch.empty(1000, dtype=torch.uint8)
        for size in 5000, 3000:
            torch.empty(size, dtype=torch.uint8)
        return kept

    assert peak_bytes(step, CPU) == 6000


def test_steps_take_turns_and_report_medians(monkeypatch):
    calls, durations = [], {"a": iter([60, 60, 900, 70]), "b": iter([999, 80, 50, 55])}

    def step(name):
        calls.append(name)
        return next(durations[name])

    monkeypatch.setattr(measure, "time_once", lambda step, _: step())
    times = time_in_turns({name: lambda name=name: step(name) for name in "ab"}, CPU, rounds=3)
    assert times == {"a": 70, "b": 55}
    assert "".join(calls) == "abababab"


@pytest.mark.parametrize(
    "wrong",
    [lambda x: 2.001 * x, lambda x: x + x.detach(), lambda x: x * torch.nan],
    ids=["value", "gradient", "nan"],
)
def test_a_wrong_result_is_never_timed(wrong):
    case = Case("double", [(8,)], wrong, {"stock": lambda x: 2 * x}, 16, False)
    with pytest.raises(AssertionError, match="double against stock"):
        run_case(case, CPU, rounds=1, compiled=False, flops_per_ms=1, progress=lambda _: None)


def test_a_prepared_peer_is_checked_unless_it_is_a_yardstick():
    def run(factor, **options):
        def prepare(inputs, grad_output):
            return lambda: [factor * inputs[0].detach(), factor * grad_output]

        case = Case("double", [(8,)], lambda x: 2 * x, {}, 16, prepared_peers={"other": prepare})
        case = replace(case, **options)
        return run_case(case, CPU, rounds=1, compiled=False, flops_per_ms=1, progress=print)

    assert run(2).best_peer == run(3, peers_agree=False).best_peer == "other"
    with pytest.raises(AssertionError, match="double against other"):
        run(3)


def test_a_target_below_one_allows_slower_rows():
    assert Table("group", 0.5, [row(speedup=s) for s in (0.46, 0.6)]).meets_target
    assert not Table("group", 0.5, [row(speedup=s) for s in (0.4, 9)]).meets_target


@pytest.mark.parametrize("is_whole_step", [False, True])
def test_float64_says_whose_rounding_is_to_blame(is_whole_step):
    def run(ours):
        def lossy(x):
            return (x + 1e4) - 1e4

        ours, peer = [(lambda x, f=f: [f(x)]) if is_whole_step else f for f in (ours, lossy)]
        case = Case("same", [(8,)], ours, {"stock": peer}, 16, is_whole_step=is_whole_step)
        return run_case(case, CPU, rounds=1, compiled=False, flops_per_ms=1, progress=print)

    assert run(torch.clone).best_peer == "stock"
    with pytest.raises(AssertionError, match="same against stock: result 0"):
        run(lambda x: (x + 1e3) - 1e3)


@pytest.mark.parametrize(
    ("speedups", "verdict"),
    [((2, 32), "8.0x, geometric mean (target 4x: met)"), ((2, 4), "MISSED"), ((0.8, 99), "MISSED")],
)
def test_a_target_is_a_geometric_mean_with_no_row_slower(speedups, verdict):
    assert verdict in markdown([Table("group", 4, [row(speedup=s) for s in speedups])])


@pytest.mark.parametrize(
    ("ms", "shown"), [(0.05, r"ours, µs .* 50\.00 "), (2, r"ours, ms .* 2\.00 ")]
)
def test_short_times_are_in_microseconds(ms, shown):
    assert re.search(shown, markdown([Table("group", None, [row(ms=ms)])]), re.DOTALL)


def test_queued_times_have_their_own_ratio():
    text = markdown([Table("group", None, [row(queued_ms=(0.02, 0.07))])])
    assert re.search(r"queued speed-up .* 0\.020 +\| 0\.070 +\| 3\.5x", text, re.DOTALL)


@pytest.mark.example
def test_going_on_after_a_wrong_case_keeps_the_others_and_still_fails(tmp_path, monkeypatch):
    peers = {"stock": lambda x: 2 * x}
    cases = [Case(f"times {k}", [(8,)], lambda x, k=k: k * x, peers, 16) for k in (3, 2)]
    groups = [Group("here", cases), Group("absent", cases, needs="no_such_module")]
    options = "--device=cpu", "--as-users-run", "--eager-peers", "--rounds=1", "--keep-going"
    monkeypatch.setattr(sys, "argv", ["run.py", *options, f"--out={tmp_path}"])
    monkeypatch.setattr(cli, "peak_flops", lambda _: 1e6)
    with pytest.raises(SystemExit, match="1 of 2 cases failed"):
        cli.main("double", {"cpu_isa": "baseline"}, groups)
    assert re.findall(r"times \d", (tmp_path / "double.md").read_text()) == ["times 2"]


@pytest.mark.example
def test_float32_rows_can_run_in_bfloat16(tmp_path, monkeypatch):
    seen = set()

    def double(x):
        seen.add(x.dtype)
        return 2 * x

    dtypes = {"single": torch.float32, "wide": torch.float64}
    cases = [Case(n, [(8,)], double, {"stock": double}, 16, dtype=d) for n, d in dtypes.items()]
    options = "--device=cpu", "--as-users-run", "--eager-peers", "--rounds=1", "--bfloat16"
    monkeypatch.setattr(sys, "argv", ["run.py", *options, f"--out={tmp_path}"])
    monkeypatch.setattr(cli, "peak_flops", lambda _: 1e6)
    cli.main("double", {"cpu_isa": "baseline"}, [Group("group", cases)])
    text = (tmp_path / "double.md").read_text()
    assert seen == {torch.bfloat16}
    assert "single, bfloat16" in text
    assert "wide" not in text


def tiny(ours, name="tiny"):
    def build():
        return torch.nn.Sequential(torch.nn.Conv2d(2, 3, 4), torch.nn.Flatten())

    batch = torch.randn(5, 2, 4, 4), torch.randint(3, (5,))
    return Training(name, build, lambda: [batch] * 4, ours, target=1)


def train(ours):
    return run_training(tiny(ours), CPU, rounds=1, compiled=False, progress=lambda _: None)


@pytest.mark.example
def test_one_plot_shows_the_models_of_every_package(tmp_path, monkeypatch):
    from manual import plots, results, tables  # Only examples may need matplotlib.

    options = "--device=cpu", "--as-users-run", "--modes=eager", "--rounds=1", f"--out={tmp_path}"
    monkeypatch.setattr(sys, "argv", ["models.py", *options])
    for package, name in ("convgrad", "net a"), ("cudnn-rnn", "net b"):
        time_models(package, {"cpu_isa": "baseline"}, [tiny(unchanged, name)])
    results.publish(list(tmp_path.glob("*.json")), tmp_path / "results")
    (axes,) = plots._models(tables.models_of(results.load(tmp_path / "results"))).axes
    assert [label.get_text() for label in axes.get_yticklabels()] == ["net a", "net b"]
    assert [bar.get_center()[1] for bar in axes.patches] == pytest.approx([0, 1])


def test_a_model_is_trained_and_timed_in_both_layouts():
    outcome = train(lambda model: model)
    assert {step.setting for step in outcome.ours} == {"ours", "ours, channels_last"}
    assert {step.setting for step in outcome.peers} == {"torch", "torch, channels_last"}
    assert outcome.losses == sorted(set(outcome.losses), reverse=True)
    assert outcome.speedup == min(s.ms for s in outcome.peers) / min(s.ms for s in outcome.ours)


def test_a_yardstick_trains_plainly_and_is_no_peer():
    def doubled(model, optimizer):
        models.append(model)
        return lambda logits, labels: 2 * torch.nn.functional.cross_entropy(logits, labels)

    models = []
    training = replace(tiny(unchanged), criterion=doubled, yardsticks={"plain": unchanged})
    outcome = run_training(training, CPU, rounds=1, compiled=False, progress=lambda _: None)
    assert {step.setting for step in outcome.yardsticks} == {"plain", "plain, channels_last"}
    assert len(models) == len(outcome.ours + outcome.peers) == 4


@pytest.mark.parametrize(("wrong_step", "what"), [(0, "gradients"), (1, "losses")])
def test_a_model_that_trains_differently_is_never_timed(wrong_step, what):
    def ours(model):
        steps = itertools.count()
        model[0].weight.register_hook(lambda g: 9 * g if next(steps) == wrong_step else g)
        return model

    with pytest.raises(AssertionError, match=f"the {what} are off"):
        train(ours)


def test_a_compiled_model_is_judged_by_the_spread_of_eager_settings_too(monkeypatch):
    def scaled(model, by):
        model.register_forward_hook(lambda _, __, output: output * by)
        return model

    def train_scaled(by):
        training = tiny(lambda model: scaled(model, by))
        return run_training(training, CPU, rounds=1, compiled=True, progress=lambda _: None)

    # Like Inductor, this compiler gives both layouts one result, which is not quite the eager one.
    monkeypatch.setattr(torch, "compile", lambda model, **_: scaled(model, 1.001))
    assert train_scaled(1.001).gradient_error > 1e-4
    with pytest.raises(AssertionError, match="gradients are off"):
        train_scaled(1.1)


@pytest.mark.parametrize(("kind", "pins"), [("cpu", True), ("cuda", False)])
def test_threads_are_pinned_only_on_the_cpu(kind, pins, tmp_path, monkeypatch):
    restarts = []
    monkeypatch.setattr(os, "execve", lambda *call: restarts.append(call[2]["OMP_PROC_BIND"]))
    monkeypatch.delenv("OMP_PROC_BIND", raising=False)
    monkeypatch.setattr(command, "find_spec", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", str)
    monkeypatch.setattr(sys, "argv", ["run.py", f"--device={kind}", f"--out={tmp_path}"])
    build = {"cuda_loaded": True, "cpu_isa": "baseline"}
    command.start(command.make_parser("", 1), "double", build, ["row"])
    assert restarts == ["true"] * pins


@pytest.fixture
def card():
    with stand_ins():
        yield Card.find(CPU)


@pytest.mark.parametrize("l2_bytes", [50 * 2**20, 96 * 2**20])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_fitted_tensor_is_about_twice_the_l2_cache(l2_bytes, dtype):
    card = Card(torch.device("cuda"), "", l2_bytes, 0)
    for shape, growth in ((-1, 144, 56, 56), 1), ((1, 2048, -1), 1), ((-1, 16, 14, 14), 49):
        fitted = card.fit(shape, dtype, growth)
        assert all(given in (-1, size) for given, size in zip(shape, fitted, strict=True))
        assert 2 <= torch.Size(fitted).numel() * dtype.itemsize * growth / l2_bytes < 2.3


def test_a_models_batch_follows_the_cards_memory():
    cards = [Card(torch.device("cuda"), "", 0, gb * 2**30) for gb in (16, 24, 40, 80, 140)]
    assert [card.batch(128) for card in cards] == [32, 32, 64, 128, 128]


@pytest.mark.parametrize("synchronises", [False, True])
def test_a_steps_time_is_split_between_the_host_and_the_gpu(synchronises, monkeypatch):
    """On a simulated queue, where the step takes 2 ms to launch and then 0.5 to run."""
    now = {"host": 0.0, "gpu": 0.0}

    def enqueue(ms):
        now["gpu"] = max(now.values()) + ms

    def synchronize():
        now["host"] = max(now.values())

    def step():
        if synchronises:
            synchronize()
        now["host"] += 2
        enqueue(0.5)

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = synchronize

        def record(self):
            self.ms = max(now.values())

        def query(self):
            return self.ms <= now["host"]

        def elapsed_time(self, end):
            return end.ms - self.ms

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    monkeypatch.setattr(timing, "keep_gpu_busy", enqueue)
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now["host"] / 1e3)
    result = timing.time_steps({"step": step}, 3, flush_cache=lambda: enqueue(0.1))["step"]
    assert result.hides_host != synchronises
    assert result.host_ms == pytest.approx(2)
    assert result.kernel_ms == pytest.approx(2.5 if synchronises else 0.5)
    assert 2 < result.wall_ms < 2.501


def test_every_engine_is_checked_and_one_that_fails_spares_the_others(card):
    def raising(error):
        def function(x):
            raise error

        return function

    engines = {
        "torch": lambda x: x + x,
        "wrong": lambda x: x + x.detach(),
        "broken": raising(ValueError("no such op")),
        "picky": raising(ValueError("engine='picky' cannot run this call")),
    }
    peers = {"hungry": raising(torch.OutOfMemoryError()), "torch": lambda x: 2 * x}
    trial = Trial("", "", {}, lambda name: Case("", [(8,)], engines[name], peers, 16), [*engines])
    record = {"faults": []}
    time_trial(trial, card, 1, record)
    assert record["faults"] == [
        "wrong has a relative error of 0.5",
        "broken raised ValueError: no such op",
    ]
    timed = ["step", "forward"]
    assert [*map(list, record["engines"].values())] == [timed, timed, [], ["declined"]]
    assert [*map(list, record["stock"].values())] == [["declined"], timed]


def test_a_journal_goes_on_after_the_row_that_ended_it(card, tmp_path):
    path, calls = tmp_path / "rows.json", []
    errors = {"crashes": RuntimeError("illegal address"), "late": KeyboardInterrupt()}

    def statuses():
        return [row["status"] for row in json.loads(path.read_text())["ops"]["rows"].values()]

    def measure(name):
        calls.append(name)
        assert statuses()[names.index(name)] == "failed"  # Should the process die now.
        if name in errors:
            raise errors.pop(name)

    def work(retries):
        rows = {name: lambda _, name=name: measure(name) for name in names}
        return Journal(path, "ops", {}).work_through(rows, retries), statuses()

    names = ["good", "crashes", "late"]
    assert work(retries=True) == (False, ["passed", "failed", "pending"])
    assert work(retries=False) == (False, ["passed", "failed", "pending"])
    assert work(retries=True) == (True, ["passed"] * 3)
    assert calls == ["good", "crashes", "late", "late", "crashes"]


def workload(**engines):
    training = tiny(unchanged)
    return Workload("tiny", training.build, lambda: training.batches()[0], engines)


def test_a_model_that_lacks_a_module_is_reported_as_not_run(card, tmp_path):
    needy = replace(workload(), needs=["no_such_module"])
    rows = {"net": lambda record: time_workload(needy, card, 1, tmp_path / "routes.json", record)}
    assert Journal(tmp_path / "models.json", "ops", {}).work_through(rows, retries=True)
    (row,) = json.loads((tmp_path / "models.json").read_text())["ops"]["rows"].values()
    assert row == {"status": "not run", "faults": ["it needs no_such_module"]}


def test_a_wrong_gradient_is_a_fault_in_either_mode(card, tmp_path):
    def doubled(model):
        model[0].weight.register_hook(lambda gradient: 2 * gradient)
        return model

    record = {"faults": []}
    time_workload(
        workload(auto=unchanged, wrong=doubled), card, 1, tmp_path / "routes.json", record
    )
    assert [fault.split(", ")[:2] for fault in record["faults"]] == [
        ["wrong", "eager"],
        ["wrong", "graph"],
    ]
    assert list(record["engines"]) == ["auto", "wrong", "tuned"]
    assert (tmp_path / "routes.json").exists()


def test_a_graph_that_replays_nothing_is_a_fault(card, tmp_path, monkeypatch):
    monkeypatch.setattr(Graph, "replay", lambda _: None)
    record = {"faults": []}
    time_workload(workload(), card, 1, tmp_path / "routes.json", record)
    assert record["faults"] == ["stock, graph, has a gradient that is off by inf"]
