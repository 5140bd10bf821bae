"""Made-up DLLogger files, and ways to report on them."""

import contextlib
import io
import json
import logging
import runpy
import sys
from unittest import mock

from tests.support.processes import Result


def line(step, **data):
    times = {"timestamp": "1.5", "datetime": "2020-01-01 00:00:01.500000", "elapsedtime": "0.5"}
    return "DLLL " + json.dumps({**times, "type": "LOG", "step": step, "data": data})


def unit(name):
    record = {"type": "METADATA", "metric": "throughput_train", "metadata": {"unit": f"{name}/s"}}
    return "DLLL " + json.dumps(record)


def begin(start_step=0, **flags):
    usual = {"log_version": 1, "do_train": True, "ranks": 1, "global_batch": 8}
    return line("PARAMETER", **{**usual, "start_step": start_step, **flags})


def updates(steps, rate=100.0, loss=lambda step: 1 / step):
    return [
        line(step, throughput_train=rate, total_loss=loss(step), learning_rate=step / 1000)
        for step in steps
    ]


def timing(**changes):
    """Ten seconds of one rank that only computes."""
    idle = {"input_wait": [0], "all_reduce": [0], "saving": 0, "evaluation": 0}
    return line("TIMING", **{"stage": "train", "examples": 1000, "seconds": 10, **idle, **changes})


def finished(rate=100.0, timed=None, **flags):
    middle = [*updates(range(1, 11), rate), *([] if timed is None else [timing(**timed)])]
    return [unit("things"), begin(**flags), *middle, line([], throughput_train=rate)]


def write(directory, lines):
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "dllog.json").write_text("".join(f"{text}\n" for text in lines))
    return directory


def in_process(module, *arguments):
    """`python -m module`, for programs that leave the process as it was. Also gives stdout."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8"), io.StringIO()
    with (
        mock.patch.object(sys, "argv", [module, *map(str, arguments)]),
        mock.patch.multiple(logging.getLogger("harness"), handlers=[], propagate=True),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        except SystemExit as ending:
            status = ending.code
    out.seek(0)
    printed = out.read()
    result = Result(status, printed + err.getvalue())
    result.printed = printed
    return result


def report(*arguments):
    return in_process("harness.report", *arguments)


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text, parse_constant=refuse)


def runs(*arguments):
    return strict_json(report(*arguments, "--json").ok().printed)["runs"]


def timings(out, stage):
    found = [record["data"] for record in out.log() if record.get("step") == "TIMING"]
    return [data for data in found if data["stage"] == stage]
