"""Recordings from other machines. The stored ones are of format version 1: never edit them."""

import io
import json
import zipfile

import numpy as np
import pytest

from tests.support.old_code import write
from tests.support.processes import python
from tests.support.verifying import RECORDINGS, Verification, run_alone


def replay(recording, script, *arguments, cwd):
    flag = f"--recording={RECORDINGS / recording}"
    return Verification(flag, RECORDINGS / script, *arguments, cwd=cwd)


def test_a_bare_tensorflow_records_with_one_file_and_that_replays(old_python, tmp_path):
    python("harness.verify", "--write_recorder=recorder.pyz", cwd=tmp_path).ok()
    run_alone(old_python, "-c", "import harness", cwd=tmp_path).says("No module named")
    script, secret = RECORDINGS / "session.py", "--password=hunter2hunter2"
    command = ("recorder.pyz", "--updates=2", "--seed=5", script, "0.02", secret)
    run_alone(old_python, *command, cwd=tmp_path).ok()
    assert sorted(x.name for x in tmp_path.iterdir()) == ["recorder.pyz", "recording.zip"]
    with zipfile.ZipFile(tmp_path / "recording.zip") as archive:
        for name in archive.namelist():
            assert b"hunter2" not in archive.read(name)
            if not name.endswith(".json"):
                np.load(archive.open(name), allow_pickle=False)
    replay(tmp_path / "recording.zip", script, "0.02", cwd=tmp_path).gives("match", "2 updates")


def test_the_recorder_replaces_no_other_zip_file(old_python, tmp_path):
    python("harness.verify", "--write_recorder=recorder.pyz", cwd=tmp_path).ok()
    np.savez(tmp_path / "data.npz", rows=[1, 2])
    command = ("recorder.pyz", "--output=data.npz", RECORDINGS / "session.py", "0.02")
    run_alone(old_python, *command, cwd=tmp_path).fails("data.npz", "no recording")
    assert list(np.load(tmp_path / "data.npz")["rows"]) == [1, 2]


def test_a_stored_recording_of_python_3_6_shows_a_fault_at_its_line(tmp_path):
    done = replay("session.zip", "session.py", "0.0101", cwd=tmp_path)
    done.gives("different", "update 1", "table", "Adam/learning_rate", "session.py:15", "0.0101")
    assert done.report["updates"][0]["loss_error"] < 1e-6


@pytest.mark.parametrize(
    ("fault", "differing"), [("batch_norm", "moving_mean"), ("clipnorm", "kernel")]
)
def test_another_keras_is_told_from_keras_2_2(fault, differing, tmp_path):
    done = replay(f"{fault}.zip", "keras_fit.py", fault, "tf.keras", cwd=tmp_path)
    done.gives("different", "update 1", differing, "keras_fit.py:")
    assert done.report["updates"][0]["loss_error"] < 1e-6


def test_fit_of_tensorflow_2_matches_and_an_ignored_rate_does_not(tmp_path):
    replay("tf2_fit.zip", "tf2_fit.py", cwd=tmp_path).gives("match", "2.4.4", "4 of 4 trained")
    done = replay("tf2_fit.zip", "tf2_fit.py", "ignored", cwd=tmp_path)
    done.gives("different", "update 1", "learning_rate starts at 0.01")


def test_a_failure_under_harness_is_a_difference(tmp_path):
    script = write(tmp_path / "job.py", "raise KeyError('of today')")
    done = replay("session.zip", script, cwd=tmp_path)
    done.gives("different", "fails under harness", "KeyError: 'of today'", "another file")
    assert "    KeyError: 'of today'" in done.result.output.splitlines()


def test_a_script_that_makes_fewer_updates_is_different(tmp_path):
    source = (RECORDINGS / "session.py").read_text().replace("range(20)", "range(2)")
    done = replay("session.zip", write(tmp_path / "job.py", source), cwd=tmp_path)
    done.gives("different", "makes 3 updates, and harness 2")


def pickled(_):
    np.save(file := io.BytesIO(), np.array([print], object))
    return file.getvalue()


@pytest.mark.parametrize(
    ("member", "change", "phrase"),
    [
        ("recording.json", lambda x: json.dumps({**json.loads(x), "version": 2}), "version 2"),
        ("recording.json", lambda x: "[]", "no recording"),
        ("noise/notes.json", lambda x: x[:-9], "damaged"),
        ("reference/notes.json", lambda x: "[" * 100_000, "damaged"),
        ("reference/0.npy", pickled, "damaged"),
        ("coarse-up/1.npy", lambda x: x[:-9], "damaged"),
    ],
)
def test_a_bad_recording_is_refused(member, change, phrase, tmp_path):
    with (
        zipfile.ZipFile(RECORDINGS / "session.zip") as good,
        zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad,
    ):
        for name in good.namelist():
            bad.writestr(name, change(good.read(name)) if name == member else good.read(name))
    replay(tmp_path / "bad.zip", "session.py", cwd=tmp_path).result.fails("--recording", phrase)


def test_a_recording_that_was_cut_short_is_refused(tmp_path):
    (tmp_path / "cut.zip").write_bytes((RECORDINGS / "session.zip").read_bytes()[:5000])
    replay(tmp_path / "cut.zip", "session.py", cwd=tmp_path).result.fails("cut.zip", "Copy it")
