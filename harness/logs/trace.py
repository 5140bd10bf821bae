"""Writes traced steps as a file for trace viewers, and as a table of the costliest ops."""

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
    """One run of one op. Times are in microseconds."""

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
    """The value of --profile_steps."""
    if not text:
        return None
    ends = re.fullmatch(r"\s*([0-9]{1,10})\s*(?:[:,]\s*([0-9]{1,10})\s*)?", text)
    steps = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else range(0)
    if not 0 < len(steps) <= MAX_STEPS or steps[0] < 1:
        raise InputError(
            f"--profile_steps={text} is not valid. Give the first and the last step, as in 10:12. "
            f"They count from 1, and at most {MAX_STEPS} can be traced."
        )
    return steps


def covered(spans: Iterable[Span]) -> int:
    """The time in which any of them ran. All-reduces overlap, so a sum would overstate it."""
    total = reached = 0
    for span in sorted(spans, key=lambda span: span.start):
        total += max(0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return total


def costliest(spans: Sequence[Span]) -> list[str]:
    steps, whole = len({span.step for span in spans}), covered(spans) or 1

    def table(title: str, name: Callable[[Span], str], most: int) -> list[str]:
        groups = collections.defaultdict(list)
        for span in spans:
            groups[name(span)].append(span)
        times = collections.Counter({key: covered(group) for key, group in groups.items()})
        return [f"{'ms a step':>11}{'share':>8}{'runs':>7}  {title}"] + [
            f"{time / steps / 1000:11.3f}{time / whole:8.1%}{len(groups[key]) / steps:7.0f}  {key}"
            for key, time in times.most_common(most)
        ]

    return [
        f"The costliest ops of steps {spans[0].step} to {spans[-1].step}, in which ops ran for "
        f"{whole / steps / 1000:.3f} ms a step:",
        *table("kind", lambda span: span.op, _KINDS_SHOWN),
        *table("node", lambda span: f"{span.node[-_NAME_WIDTH:]} ({span.op})", _NODES_SHOWN),
    ]


def slowest(spans: Sequence[Span], count: int) -> list[tuple[str, float]]:
    """The nodes that ran longest, each with its share of the time in which any op ran."""
    groups, whole = collections.defaultdict(list), covered(spans) or 1
    for span in spans:
        groups[f"{span.node[-_NAME_WIDTH:]} ({span.op})"].append(span)
    times = collections.Counter({name: covered(group) for name, group in groups.items()})
    return [(name, time / whole) for name, time in times.most_common(count)]


def read(path: Path) -> list[Span]:
    """What `write` wrote."""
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
        raise InputError(f"{path} is not a trace of --profile_steps.") from None


def write(path: Path, spans: Sequence[Span]) -> None:
    """In Chrome's trace event format. Ops that overlap get lanes of their own."""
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
