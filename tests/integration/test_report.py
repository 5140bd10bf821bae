"""`harness.report`: its figures, its forms and its check for regressions."""

import csv
import html
import io
import math
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import browser
from tests.support.logs import (
    begin,
    finished,
    line,
    report,
    runs,
    strict_json,
    unit,
    updates,
    write,
)

HOSTILE = "=1+1 <img src=x onerror=\"document.title='run'\"> <b>[bold]:smile:&amp;\x1b[2J"
CLOSER = "</script><script>document.title='run'</script>"


def test_shares_of_the_time_and_of_the_peak(tmp_path):
    waits = {"input_wait": [0, 1, 2], "all_reduce": [4, 1, 4], "saving": 2, "evaluation": 8}
    work = {"flops": 3e12, "peak_flops_per_second": 1.2e12, "latency_ms": {"p50": 80}}
    (run,) = runs(write(tmp_path, finished(timed={**waits, **work}, ranks=3)))
    assert list(run["time_shares"].values()) == pytest.approx([0.3, 0.05, 0.15, 0.1, 0.4])
    assert run["slowest_rank"] == pytest.approx({"rank": 1, "delay": 0.15, "input_wait": 0.05})
    assert (run["flops_per_second"], run["share_of_peak"]) == (3e11, 0.25)
    table = re.sub(" +", " ", report(tmp_path).ok().printed)
    for row in ("Throughput 100 things/s", "Model FLOP/s 300 GFLOP/s", "Share of peak 25.0%"):
        assert row in table
    assert "Update p50, ms 80" in table and "Update p99, ms -" in table


TWO = {"input_wait": [0, 0]}


@pytest.mark.parametrize(
    ("timed", "flags", "named", "remedy"),
    [
        ({"input_wait": [3]}, {}, "Input is", "--intra_op_threads"),
        ({"saving": 5}, {}, "Saving is", "--save_checkpoints_steps"),
        ({"saving": 2, "evaluation": 5}, {}, "Evaluation is", "--eval_every_steps"),
        ({**TWO, "all_reduce": [4, 4]}, {}, "The all-reduce is", "--fp16_allreduce"),
        (
            {**TWO, "all_reduce": [4, 4]},
            {"num_accumulation_steps": 4},
            "The all",
            "try --allreduce",
        ),
        ({**TWO, "all_reduce": [5, 0.1]}, {}, "Rank 1 is", "other work"),
        (
            {"input_wait": [0, 5], "all_reduce": [5, 0.1]},
            {},
            "Input is",
            "50% of the time on rank 1",
        ),
        ({"saving": 0.5}, {"device": "gpu", "precision": "float32"}, "Computing is", "--amp"),
        ({"flops": 1, "peak_flops_per_second": 1}, {}, "Computing is", "a larger batch"),
        (None, {}, "This log does not say", "--profile_steps"),
    ],
)
def test_the_bottleneck(tmp_path, timed, flags, named, remedy):
    ranks = len((timed or {}).get("input_wait", [0]))
    (run,) = runs(write(tmp_path, finished(timed=timed, ranks=ranks, **flags)))
    assert run["bottleneck"].startswith(named) and remedy in run["bottleneck"]


def test_scaling_compares_only_runs_of_one_job(tmp_path):
    places = [
        write(tmp_path / "one/run", finished(100, size="small", output_dir="a")),
        write(tmp_path / "four/run", finished(360, size="small", ranks=4, global_batch=32)),
        write(tmp_path / "split", finished(150, size="small", ranks=2, output_dir="b")),
        write(tmp_path / "large", finished(50, size="large", ranks=2, global_batch=16)),
    ]
    found = strict_json(report(*places, "--json").ok().printed)
    scaled = {run["name"]: run["scaling"] and run["scaling"]["efficiency"] for run in found["runs"]}
    assert scaled == {"one/run": None, "four/run": 0.9, "split": 0.75, "large": None}
    assert found["differing_flags"] == ["global_batch", "ranks", "size"]


@settings(max_examples=25)
@given(st.integers(1, 200), st.integers(0, 99))
def test_the_gate_fails_beyond_its_limit_and_only_then(tmp_path_factory, rate, limit):
    root = tmp_path_factory.mktemp("gate")
    old, new = write(root / "old", finished(100)), write(root / "new", finished(rate))
    result = report(new, "--baseline", old, "--max_slowdown", f"{limit}%", "--json")
    assert result.status == int(100 - rate > limit)
    (change,) = strict_json(result.printed)["baseline"]["changes"]
    assert change["slowdown"] == pytest.approx(1 - rate / 100)


