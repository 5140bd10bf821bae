"""When a difference is put down to a tie, on made-up runs of one update."""

import numpy as np
import pytest

from harness.verify.job import ties
from harness.verify.job.history import History, Runs
from harness.verify.job.verdict import Judgement
from harness.verify.outcome import Verdict
from harness.verify.probe.notes import Notes

STEP, FIRST, SECOND, THIRD, FOURTH = np.random.default_rng(0).normal(size=(5, 256))


class Side:
    """A side whose runs are each off by 1% of the next of `errors`, and then exact."""

    def __init__(self, directories, errors=()):
        self._directories, self.errors = directories, list(errors)

    def run(self, name="", nudge=0, offset=0):
        notes = Notes(str(self._directories.mktemp("run")))
        item = {"name": "w", "shape": [256], "dtype": "float32", "is_trained": True, "paired": 0}
        start = [notes.save(np.zeros(256)), 0, 256]
        notes.data["variables"] = [{**item, "fingerprint": 0, "start": start}]
        change = notes.save(STEP + 0.01 * (self.errors.pop(0) if self.errors else 0))
        notes.data["updates"] = [{"sketches": change, "variables": [[0, 256, 0]], "losses": []}]
        return notes


@pytest.mark.parametrize(
    ("later_errors", "verdict", "unused"),
    [
        pytest.param([0], Verdict.MATCH, 0, id="gone"),
        pytest.param([SECOND, THIRD, 0], Verdict.MATCH, 0, id="other ties"),
        pytest.param([FIRST, 0], None, 1, id="the same fault"),
        pytest.param([0.2 * FIRST, 0], None, 1, id="a weaker fault"),
        pytest.param([SECOND, THIRD, FOURTH, 0], None, 1, id="a random fault"),
    ],
)
def test_only_a_difference_that_goes_away_is_a_tie(tmp_path_factory, later_errors, verdict, unused):
    reference, ours = Side(tmp_path_factory), Side(tmp_path_factory, [FIRST, *later_errors])
    exact = History(reference.run())
    judged = Judgement(Runs(exact, exact, [exact], History(ours.run())))
    assert judged.may_be_a_tie()
    again = ties.without_tie(judged, reference, ours)
    assert (again and again.verdict()[0]) == verdict
    assert len(ours.errors) == unused


def test_another_rate_is_no_tie(tmp_path_factory):
    exact, ours = (History(Side(tmp_path_factory, [x]).run()) for x in (0, STEP))
    judged = Judgement(Runs(exact, exact, [exact], ours))
    assert judged.verdict()[0] is Verdict.DIFFERENT and not judged.may_be_a_tie()
