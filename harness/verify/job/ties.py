"""Tells a fault from a tie, by comparing the job again from slightly other weights.

Two values in a max pool's window, or a ReLU's input and 0, may be closer than their rounding error.
Each release may then send the gradient another way, and the nudged runs do not always do so too.
Such a tie is an accident of the exact weights, while a fault recurs from any weights near them.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Sequence

from harness.verify.job.changes import Changes, Gap
from harness.verify.job.history import History, Runs, Vector, length
from harness.verify.job.verdict import Judgement, share
from harness.verify.outcome import Verdict
from harness.verify.probe import runs

log = logging.getLogger(__name__)

UNCHECKED = (
    "A tie, as in a max pool, can cause such a difference by chance, and a recording cannot rule "
    "that out. If the script draws its first weights anew each time, record it once more."
)
# In units of the last place, each under 0.05% of a weight. The moved weights may have a tie of
# their own, and only then is the next offset tried.
_OFFSETS = (4096, -4096, 2048)
# A difference is gone if it is this many times smaller. It is the same one if the cosine is this.
_TIMES_SMALLER, _ALIKE = 10, 0.7


def without_tie(judged: Judgement, reference: runs.Side, ours: runs.Side) -> Judgement | None:
    """Returns a judgement from moved weights that finds no difference, if there is one.

    Args:
        judged: The judgement from the recorded weights, whose difference may be a tie.
        reference: What runs the reference.
        ours: What runs the script under harness.
    """
    log.info("Checking that the difference recurs from slightly other weights")
    first = judged.runs
    # A script that cannot train from those weights has not been cleared.
    with contextlib.suppress(runs.ScriptFailed):
        for offset in _OFFSETS:
            repeat = functools.partial(_repeat, offset)
            theirs = repeat(reference, runs.REFERENCE, first.reference)
            own = repeat(ours, "harness", first.ours)
            moved = Runs(theirs, theirs, (), own)
            if not _is_gone(judged, Changes(moved)):
                if _is_alike(judged, moved):
                    break
                continue
            noise = repeat(reference, runs.NOISE, first.noise, 1)
            if (again := Judgement(Runs(theirs, noise, (), own))).first_update:
                coarse = [repeat(reference, k, first.noise, x) for k, x in runs.COARSE.items()]
                again = Judgement(Runs(theirs, noise, coarse, own))
            if again.verdict()[0] is not Verdict.DIFFERENT:
                return again
            if not again.may_be_a_tie():
                break
    return None


def note(judged: Judgement) -> str:
    """Returns the note for a result that `without_tie` has put in the place of `judged`."""
    firsts = judged.first_differences()
    gap = (firsts or judged.first_loss_differences())[0]
    what = f"the change of {judged.name(gap.index)}" if firsts else "the loss"
    return (
        f"From the recorded weights, {what} was {share(gap.share(gap.error))} off in update "
        f"{gap.update}. That did not recur with each weight moved by under 0.05%, so it is put "
        "down to a tie, as in a max pool or at a ReLU's kink. This result is from the moved ones."
    )


def _repeat(offset: int, side: runs.Side, name: str, first: History, nudge: int = 0) -> History:
    """Runs a side from moved weights. `first` is a run of that side from the recorded ones."""
    notes = side.run(f"{name}{offset:+d}", nudge, offset=offset)
    if [x["name"] for x in notes.data["variables"]] != [x["name"] for x in first.variables]:
        raise runs.ScriptFailed("it built other variables.")
    return History(first.notes, notes)


def _is_gone(judged: Judgement, changes: Changes) -> bool:
    """Returns whether all that differs first in `judged` agrees in `changes`, in that update."""
    update = judged.first_update or 0
    losses = [x for x in changes.losses if x.update == update]
    variables_agree = _have_shrunk(judged.first_differences(), changes.in_update(update))
    return variables_agree and _have_shrunk(judged.first_loss_differences(), losses)


def _have_shrunk(differences: Sequence[Gap], gaps: Sequence[Gap]) -> bool:
    """Returns whether `gaps` are within what `differences` allow, and far below the largest."""
    errors = {x.index: x.error for x in gaps}
    limits = [(x.index, x.allowed) for x in differences]
    limits += [(x.index, x.error / _TIMES_SMALLER) for x in differences[:1]]
    return all(errors.get(index, math.inf) <= limit for index, limit in limits)


def _is_alike(judged: Judgement, moved: Runs) -> bool:
    """Returns whether the variable that differs most is off in the same direction in both."""
    if not (firsts := judged.first_differences()):
        return False
    index, update = firsts[0].index, firsts[0].update

    def error(of: Runs) -> Vector:
        own = of.ours.change(judged.changes.ours[index], update)
        return own - of.reference.change(index, update)

    if moved.updates < update:
        return False
    before, after = error(judged.runs), error(moved)
    return bool(before @ after > _ALIKE * length(before) * length(after))
