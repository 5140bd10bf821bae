"""Reading DLLogger files: ours, the originals', and damaged ones."""

import itertools
import json
import math
import statistics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.errors import InputError
from harness.report import charts, documents, formatting, log_file
from harness.report import contents as reports
from harness.report.history import History
from tests.support import logs
from tests.support.logs import begin, finished, line, report, runs, updates, write
from tests.support.processes import ROOT


def history(directory):
    return History(directory, log_file.records(directory / "dllog.json"))


def test_the_originals_logs(shared):
    golden = shared / "golden"
    inference, training, bert = runs(golden / "resnet/logs", golden / "bert/nvidia/lamb_accum2")
    assert (inference["unit"], inference["train"]["throughput"]) == ("images", None)
    assert inference["eval"]["throughput"] == pytest.approx(25.8234, abs=1e-4)
    assert inference["eval"]["latency_ms"]["p99"] == pytest.approx(93.6387, abs=1e-4)
    assert inference["eval"]["latency_ms"]["p50"] is None
    assert training["train"]["throughput"] == pytest.approx(1.31779, abs=1e-5)
    assert 1.147 < training["train"]["throughput_p10"] < training["train"]["throughput_p90"] < 1.59
    assert (bert["unit"], bert["ranks"], bert["last_step"]) == ("sequences", None, 11)
    assert bert["train"]["throughput"] == pytest.approx(57.2761, abs=1e-4)
    assert bert["eval"]["throughput"] == pytest.approx(166.2615, abs=1e-4)
    assert set(bert["time_shares"].values()) == {None} and bert["scores"] == {}
    rates = [point.learning_rate for point in history(golden / "bert/nvidia/lamb_accum2").points]
    assert rates[:2] == [0, 0.0033333334]


def test_a_log_of_the_first_release():
    (run,) = runs(ROOT / "tests/stored/v1/run")
    assert run["train"]["throughput"] == pytest.approx(103.05, abs=0.01)
    assert run["train"]["latency_ms"]["mean"] == pytest.approx(4000 / 103.05, abs=0.01)
    assert 0 < run["time_shares"].pop("input_wait") < 0.1
    assert set(run["time_shares"].values()) == {None} and run["share_of_peak"] is None


def test_logs_that_have_only_closing_records(tmp_path):
    rounds = [
        *(line([], train_throughput=0), line([], **{"Precision/mAP": 0.1})),
        *(line([], train_throughput=40), line([], **{"Precision/mAP": 0.2})),
        *(line([], train_throughput=50), line([], **{"Precision/mAP": 0.3})),
        line([], infer_throughput=9, eval_avg_latency=3, **{"eval_99.9%_latency": 7}),
    ]
    untimed = [
        line([], avg_inference_throughput=-1, avg_inference_time=2),
        line([], Average_throughput=-1, **{"Total processed steps": 5}),
        line([], **{"L2 loss": 1, "Total loss": 2.5, "Learning rate": 0.1}),
    ]
    first, second = runs(write(tmp_path / "a", rounds), write(tmp_path / "b", untimed))
    assert (first["train"]["throughput"], first["train"]["throughput_p10"]) == (50, 41)
    assert first["scores"] == {"Precision/mAP": 0.3} and first["eval"]["latency_ms"]["p99.9"] == 7
    assert [x.step for x in history(tmp_path / "a").scores] == [None] * 3
    assert (second["train"]["throughput"], second["eval"]["throughput"]) == (None, None)
    assert (second["loss"], second["scores"]) == (2.5, {})


def test_a_resumed_run_keeps_the_later_of_two_records(tmp_path):
    first = [begin(), *updates(range(1, 9)), line(8, eval_loss=9), *updates([9])]
    second = [begin(6, ranks=2), *updates(range(7, 21), 180, lambda step: -step)]
    evaluation = [begin(20, do_train=False), line([], global_step=20), line([], loss=3)]
    (run,) = runs(write(tmp_path, [*first, *second, *evaluation]))
    assert [x.loss for x in history(tmp_path).points][4:8] == [1 / 5, 1 / 6, -7, -8]
    assert history(tmp_path).scores == [(20, {"loss": 3})]
    assert (run["starts"], run["ranks"], run["train"]["throughput"]) == (3, 2, pytest.approx(180))
    assert "still going" in run["notes"][0]


def test_a_start_from_scratch_hides_the_figures_before_it(tmp_path):
    (run,) = runs(write(tmp_path, [*finished(), begin(), *updates([1, 2])]))
    assert (run["train"]["throughput"], run["last_step"]) == (None, 2)
    (run,) = runs(write(tmp_path, [*finished(), begin(10), *updates([11])]))
    assert run["train"]["throughput"] == 100 and "an earlier one" in run["notes"][0]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 50), st.floats(0.01, 100)), min_size=2, max_size=20))
