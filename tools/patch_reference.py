"""Generates docs/reference/patches.md, the list of everything that harness changes elsewhere."""

import ast
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from harness import patching
from harness.cluster.horovod_build import patches as horovod_edits

PATH = Path(__file__).parents[1] / "docs/reference/patches.md"
_INTRODUCTION = """# Patches

This page lists everything that harness changes in other packages. `python -m tools` writes it from
the `Patch` declarations in the code, and `harness doctor` checks that their targets exist.
[CONTRIBUTING.md](../../CONTRIBUTING.md) says how to add one.

A patch is applied at most once in a process, and lasts until the process ends unless its section
or its reason says otherwise. Importing `harness` alone applies none. A target marked *new* is a
name that the package may lack, and `*` stands for names that are known only at run time.
"""
# These go through public interfaces, and so are not in the registry.
_SETTINGS = {
    "compat._startup.quiet_import": "Discards stderr while TensorFlow is imported.",
    "compat._startup.collector_paused": "Pauses the garbage collector while TensorFlow is "
    "imported, and then calls `gc.freeze`.",
    "compat._startup.silence_deprecations": "Sets TensorFlow's logger to errors only.",
    "compat._devices.use_only_gpu": "Hides the other ranks' GPUs. If the eager context has "
    "already started, this sets its private lists of devices.",
    "host.heap.keep_freed_memory": "Tunes glibc's allocator with `mallopt` and `madvise`.",
    "host.process.prepare": "Sets `TF_ENABLE_ONEDNN_OPTS`, and raises the limit on open files.",
    "host.process.keep_ranks_alike": "Sets the variables that make TensorFlow and XLA sum in the "
    "same order on all ranks.",
    "host.process.compile_before_running": "Turns off XLA's lazy compilation in `TF_XLA_FLAGS`.",
    "data.formats.tables": "Raises `csv.field_size_limit`.",
    "logs.wandb_backend": "Replaces `sys.argv` while W&B starts, so that it records no secret.",
    "legacy.starting.start": "Puts a `sitecustomize` on `PYTHONPATH`, which applies the patches in "
    "the script and its children, and sets `TF_USE_LEGACY_KERAS`.",
    "legacy.tuning.environment": "Turns on oneDNN for a script, and sets each rank's threads.",
    "legacy.tf1.api.become_tf1": "Calls `tf.disable_v2_behavior`.",
    "legacy.gpus.prepare": "Turns off TF32 for a script.",
    "legacy.old_numpy.restore": "Selects NumPy 1's type promotion and printing.",
}


def text() -> str:
    """Returns the page as Markdown. It imports TensorFlow."""
    declared, sections = patching.declared(), [_INTRODUCTION]
    for when in patching.When:
        rows = [
            (_targets(x), x.reason, f"`{x.module.removeprefix('harness.')}`")
            for x in declared
            if x.when is when
        ]
        sections.append(_section(when.value, ("Target", "What it does, and why", "Module"), rows))
    for name in _SETTINGS:
        patching.resolve(f"harness.{name}")  # This fails if it has been renamed.
    settings = ((meaning, f"`{name}`") for name, meaning in _SETTINGS.items())
    sections.append(_section("Settings of the process", ("Setting", "Made by"), settings))
    title = "Edits of Horovod's source, when it is built"
    return "\n".join([*sections, _section(title, ("Files", "Why"), _horovod_rows())])


def _targets(patch: patching.Patch) -> str:
    """Returns a patch's targets as one cell, with each parent's name written once."""
    groups = []
    for parent, names in itertools.groupby(patch.targets, _parent):
        members = [name.removeprefix(parent) for name in names]
        listed = members[0] if len(members) == 1 else f"{{{', '.join(members)}}}"
        groups.append(f"`{parent}{listed}`")
    return "<br>".join(groups) + " (new)" * patch.is_new


def _parent(target: str) -> str:
    return target if "[" in target else target[: target.rfind(".") + 1]


def _horovod_rows() -> Iterator[tuple[str, str]]:
    """Yields the edited files for each reason. The reasons are the comments above the edits."""
    source = Path(horovod_edits.__file__).read_text()
    lines, files = source.splitlines(), dict[str, dict[str, None]]()

    def comment_above(node: ast.stmt | ast.expr) -> str:
        above = (line.strip() for line in reversed(lines[: node.lineno - 1]))
        comment = list(itertools.takewhile(lambda line: line.startswith("#"), above))
        return " ".join(line.removeprefix("# ") for line in reversed(comment))

    for table in ast.parse(source).body:
        if isinstance(table, ast.Assign) and isinstance(table.value, ast.Tuple):
            reason = comment_above(table) or "Imports the supervision package that the build adds."
            for entry in table.value.elts:
                reason = comment_above(entry) or reason
                for name, _, _ in eval(f"[{ast.unparse(entry)}]", vars(horovod_edits)):
                    files.setdefault(reason, {})[f"`{name}`"] = None
    yield from (("<br>".join(names), reason) for reason, names in files.items())
    yield (
        "`horovod/common/util.py`",
        "Records which backends were built, so horovodrun need not import TensorFlow to ask.",
    )


def _section(title: str, header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    return f"## {title}\n\n| {' | '.join(header)} |\n{'|---' * len(header)}|\n{table}"
