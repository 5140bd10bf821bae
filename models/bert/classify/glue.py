"""The labels, file names and TSV columns of the GLUE tasks and XNLI."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from harness.data.formats import tables
from harness.data.formats.tables import Row, Table
from harness.errors import InputError

log = logging.getLogger(__name__)

_BINARY = ("0", "1")
_ENTAILMENT = ("entailment", "not_entailment")
_INFERENCE = ("contradiction", "entailment", "neutral")


@dataclass(frozen=True)
class Layout:
    """The name of one of a task's TSV files, and the columns that hold its texts and label."""

    file: str
    # Each column's header name and default index: the texts first, then any label.
    columns: dict[str, int]
    is_labelled: bool = True
    has_header: bool = True
    drops_short_rows: bool = False
    # If set, only rows with this language code in the first column are read.
    language: str | None = None

    def rows(self, table: Table, labels: Sequence[str]) -> Iterator[Row]:
        """Yields a `Row` for each example in `table`, one of a GLUE task's TSV files.

        A row has the line number, and as cells the texts followed by any label. `labels` are the
        task's class names, which only help to tell a header from an example. A row with too few
        columns raises `InputError`, unless `drops_short_rows` is set.
        """
        places, header = self._header(table, labels)
        needed, dropped = max(places) + 1 + (-1 in places), 0
        is_named = header.line and tables.find_columns(header.cells, list(self.columns))
        for line, cells in table.split():
            if line <= header.line or cells == header.cells:
                continue
            is_long = is_named and "".join(cells[len(header.cells) :]).strip()
            if len(cells) < needed and self.drops_short_rows:
                dropped += 1
            elif len(cells) < needed or is_long:
                raise table.error(
                    line,
                    f"the row has {len(cells)} tab-separated column(s), but must have "
                    f"{len(header.cells) if is_named else needed}. Correct or remove the row.",
                )
            elif self.language in (None, cells[0]):
                picked = [cells[place] for place in places]
                if self.is_labelled and picked[-1] == "contradictory":  # XNLI's training file.
                    picked[-1] = "contradiction"
                yield Row(line, picked)
        if dropped:
            log.warning(
                "%s: skipped %d row(s) with too few columns, as the original program does.",
                table.path,
                dropped,
            )

    def _header(self, table: Table, labels: Sequence[str]) -> tuple[list[int], Row]:
        """Returns the indices of the text and label columns in `table`, and its header row.

        Columns are found by name, or else by their usual positions. A file without a header gives
        an empty row at line 0. If a header is required but the first line looks like an example,
        such as by having one of the class names `labels`, it raises `InputError`.
        """
        places = list(self.columns.values())
        top = list(itertools.islice(table.split(), tables.MAX_LINES_ABOVE_HEADER + 1))
        for row in top:
            if found := tables.find_columns(row.cells, list(self.columns)):
                return found, row
        if not (top and self.has_header):
            return places, Row(0, [])
        cells = top[0].cells
        label = cells[places[-1]].strip() if self.is_labelled and places[-1] < len(cells) else None
        if label in labels or cells[0].strip().isdecimal():
            raise table.error(
                top[0].line,
                "this is an example, but the first line of this file must be a header. Add a "
                "header line with the column names.",
            )
        log.warning(
            "%s: line %d lacks the task's usual column names. It is skipped as the header, and "
            "columns are read by position.",
            table.path,
            top[0].line,
        )
        return places, top[0]


@dataclass(frozen=True)
class Task:
    """A classification task: its classes, and the layouts of its train, eval and test files."""

    # ALBERT keeps each task in this folder of --data_dir.
    folder: str
    # Empty for regression.
    labels: Sequence[str]
    train: Layout
    eval: Layout
    predict: Layout | None

    def path(self, data_dir: str, layout: Layout) -> str:
        """Returns the path under `data_dir` of the file that `layout` describes, such as train.tsv.

        That is `DATA_DIR/FOLDER/FILE` if it exists, where FOLDER is the task's own, such as MRPC.
        Otherwise it is `DATA_DIR/FILE`.
        """
        root = Path(data_dir).expanduser()
        nested = root / self.folder / layout.file
        return str(nested if nested.exists() else root / layout.file)


def _task(
    folder: str,
    labels: Sequence[str],
    texts: dict[str, int],
    label: dict[str, int],
    test_places: Sequence[int] = (),
    suffix: str = "",
    has_header: bool = True,
    drops_short_rows: bool = False,
) -> Task:
    train, dev = (
        Layout(name, texts | label, True, has_header, drops_short_rows)
        for name in ("train.tsv", f"dev{suffix}.tsv")
    )
    test = dict(zip(texts, test_places or texts.values(), strict=True))
    return Task(folder, labels, train, dev, Layout(f"test{suffix}.tsv", test, is_labelled=False))


def _pair(first: int) -> dict[str, int]:
    return {"sentence1": first, "sentence2": first + 1}


TASKS = {
    "cola": _task("CoLA", _BINARY, {"sentence": 3}, {"label": 1}, [1], has_header=False),
    "mrpc": _task("MRPC", _BINARY, {"#1 String": 3, "#2 String": 4}, {"Quality": 0}),
    "mnli": _task("MNLI", _INFERENCE, _pair(8), {"gold_label": -1}, suffix="_matched"),
    "mismnli": _task("MNLI", _INFERENCE, _pair(8), {"gold_label": -1}, suffix="_mismatched"),
    "sst-2": _task("SST-2", _BINARY, {"sentence": 0}, {"label": 1}, [1]),
    "qqp": _task(
        "QQP",
        _BINARY,
        {"question1": 3, "question2": 4},
        {"is_duplicate": 5},
        [1, 2],
        drops_short_rows=True,
    ),
    "qnli": _task("QNLI", _ENTAILMENT, {"question": 1, "sentence": 2}, {"label": -1}),
    "rte": _task("RTE", _ENTAILMENT, _pair(1), {"label": -1}),
    "wnli": _task("WNLI", _BINARY, _pair(1), {"label": -1}),
    "sts-b": _task("STS-B", (), _pair(7), {"score": -1}),
    "xnli": Task(
        "XNLI",
        _INFERENCE,
        Layout("multinli/multinli.train.zh.tsv", {"premise": 0, "hypo": 1, "label": 2}),
        Layout("xnli.dev.tsv", {**_pair(6), "gold_label": 1}, language="zh"),
        None,
    ),
}


def find_task(name: str) -> Task:
    """Returns the GLUE or XNLI task called `name`, ignoring case, or raises `InputError`."""
    if name.lower() not in TASKS:
        raise InputError(
            f"--task_name: Task not found: {name}. Choose one of {', '.join(TASKS)}. For your own "
            "data, remove --task_name and pass --train_file, --text_columns and --label_column."
        )
    return TASKS[name.lower()]