def test_a_growing_logs_throughput_is_its_examples_over_its_time(tmp_path_factory, intervals):
    counts, seconds = zip(*intervals, strict=True)
    steps = list(itertools.accumulate(counts, initial=5))[1:]
    rates = [8 * count / time for count, time in intervals]
    timed = [line(step, throughput_train=x) for step, x in zip(steps, rates, strict=True)]
    directory = write(tmp_path_factory.mktemp("log"), [begin(), *updates([1, 5], 0.001), *timed])
    speed = reports.read([str(directory)], None, 0).runs[0].train
    assert speed.throughput == pytest.approx(8 * sum(counts) / sum(seconds))
    deciles = statistics.quantiles(rates, n=10, method="inclusive")
    assert (speed.throughput_p10, speed.throughput_p90) == pytest.approx((deciles[0], deciles[-1]))
    assert bool(speed.latency_ms) == (set(counts) == {1})


@settings(max_examples=60)
@given(st.data())
def test_a_log_cut_anywhere_gives_its_whole_lines(tmp_path_factory, data):
    lines = finished(timed={})
    text, path = "\n".join(lines), tmp_path_factory.mktemp("log") / "dllog.json"
    cut = text[: data.draw(st.integers(len(lines[0]), len(text)))]
    whole = [json.loads(x[5:]) for x in cut.split("\n") if x in lines]
    path.write_text(cut)
    assert list(log_file.records(path)) == whole
    path.write_text(cut + lines[2] + "\n")
    assert list(log_file.records(path))[-1] == json.loads(lines[2][5:])


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers(-2, 10**400)
    | st.integers(0, 9)
    | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2)
    ),
    max_leaves=3,
)
KEYS = st.sampled_from(
    [
        "throughput_train",
        "total_loss",
        "learning_rate",
        "total_ips",
        "input_wait",
        "all_reduce",
        "saving",
        "evaluation",
        "seconds",
        "flops",
        "peak_flops_per_second",
        "latency_ms",
        "ranks",
        "global_batch",
        "start_step",
        "do_train",
        "global_step",
        "eval_latency_p90",
        "throughput_val",
        "eval_loss",
        "num_accumulation_steps",
    ]
)
STEPS = st.sampled_from(["PARAMETER", "TIMING", [], [0, 12], 12, 13]) | VALUES


@settings(max_examples=80)
@given(st.lists(st.tuples(STEPS, st.dictionaries(KEYS, VALUES, max_size=4)), max_size=4))
def test_no_values_break_a_report(tmp_path_factory, records):
    usual = {"stage": "train", "seconds": 1, "input_wait": [0], "all_reduce": [0]}
    extra = [line(x, **{**(usual if x == "TIMING" else {}), **data}) for x, data in records]
    root = tmp_path_factory.mktemp("logs")
    places = [write(root / "a", [*finished(), *extra]), write(root / "b", finished(ranks=2))]
    found = reports.read(list(map(str, places)), None, 0)
    assert len(logs.strict_json(documents.as_json(found))["runs"]) == 2
    assert len(documents.as_csv(found).split("\n")) == 3 and formatting.sections(found)
    for chart in [*charts.training(found), *charts.evaluation(found)]:
        json.dumps(chart.figure, allow_nan=False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_as_people_save_it(tmp_path, encoding):
    lines = finished(timed={"saving": 1})
    (clean,) = runs(write(tmp_path / "clean", lines))
    text = "A title\r\n\r\n" + "".join(f"[1,0]<stdout>:{x}  \r\n\r\n" for x in lines)
    (path := tmp_path / "my log.txt").write_bytes(text.encode(encoding))
    assert runs(path) == [{**clean, "name": "my log.txt", "log": str(path)}]


def test_damage_within_a_log_is_named(tmp_path):
    lines = finished()
    assert "damaged" not in report(write(tmp_path, [*lines, lines[3][:40]])).ok().output
    lines[3] = lines[3][:40]
    report(write(tmp_path, lines)).ok().says("1 damaged line(s)", "line 4")


def test_what_is_no_log_is_refused(tmp_path, monkeypatch):
    report(tmp_path).fails(str(tmp_path), "no DLLogger file", "--dllog_path")
    report(tmp_path / "absent").fails("absent", "No such file")
    for lines, *phrases in (
        ([], "no complete DLLogger record"),
        (
            ["DLL 2020-01-01 - Iteration: 1 total_loss : 2"],
            "no complete DLLogger record",
            "JSON log",
        ),
        ([begin(log_version=2)], "version 2", "version 1"),
        (["DLLL " + "[" * 100_000], "line 1 nests deeper than 32"),
        ([begin(x=json.loads("[" * 40 + "]" * 40))], "nests deeper than 32"),
        ([begin(x="x" * 2**20)], "line 1", "over the limit", "characters"),
    ):
        report(write(tmp_path, lines)).fails("dllog.json", *phrases)
    monkeypatch.setattr(log_file, "MAX_BYTES", 100)
    with pytest.raises(InputError, match=r"dllog.json.*limit.* 100 bytes"):
        history(write(tmp_path, finished()))


@settings(max_examples=20)
@given(st.integers(1, 5 * charts.MAX_POINTS), st.data())
def test_a_thinned_curve_keeps_its_end_its_level_and_its_gaps(length, data):
    curve = [(step, 2.0) for step in range(length)]
    gap = data.draw(st.integers(0, length - 1))
    curve[gap] = (gap, math.inf)
    steps, values = zip(*charts.thinned(curve), strict=True)
    assert len(steps) <= charts.MAX_POINTS and steps[-1] == length - 1
    assert values.count(None) == 1 and all(x == pytest.approx(2) for x in values if x is not None)