def test_the_gate_never_passes_for_lack_of_figures(tmp_path):
    old = write(tmp_path / "old", [*finished(), line([], throughput_val=50)])
    slow = write(tmp_path / "slow", [*finished(96), line([], throughput_val=40)])
    short = write(tmp_path / "short", [begin(), *updates([1, 2]), line([], throughput_val=50)])
    page = tmp_path / "page.html"
    report(slow, f"--baseline={old}", f"--html={page}").fails(
        "evaluation is 20.0% slower", status=1
    )
    assert "over the limit of 5%" in page.read_text()
    report(short, f"--baseline={old}").fails("short/dllog.json", "no training throughput")
    report(old, f"--baseline={short}").fails("short/dllog.json", "no training throughput")
    other = write(tmp_path / "other", [*finished(), unit("pages")])
    report(other, f"--baseline={old}").fails("counts things", "counts pages")
    report(slow, "--max_slowdown=5%").fails("--baseline", "no baseline")
    report(slow, "--baseline=").fails("--baseline", "no baseline")
    report(slow, "--basline", old).fails("--basline", "not a flag")
    for limit in ("5", "0.05", "100%", "-5%", "nan%"):
        flag = f"--max_slowdown={limit}"
        report(slow, f"--baseline={old}", flag).fails(flag, "not valid", "percent")


def test_bad_command_lines_lose_nothing(tmp_path):
    log = write(tmp_path, finished()) / "dllog.json"
    before = log.read_bytes()
    report("--html", log, tmp_path).fails("--html", str(log), "not an .html file")
    report().fails("no run", "RUN_OR_LOG")
    report(log, "--json", "--csv").fails("--json", "--csv", "both print")
    report(log, f"--html={log}/page.html").fails("--html: cannot create")
    assert log.read_bytes() == before


@pytest.fixture
def hostile(tmp_path):
    diverged = updates(range(11, 14), loss=lambda step: math.nan if step == 12 else math.inf)
    scores = line(13, **{f"eval_{CLOSER}": 0.5, "eval_loss": math.nan})
    lines = [*finished(timed={}, note=CLOSER, rate_of="-1"), *diverged, scores, unit(CLOSER)]
    return (
        write(tmp_path / HOSTILE, lines),
        write(tmp_path / "plain", finished(note="@SUM(A1)\n\ud800", rate_of=math.inf)),
    )


def test_text_stays_text_in_the_terminal_and_the_csv(hostile):
    shown = report(*hostile).ok().says("<b>[bold]:smile:&amp;\\x1b[2J", "not finite at step 11")
    assert "\x1b" not in shown.output
    first, second = csv.DictReader(io.StringIO(report(*hostile, "--csv").ok().printed))
    assert first["name"].startswith("'=1+1 <img") and first["flags.rate_of"] == "'-1"
    assert second["flags.note"] == "'@SUM(A1)\\n\\ud800"
    assert (first["version"], first["loss"], second["train.throughput"]) == ("1", "", "100.0")
    run, _ = runs(*hostile)
    assert (run["name"], run["loss"], run["scores"]) == (HOSTILE, None, {CLOSER: 0.5, "loss": None})


def test_the_page_holds_the_curves_and_no_markup_of_the_users(hostile, tmp_path):
    report(*hostile, "--html", page := tmp_path / "new folder/page.html").ok()
    before, *scripts = page.read_text().split("<script>")
    assert len(scripts) == 2 and not re.search("<img|<b>|<link|<script", before)
    assert html.escape(CLOSER) in before and "Flags that differ" in before
    loss, rate, speed, *scores = (
        strict_json(html.unescape(x)) for x in re.findall('data-figure="(.*?)"', before)
    )
    assert loss["data"][0]["y"][9:] == [0.1, None, None, None] and len(scores) == 2
    assert rate["data"][1]["y"][:2] == [0.001, 0.002] and speed["data"][1]["y"] == [100] * 10


def test_chromium_draws_the_page(hostile, tmp_path):
    report(*hostile, "--html", page := tmp_path / "page.html").ok()
    drawn = browser.drawn(page)
    assert "<title>Training report: 2 runs</title>" in drawn
    assert len(re.findall('<div data-figure=[^>]* class="js-plotly-plot"', drawn)) == 5
    assert drawn.count('class="js-line"') >= 6 and not re.search("<img|<b>", drawn)
