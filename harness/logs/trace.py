"""Reads and writes the op traces of --profile_steps, and lists the ops that took longest."""

import collections
import json
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.errors import InputError
from harness.storage import atomic, files

MAX_STEPS, MAX_BYTES = 100, 256 << 20
_KINDS_SHOWN, _NODES_SHOWN, _NAME_WIDTH = 12, 8, 90


class Span(NamedTuple):
    """One execution of one op in a profiled training step.

    `node` is the op's name in the graph, and `op` is its type, such as "MatMul". `start` and
    `length` are in microseconds.
    """

    step: int
    device: str
    node: str
    op: str
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length


def read_steps(text: str | None) -> range | None:
    """Parses the value of --profile_steps, and returns the training steps to trace.

    `text` is one step, or the first and the last, as in "10:12". An empty value gives None.

    Raises:
        InputError: If `text` is malformed, includes step 0, or names more than `MAX_STEPS` steps.
    """
    if not text:
        return None
    given = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:[:,]\s*([0-9]{1,10})\s*)?", text)
    steps = range(int(given[1]), int(given[2] or given[1]) + 1) if given else range(0)
    if not 0 < len(steps) <= MAX_STEPS or steps[0] < 1:
        raise InputError(
            f"--profile_steps={text} is not valid. Give the first and the last step, as in 10:12. "
            f"Steps count from 1, and at most {MAX_STEPS} can be traced."
        )
    return steps


def covered(spans: Iterable[Span]) -> int:
    """Returns the microseconds during which at least one of the op executions in `spans` ran.

    Time in which several ops ran at once counts only once.
    """
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def costliest(spans: Sequence[Span]) -> list[str]:
    """Returns the lines of two tables: the op types and the nodes that took the most time.

    `spans` are the op executions of the profiled steps, in step order, and must not be empty.
    """
    steps, whole = len({span.step for span in spans}), covered(spans) or 1

    def table(title: str, name: Callable[[Span], str], most: int) -> list[str]:
        return [f"{'ms a step':>11}{'share':>8}{'runs':>7}  {title}"] + [
            f"{time / steps / 1000:11.3f}{time / whole:8.1%}{runs / steps:7.0f}  {key}"
            for key, time, runs in _longest(spans, name)[:most]
        ]

    return [
        f"The costliest ops of steps {spans[0].step} to {spans[-1].step}, in which ops ran for "
        f"{whole / steps / 1000:.3f} ms a step:",
        *table("kind", lambda span: span.op, _KINDS_SHOWN),
        *table("node", _node_name, _NODES_SHOWN),
    ]


def slowest(spans: Sequence[Span], count: int) -> list[tuple[str, float]]:
    """Returns the `count` graph nodes that ran longest in `spans`, a profile's op executions.

    Each is a pair of "NAME (TYPE)" and the node's fraction of the time in which any op ran. The
    slowest comes first.
    """
    whole = covered(spans) or 1
    return [(name, time / whole) for name, time, _ in _longest(spans, _node_name)[:count]]


def _longest(spans: Sequence[Span], name: Callable[[Span], str]) -> list[tuple[str, int, int]]:
    """Groups a profile's op executions, and returns the groups with the most time first.

    Args:
        spans: The op executions.
        name: Returns the group of an execution, such as its op type.

    Returns:
        For each group: its name, the microseconds in which any of its ops ran, and the number of
        its executions.
    """
    groups = collections.defaultdict(list)
    for span in spans:
        groups[name(span)].append(span)
    rows = [(key, covered(group), len(group)) for key, group in groups.items()]
    return sorted(rows, key=lambda row: -row[1])


def _node_name(span: Span) -> str:
    return f"{span.node[-_NAME_WIDTH:]} ({span.op})"


def read(path: Path) -> list[Span]:
    """Returns the op executions in a Chrome trace file that --profile_steps wrote.

    Raises:
        InputError: If the file is unreadable, damaged, or another kind of trace.
    """
    events = files.read_json_object(path, "the trace", MAX_BYTES).get("traceEvents")
    try:
        return [
            Span(
                int(x["args"]["step"]),
                str(x["pid"]),
                str(x["args"]["node"]),
                str(x["name"]),
                int(x["ts"]),
                int(x["dur"]),
            )
            for x in list(events)  # type: ignore[arg-type]
            if x["ph"] == "X"
        ]
    except (KeyError, TypeError, ValueError, OverflowError):
        raise InputError(
            f"{path} is not a trace that --profile_steps wrote, or is damaged. Delete the file, "
            "or run with --profile_steps again."
        ) from None


def write(path: Path, spans: Sequence[Span]) -> None:
    """Writes the op executions `spans` to the file `path`, in Chrome's trace event format.

    Each device is shown as a process, in which ops that overlap in time get separate rows.
    """
    devices = {name: n for n, name in enumerate(sorted({span.device for span in spans}))}
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": name}}
        for name, number in devices.items()
    ]
    lane_ends: dict[str, list[int]] = collections.defaultdict(list)
    for span in sorted(spans, key=lambda span: span.start):
        ends = lane_ends[span.device]
        lane = next((n for n, end in enumerate(ends) if end <= span.start), len(ends))
        ends[lane : lane + 1] = [span.end]
        place = {"pid": devices[span.device], "tid": lane, "ts": span.start, "dur": span.length}
        details = {"node": span.node, "step": span.step}
        events.append({"ph": "X", "name": span.op, **place, "args": details})
    path.parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(path, json.dumps({"otherData": {"version": 1}, "traceEvents": events}))
