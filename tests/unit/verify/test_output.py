"""The terminal's lines, the JSON file and the page of `harness.verify`."""

import dataclasses
import errno
import html
import io
import math
import re
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import masking
from harness.errors import HarnessError, InputError
from harness.verify import output
from harness.verify.outcome import Outcome, Plot, Table, Verdict
from tests.support import browser
from tests.support.logs import strict_json

HOSTILE = "</script><img src=x onerror=\"document.title='run'\"><b>\x1b[2J\nMATCH: \ud800é"
MATCH = Outcome("job", "train.py", Verdict.MATCH, "All is within the noise.")
LOSSES = [(1, 2.5), (2, np.float32(2.25)), (3, 2.0)]
NOISE = [(1, 0), (2, 1e-7), (3, 1e-3), (4, math.nan)]
ROWS = [[f"{'layer/' * 30}{n}{HOSTILE}", HOSTILE] for n in range(1000)]
DIFFERENT = Outcome(
    "job",
    HOSTILE,
    Verdict.DIFFERENT,
    HOSTILE,
    findings=[f"finding {n} {HOSTILE}" for n in range(40)],
    figures={HOSTILE: HOSTILE},
    notes=[HOSTILE],
    plots=[
        Plot(HOSTILE, HOSTILE, {"old": LOSSES, HOSTILE: LOSSES}, HOSTILE),
        Plot("Noise", "update", {"noise": NOISE}, is_logarithmic=True),
        Plot("Zeros", "update", {"noise": [(1, 0.0)]}, is_logarithmic=True),
        Plot("Empty", "update", {"noise": []}),
    ],
    tables=[Table(HOSTILE, [HOSTILE, HOSTILE], ROWS, frozenset({3, 999}), HOSTILE)],
    details={"errors": np.array([1, np.inf]), "count": np.int64(2), "path": Path("a"), "kind": 1},
)


def test_the_terminal_gets_a_few_harmless_lines(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    output.write(DIFFERENT, tmp_path)
    first, *rest, last = lines = raw.getvalue().decode().splitlines()
    assert first.startswith("DIFFERENT: </script>") and str(tmp_path / "verify.html") in last
    assert len(rest) == 8 and "finding 4" in rest[4] and "35 more" in rest[5]
    assert all(map(str.isprintable, lines))


def test_the_json_is_strict_and_whole(tmp_path):
    output.write(DIFFERENT, tmp_path)
    found = strict_json((tmp_path / "verify.json").read_text())
    assert (found["version"], found["kind"], found["verdict"]) == (1, "job", "different")
    assert (found["summary"], found["findings"]) == (HOSTILE, DIFFERENT.findings)
    assert (found["errors"], found["count"], found["path"]) == ([1, None], 2, "a")
    assert sorted(x.name for x in tmp_path.iterdir()) == ["verify.html", "verify.json"]


def test_secrets_are_masked_everywhere(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(masking, "_known", set())
    outcome = dataclasses.replace(
        MATCH,
        subject="train.py --api_key hunter-one",
        findings=["It reads https://me:hunter-two@host/a."],
        plots=[Plot("Loss", "update", {"hunter-three": LOSSES})],
        tables=[Table("Flags", ["Flag"], [["hunter-three"]])],
        details={"flags": {"db_password": "hunter-three"}, "command": ["a", "--token", "hunter-4"]},
    )
    output.write(outcome, tmp_path)
    for text in (capsys.readouterr().out, *(x.read_text() for x in tmp_path.iterdir())):
        assert "hunter-" not in text and "me:***@host" in text


def test_a_place_that_cannot_take_the_files_is_refused_early(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "verify.json/mine").mkdir(parents=True)
    for place in (tmp_path / "file", tmp_path / "file/below", tmp_path, Path("/proc/self")):
        with pytest.raises(InputError, match=r"--output_dir: .*another path"):
            output.prepare(place)
    assert (tmp_path / "verify.json/mine").exists()


def test_a_full_disk_keeps_the_old_files_and_still_gives_the_verdict(tmp_path, capsys, monkeypatch):
    output.write(MATCH, tmp_path)
    before, write_text = {x: x.read_bytes() for x in tmp_path.iterdir()}, Path.write_text

    def fill(path, text, **options):
        if "json" in path.name:
            raise OSError(errno.ENOSPC, "No space left")
        write_text(path, text, **options)

    monkeypatch.setattr(Path, "write_text", fill)
    with pytest.raises(HarnessError, match=f"{tmp_path}.*No space"):
        output.write(dataclasses.replace(MATCH, verdict=Verdict.INCONCLUSIVE), tmp_path)
    assert {x: x.read_bytes() for x in tmp_path.iterdir()} == before
    assert "INCONCLUSIVE" in capsys.readouterr().out


def test_chromium_draws_every_point_and_no_markup_of_the_users(tmp_path):
    output.write(DIFFERENT, tmp_path)
    drawn = browser.drawn(tmp_path / "verify.html")
    assert "<title>Verification: &lt;/script&gt;" in drawn and "<strong>Different<" in drawn
    assert not re.search("<img|<b>|\x1b", re.sub('="[^"]*"', "", drawn))
    assert drawn.count("<tr>") == 999 and "finding 39" in drawn
    assert re.findall(r'<tr class="failed"><th>[a-z/]+(\d+)', drawn) == ["3", "999"]
    losses, noise, zeros = charts = drawn.split("<figure>")[1:]
    assert [len(re.findall('class="point[ "]', x)) for x in charts] == [6, 3, 1]
    under, over = re.findall(
        r'class="js-line" d="(M[^"]*L[^"]*)".*?stroke-width: ([\d.]+)', losses
    )[:2]
    assert under[0] == over[0] and float(under[1]) > 2 * float(over[1])
    assert html.escape("</script><img", quote=False) in losses.partition("legendtext")[2]
    ticks = re.findall(r'class="ytick"><text[^>]*>([^<]*)', noise)
    assert {"0", "1e-07", "1e-03"} <= set(ticks) and "NaN" in noise and "NaN" not in zeros
