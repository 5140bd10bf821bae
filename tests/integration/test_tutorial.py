"""The tutorial's commands, run as they stand but for the length of training."""

import re

import pytest

from tests.support.jobs import Output
from tests.support.processes import ROOT, Command


@pytest.mark.ranks
def test_the_tutorial_takes_text_to_a_served_model(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text())
    script, changes = re.subn("--num_train_steps=1500", "--num_train_steps=200", "".join(blocks))
    assert changes == 1
    (tmp_path / "flags").symlink_to(ROOT / "flags")
    result = Command("bash", "-euc", script, cwd=tmp_path).result().ok()
    result.says("Resuming from", "masked_lm_accuracy = ", "positional [MASK].\t", "It says: ")
    out = Output(tmp_path / "runs/tutorial/run")
    assert out.steps() == [100, 200]
    assert out.results()["masked_lm_loss"] < out.column("mlm_loss")[0] - 1.5
