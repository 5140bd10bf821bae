"""What earlier releases stored must still open. Add a folder for each version; never edit one.

Each holds a run that logged 8 steps, and its checkpoint of step 4.
"""

import shutil

import pytest

from tests.support.jobs import Output
from tests.support.processes import ROOT, Forked


@pytest.mark.parametrize("stored", sorted(ROOT.glob("tests/stored/v*")), ids=lambda path: path.name)
def test_a_stored_run_freezes_and_resumes_with_the_same_data_and_dropout(stored, tmp_path):
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    Forked("harness.freeze", "--checkpoint=run", "--output_file=m.pb", cwd=tmp_path).result().ok()
    Forked("harness.bert_pretrain", "--flagfile=job.flags", cwd=tmp_path).result().ok()
    losses = Output(tmp_path / "run").column("total_loss")
    assert losses[8:] == pytest.approx(losses[4:8], abs=5e-5)
