"""What earlier releases stored must still open. Add a folder for each version; never edit one.

Each holds a run that logged 8 steps, and its checkpoint of step 4 with a frozen graph of that.
"""

import shutil

import numpy as np
import pytest

from harness.checkpoints import rank_states
from tests.support.exports import run_export
from tests.support.jobs import Output
from tests.support.processes import ROOT, Forked


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/v*")), ids=lambda path: path.name)
def test_a_stored_run_freezes_and_resumes_with_the_same_data_and_dropout(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    Forked("harness.freeze", "--checkpoint=run", "--output_file=m.pb", cwd=tmp_path).result().ok()
    ids = np.int32([range(1, 17)])
    inputs = {"input_ids": ids, "input_mask": np.sign(ids), "segment_ids": ids % 2}
    np.savez(tmp_path / "in.npz", **inputs)
    flags = ("--model=frozen.pb", "--output_file=out.npz", "in.npz")
    Forked("harness.predict", *flags, cwd=tmp_path).result().ok()
    for name, value in run_export(tmp_path / "m.pb", inputs).items():
        np.testing.assert_allclose(np.load(tmp_path / "out.npz")[name], value, atol=1e-5)
    Forked("harness.bert_pretrain", "--flagfile=job.flags", cwd=tmp_path).result().ok()
    losses = Output(tmp_path / "run").column("total_loss")
    assert losses[8:] == pytest.approx(losses[4:8], abs=5e-5)


def test_stored_states_of_ranks_open():
    """Of 3 steps on 2 ranks, with dropout."""
    states = rank_states.read(ROOT / "tests/stored/ranks/v1")
    assert [(x.input_seed, x.batches) for x in states] == [(7, 3), (7, 3)]
    assert all(x.iterator and x.random for x in states) and states[0].random != states[1].random
    assert not any(x.keeps_own_stream or x.variables for x in states)


def test_stored_variables_of_ranks_open():
    """Of 3 steps on 2 ranks, with a local variable and an untrained one that differs by rank."""
    chief, other = rank_states.read(ROOT / "tests/stored/ranks/v2")
    assert set(chief.variables) == {"carried", "count_1"}
    assert set(other.variables) >= {"carried", "centre", "count_1"}
    assert chief.variables["carried"] != other.variables["carried"] and other.iterator
