"""Checks that numbered data files, such as `part-00002-of-00008`, form one complete set.

The ranks decide this together, since each host may hold a part of the set on its own disk.
"""

import functools
import logging
import os
from typing import Any

from harness.checkpoints.manifest import Manifest
from harness.cluster.base import Cluster
from harness.data import channels, discovery
from harness.data.corpus import Corpus
from harness.data.file_source import FileSource
from harness.errors import InputError
from harness.training.run_plan import RunPlan

log = logging.getLogger(__name__)

_FLAG = "allow_missing_shards"
# The manifest's key that marks a run which began on an incomplete set, in a release without this
# check.
_SETTING = "keeps_its_shards"


def require_whole(
    plan: RunPlan, cluster: Cluster, earlier: Manifest | None, positions: dict[str, Any]
) -> dict[str, bool]:
    """Raises `InputError` if an input's numbered shards are incomplete, or mix two sets.

    Shards are files named like `part-00002-of-00008`. A resumed run that began on such files, in a
    release without this check, only gets a warning.

    Args:
        plan: The run's flags and opened inputs.
        cluster: The ranks, all of which must call this.
        earlier: The manifest of the checkpoint being resumed, or None. Only the chief has it.
        positions: That checkpoint's positions in the training data, by the data's fingerprint.

    Returns:
        Settings for the new manifest, which mark a run that only got the warning, so that it can be
        resumed again. Otherwise the dict is empty.
    """
    inputs = (plan.train, plan.validation, plan.eval, plan.predict)
    sources = dict.fromkeys(x.source for x in inputs if x and isinstance(x.source, FileSource))
    settings = {}
    for source in sources:
        faults = cluster.gather(own := _fault(source.corpus, plan, cluster))
        if not any(faults):
            continue
        began_so = cluster.from_chief(lambda: plan.options.do_train and _is_older(earlier))
        if plan.train and source is plan.train.source:
            began_so = began_so and source.in_order(None, positions).fingerprint in positions
        settings[_SETTING] = True
        cluster.together(functools.partial(_report, own, began_so))
    return settings


def _is_older(manifest: Manifest | None) -> bool:
    return bool(manifest and (_FLAG not in manifest.flags or manifest.settings.get(_SETTING)))


def _report(fault: tuple[str, str] | None, began_so: bool) -> None:
    if fault and not began_so:
        raise InputError(" ".join(fault))
    if fault:
        log.warning("%s The run began on these files, and goes on with them.", fault[0])


def _fault(corpus: Corpus, plan: RunPlan, cluster: Cluster) -> tuple[str, str] | None:
    """Returns two sentences, a problem with the numbered files of `corpus` and its remedy, or None.

    The problem is that shards such as `part-00002-of-00008` are missing, or that two sets of them
    are mixed. A shard that another rank has is not missing, so every rank must call this. `plan`
    tells whether --allow_missing_shards is set.
    """
    is_meant = plan.options.allow_missing_shards or channels.holding_a_part(corpus.paths[0])
    absent = [] if is_meant else discovery.missing_shards(corpus.listed)
    if any(cluster.gather(bool(absent))):
        names = [os.path.basename(path) for path in corpus.paths]
        held = {name for theirs in cluster.gather(names) for name in theirs}
        # This rank's own names do not count, since another of its directories may have a file of
        # the same name.
        elsewhere = held - set(names)
        absent = [path for path in absent if os.path.basename(path) not in elsewhere]
    if absent:
        return (
            f"{corpus.flag}: {discovery.describe_missing(absent)}",
            f"Restore the missing files, or add --{_FLAG} to use only the others.",
        )
    if mixed := discovery.describe_mixed_sets(corpus.listed):
        return (
            f"{corpus.flag}: {mixed}",
            "Remove the old set, or put each set in its own directory.",
        )
    return None
