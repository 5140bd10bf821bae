"""Click models under `harness.train`: large embeddings, and a canned wide-and-deep estimator."""

import functools
import json
import random
import statistics
import sys
from collections.abc import Mapping
from pathlib import Path

from benchmarks import bench, contest
from benchmarks.bench import HERE, Bench, Command, Skipped
from benchmarks.contest import Contestant
from benchmarks.figures import Figure, ratios
from harness.host import launchers

_SMALL, _LARGE = 100_000, 10_000_000
# A round's. It takes in one of the summaries that both sides write every 100 steps.
_STEPS = 100
_PAIR = (sys.executable, "-m", "harness.launch", "-np", "2")
_OURS, _OLD = "harness.train", "TensorFlow 1.15"


def table_size(setup: Bench) -> list[Figure]:
    """A step with Adagrad on 2 ranks, by the rows of its embedding"""
    if not launchers.has_horovod():
        raise Skipped("it needs Horovod")
    sizes = (_SMALL, 2 * _SMALL if setup.quick else _LARGE)
    small, large = ([*_PAIR, *_click_model(setup, rows)] for rows in sizes)
    with Contestant(small, 2) as with_small, Contestant(large, 2) as with_large:
        found = _milliseconds(setup, {"small": with_small, "large": with_large})
    return [
        Figure(f"A step with {sizes[0]:,} rows, ms", found["small"]),
        Figure(f"A step with {sizes[1]:,} rows, ms", found["large"]),
        Figure("The second over the first", ratios(found["large"], found["small"]), under=1.2),
    ]


def clicks(setup: Bench) -> list[Figure]:
    """Click models in one process, against a plain Estimator on TensorFlow 1.15"""
    rows, census = _SMALL if setup.quick else _LARGE, _made_up_census(setup.directory())
    code = "examples.wide_and_deep"
    canned = (f"--model={code}:model", f"--input_fn={code}:train_input", f"--train_csv={census}")
    jobs = {
        f"An embedding of {rows:,} rows": (_click_model(setup, rows), str(rows)),
        "examples/wide_and_deep.py": (_train(setup, *canned), str(census)),
    }
    figures = []
    for name, (ours, what) in jobs.items():
        theirs: Command = [setup.original_python, HERE / "original_clicks.py", setup.directory()]
        with contest.entered({_OURS: ours, _OLD: [*theirs, what]}) as contestants:
            found = _milliseconds(setup, contestants)
        figures += [
            Figure(f"{name}: a step on {_OLD}, ms", found[_OLD]),
            Figure(f"{name}: speed against that", ratios(found[_OLD], found[_OURS]), 1),
        ]
    return figures


def _milliseconds(setup: Bench, jobs: Mapping[str, Contestant]) -> dict[str, list[float]]:
    def measure(job: Contestant) -> float:
        return 1000 * statistics.mean(job.steps(_STEPS))

    for job in jobs.values():
        job.steps(3 * _STEPS)
    measures = {name: functools.partial(measure, job) for name, job in jobs.items()}
    return contest.alternate(measures, setup.rounds(9))


def _train(setup: Bench, *flags: str) -> Command:
    """Like the plain Estimator, it logs every 100 steps, and does not save within a round."""
    place = f"--output_dir={setup.directory()}"
    alike = ("--display_loss_steps=100", "--save_checkpoints_steps=0")
    return bench.ours("train", "--tf1", place, *alike, *flags)


def _click_model(setup: Bench, rows: int) -> Command:
    code, params = "benchmarks.click_model", json.dumps({"rows": rows})
    flags = (f"--model={code}:model_fn", f"--input_fn={code}:input_fn", f"--params={params}")
    return _train(setup, *flags)


def _made_up_census(directory: Path) -> Path:
    """Census Income's size and columns."""
    rng, path = random.Random(0), directory / "census.csv"
    kinds = "nwnwnwwwwwnnnw"
    with path.open("w") as file:
        for _ in range(32_561):
            cells = [f"{'word' * (kind == 'w')}{rng.randrange(40)}" for kind in kinds]
            print(*cells, rng.choice((">50K", "<=50K")), sep=", ", file=file)
    return path
