"""How the changes of a job's variables are judged, on made-up runs."""

import numpy as np
import pytest

from harness.verify.job.changes import Changes
from harness.verify.job.history import History, Runs
from harness.verify.job.verdict import Judgement
from harness.verify.outcome import Verdict
from harness.verify.probe.notes import Notes

# Adam's first step has the same size for every value. Here are two variables of 64 values each.
STEP = np.random.default_rng(0).choice([-1e-3, 1e-3], 128)


def reversed_at(*places):
    return np.where(np.isin(np.arange(128), places), -STEP, STEP)


@pytest.fixture
def changes(tmp_path_factory):
    """Returns a function that judges runs, given each one's change."""

    def history(change):
        notes = Notes(str(tmp_path_factory.mktemp("run")))
        start = notes.save(np.zeros(128))
        item = {"shape": [64], "dtype": "float32", "is_trained": True}
        notes.data["variables"] = [
            {**item, "name": f"w{n}", "paired": n, "start": [start, 64 * n, 64]} for n in (0, 1)
        ]
        listed = [[0, 64, 0], [1, 64, 0]]
        notes.data["updates"] = [
            {"sketches": notes.save(change), "variables": listed, "losses": []}
        ]
        return History(notes)

    def judge(ours, coarse=STEP, noise=STEP):
        return Changes(Runs(history(STEP), history(noise), [history(coarse)], history(ours)))

    return judge


@pytest.fixture
def differing(changes):
    return lambda *runs, **more: [gap.index for gap in changes(*runs, **more).differences()]


def test_a_few_reversed_steps_pass_only_if_the_reference_has_some(differing):
    assert differing(reversed_at(3, 9)) == [0]
    assert differing(reversed_at(3, 9), coarse=reversed_at(100)) == []


@pytest.mark.parametrize("ours", [reversed_at(1, 2, 3, 4), np.append(STEP[:64] * 1.01, STEP[64:])])
def test_reversed_steps_in_the_reference_excuse_no_more_than_that(differing, ours):
    assert differing(ours, coarse=reversed_at(100)) == [0]


def test_a_variable_that_is_mostly_noise_has_no_pattern(differing):
    noise = np.append(STEP[:64], STEP[64:] + np.roll(STEP[64:], 1) * 0.1)
    assert differing(np.append(STEP[:64], STEP[64:] * 0.5), noise=noise) == []


@pytest.mark.parametrize(("error", "found"), [(3e-5, []), (3e-4, [0])])
def test_one_value_may_be_off_by_a_few_times_the_reference_s_worst(differing, error, found):
    places = np.arange(128)
    assert differing(STEP + error * (places == 3), coarse=STEP + 1e-5 * (places == 5)) == found


@pytest.mark.parametrize(("error", "noise", "calm"), [(1e-5, 0.1, 1), (0.01, 0.1, 0), (0, 0.5, 0)])
def test_more_noise_is_calm_if_our_side_is_far_closer(changes, error, noise, calm):
    other = np.roll(STEP, 1)
    assert changes(STEP + error * other, noise=STEP + noise * other).calm_updates() == calm


def test_a_late_fault_that_only_a_wild_coarse_run_excuses_is_no_match(tmp_path_factory):
    def history(second_change):
        notes = Notes(str(tmp_path_factory.mktemp("run")))
        item = {"name": "w", "shape": [128], "dtype": "float32", "is_trained": True, "paired": 0}
        start = [notes.save(np.zeros(128)), 0, 128]
        notes.data["variables"] = [{**item, "fingerprint": 0, "start": start}]
        notes.data["updates"] = [
            {"sketches": notes.save(x), "variables": [[0, 128, 0]], "losses": []}
            for x in (STEP, second_change)
        ]
        return History(notes)

    def verdict(ours):
        same, wild = history(2 * STEP), history(2 * STEP[::-1])
        return Judgement(Runs(same, same, [wild], history(ours))).verdict()[0]

    assert verdict(2 * STEP) is Verdict.MATCH
    assert verdict(2 * STEP + np.roll(STEP, 1)) is Verdict.INCONCLUSIVE
