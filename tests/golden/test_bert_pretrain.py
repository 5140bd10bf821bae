"""Our numbers against those of the original programs on TensorFlow 1.15."""

import json
import re
import shutil
import sys

import numpy as np
import pytest

from tests.support.jobs import GLOO, Output, read_checkpoint
from tests.support.processes import Command, Forked


@pytest.fixture
def out(tmp_path):
    return Output(tmp_path / "out")


def flags_for(out):
    return ["--flagfile=flagfile.txt", f"--output_dir={out}", f"--dllog_path={out}/dllog.json"]


def run(case, out, *extra):
    return Forked("harness.bert_pretrain", *flags_for(out), *extra, cwd=case).result().ok()


def assert_matches(case, out, losses="losses"):
    expected = json.loads((case / "expected.json").read_text())
    tolerance = expected["tolerance"]
    if "eval_results" in expected:
        assert list(out.results()) == list(expected["eval_results"])
        assert out.results() == pytest.approx(
            expected["eval_results"], abs=tolerance["eval_results"]
        )
    if "losses" not in expected:
        return
    columns = {losses: "total_loss", "mlm_losses": "mlm_loss", "nsp_losses": "nsp_loss"}
    for name, key in {**columns, "learning_rates": "learning_rate"}.items():
        if name in expected:
            bound = tolerance.get(name, tolerance["losses"])
            assert out.column(key) == pytest.approx(expected[name], abs=bound)
    assert out.column("step") == list(range(11 - len(expected[losses]), 11))

    ours, theirs = out.tensors(), read_checkpoint(case / expected["final_checkpoint"])
    assert {k: (x.shape, x.dtype) for k, x in ours.items()} == {
        k: (x.shape, x.dtype) for k, x in theirs.items()
    }
    assert ours["global_step"] == expected["global_step"]
    for name, value in theirs.items():
        is_scratch = name.endswith("/accum") or name in ("local_step", "batch_finite")
        if not is_scratch and name not in expected["skip_tensors"]:
            bound = tolerance.get(name.rpartition("/")[2], tolerance["weights"])
            np.testing.assert_allclose(ours[name], value, rtol=0, atol=bound, err_msg=name)


@pytest.mark.parametrize(
    "name",
    [
        *("google/eval", "google/train", "albert/eval", "albert/train"),
        *("nvidia/lamb", "nvidia/adam", "nvidia/lamb_accum2"),
    ],
)
def test_from_the_originals_flagfile(golden, out, name):
    run(golden / name, out)
    assert_matches(golden / name, out)


@pytest.mark.parametrize("name", ["google/train", "nvidia/lamb_accum2"])
def test_with_the_compiled_kernels_of_a_long_run(golden, out, name):
    run(golden / name, out, "--force_xla").says("XLA on")
    assert_matches(golden / name, out)


def test_resuming_googles_directory(golden, out):
    case = golden / "google/train"
    out.path.mkdir()
    for path in (case / "mid").iterdir():
        shutil.copyfile(path, out / path.name)
    run(case, out).says("(step 5) overrides --init_checkpoint", "a new epoch begins")
    assert_matches(case, out, "losses_after_resume")


@pytest.mark.ranks
def test_on_two_ranks(golden, out):
    case = golden / "nvidia/lamb_accum2"
    launch = (*GLOO, "-np", "2", sys.executable, "-m", "harness.bert_pretrain")
    Command(*launch, *flags_for(out), "--learning_rate=5e-3", cwd=case).result().ok()
    assert_matches(case, out)


def test_logs_keep_nvidias_layout(golden, out):
    case = golden / "nvidia/lamb"
    result = run(case, out, "--verbose_logging")
    ours, theirs = out.log(), Output(case).log()
    for own, original in zip(ours[:12], theirs[:12], strict=True):
        assert list(own) == list(original) and own["metric"] == original["metric"]
        assert list(own["metadata"]) == list(original["metadata"])
    first = next(record for record in ours if record.get("step") == 1)
    assert list(first) == list(theirs[12])
    assert list(first["data"])[:6] == list(theirs[12]["data"])
    assert list(out.summary())[:3] == list(Output(case).summary())

    def shapes(text):
        return [re.sub(r"[\d.]+", "N", line) for line in text.splitlines() if line[:4] == "DLL "]

    originals = shapes((case / "stdout.txt").read_text())
    for own, original in zip(shapes(result.output), originals, strict=False):
        assert own.startswith(original)
    assert len(shapes(result.output)) >= len(originals) == 13
