"""The speed of click models under `harness.train`: a large embedding, and wide-and-deep."""

import json
import random
from collections.abc import Iterator, Mapping
from pathlib import Path

from benchmarks import contest, processes
from benchmarks.bench import Bench, Skipped
from benchmarks.contest import HARNESS, OLD, Contestant
from benchmarks.figures import Figure, ratios
from benchmarks.processes import Command
from harness.host import launchers

_SMALL, _LARGE = 100_000, 10_000_000
# The steps of a round. They include one of the summaries that both programs write every 100 steps.
_STEPS = 100


def table_size(setup: Bench) -> Iterator[Figure]:
    """Times a step of Adagrad on 2 ranks, with an embedding of 100,000 rows and of 10 million."""
    if not launchers.has_horovod():
        raise Skipped("it needs Horovod ('python -m harness.install_horovod')")
    sizes = (_SMALL, 2 * _SMALL if setup.quick else _LARGE)
    small, large = (processes.program("launch", "-np", "2", *_click_model(setup, n)) for n in sizes)
    with Contestant(small, 2) as with_small, Contestant(large, 2) as with_large:
        found = _milliseconds(setup, {"small": with_small, "large": with_large})
    yield Figure(f"A step with {sizes[0]:,} rows, ms", found["small"])
    yield Figure(f"A step with {sizes[1]:,} rows, ms", found["large"])
    yield Figure("The second over the first", ratios(found["large"], found["small"]), under=1.2)


def clicks(setup: Bench) -> Iterator[Figure]:
    """Times two click models in one process against a plain Estimator on TensorFlow 1.15."""
    rows, census = _SMALL if setup.quick else _LARGE, _made_up_census(setup.directory())
    code = "examples.wide_and_deep"
    canned = (f"--model={code}:model", f"--input_fn={code}:train_input", f"--train_csv={census}")
    jobs = {
        f"An embedding of {rows:,} rows": (_click_model(setup, rows), str(rows)),
        "examples/wide_and_deep.py": (_train(setup, *canned), str(census)),
    }
    for name, (ours, what) in jobs.items():
        theirs = setup.original("original_clicks.py", setup.directory(), what)
        with contest.entered({HARNESS: ours, OLD: theirs}) as contestants:
            found = _milliseconds(setup, contestants)
        yield Figure(f"{name}: a step on {OLD}, ms", found[OLD])
        yield Figure(f"{name}: speed against that", ratios(found[OLD], found[HARNESS]), 1)


def _milliseconds(setup: Bench, jobs: Mapping[str, Contestant]) -> dict[str, list[float]]:
    """Warms the jobs up, and returns the mean milliseconds of a step, by job and round."""
    for job in jobs.values():
        job.steps(3 * _STEPS)
    seconds = contest.step_seconds(jobs, _STEPS, setup.rounds(9))
    return {name: [1000 * x for x in found] for name, found in seconds.items()}


def _train(setup: Bench, *flags: str) -> Command:
    """Returns a `harness.train` contestant that logs every 100 steps, like a plain Estimator."""
    alike = ("--display_loss_steps=100", "--save_checkpoints_steps=0")
    return contest.ours("train", "--tf1", f"--output_dir={setup.directory()}", *alike, *flags)


def _click_model(setup: Bench, rows: int) -> Command:
    code, params = "benchmarks.peers.click_model", json.dumps({"rows": rows})
    flags = (f"--model={code}:model_fn", f"--input_fn={code}:input_fn", f"--params={params}")
    return _train(setup, *flags)


def _made_up_census(directory: Path) -> Path:
    """Writes a CSV file of random values with Census Income's size and columns, and returns it."""
    rng, path = random.Random(0), directory / "census.csv"
    kinds = "nwnwnwwwwwnnnw"  # Each column holds numbers or words.
    with path.open("w") as file:
        for _ in range(32_561):
            cells = [f"{'word' * (kind == 'w')}{rng.randrange(40)}" for kind in kinds]
            print(*cells, rng.choice((">50K", "<=50K")), sep=", ", file=file)
    return path
