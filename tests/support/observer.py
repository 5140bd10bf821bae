"""A user's script: it does the runs of a JSON plan with a hook, and reports what the hook saw.

A run has a "program", a "watched" tensor and "flags", in which {rank} is filled in. On the last
rank, "stop_after" requests a stop after that many micro-batches, and "spoil_after" adds
"spoil_with" to a weight.
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import psutil

import harness
from harness.compat import tf
from harness.host import launchers

LAUNCH = launchers.detect()


class Observer(tf.train.SessionRunHook):
    def __init__(self, run):
        self.watched = run["watched"]
        self.run = run if LAUNCH.rank == LAUNCH.size - 1 else {}
        self.report = {"batches": [], "graph_sizes": [], "sessions": 0, "error": None}

    def begin(self):
        self.ids = tf.get_default_graph().get_tensor_by_name(self.watched)
        self.weights = tf.trainable_variables()
        last = self.weights[-1]
        self.spoil = last.assign(last + float(self.run.get("spoil_with", 0)))
        self.report["graph_seed"] = tf.get_default_graph().seed

    def after_create_session(self, session, coord):
        self.report["sessions"] += 1

    def before_run(self, context):
        return tf.train.SessionRunArgs(self.ids)

    def after_run(self, context, values):
        self.report["batches"].append(values.results.tolist())
        self.report["graph_sizes"].append(context.session.graph.version)
        if len(self.report["batches"]) == self.run.get("stop_after"):
            context.request_stop()
        if len(self.report["batches"]) == self.run.get("spoil_after"):
            context.session.run(self.spoil)

    def end(self, session):
        self.report["batch_threads"] = []
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):
                if os.sched_getscheduler(thread.id) == os.SCHED_BATCH:
                    self.report["batch_threads"].append(
                        "main" if thread.id == os.getpid() else "other"
                    )
        content = b"".join(value.tobytes() for value in session.run(self.weights))
        self.report["weights"] = hashlib.sha256(content).hexdigest()


def observe(run):
    observer = Observer(run)
    flags = [flag.replace("{rank}", str(LAUNCH.rank)) for flag in run["flags"]]
    try:
        observer.report["results"] = harness.run(run["program"], flags, hooks=[observer])
    except harness.HarnessError as error:
        observer.report["error"] = str(error)
    return observer.report


if __name__ == "__main__":
    plan = Path(sys.argv[1])
    reports = [observe(run) for run in json.loads(plan.read_text())]
    plan.with_name(f"report-{LAUNCH.rank}.json").write_text(json.dumps(reports))
