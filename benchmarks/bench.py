"""What the sections share: sizes, data, the peers' interpreters and the contestants' commands."""

import functools
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import common, contest, matmul_peak, turns
from benchmarks.figures import Figure, ratios
from harness.checkpoints import hub
from harness.models.bert.config import BertConfig

HERE = Path(__file__).parent
HARNESS, PEAK = "harness", "matrix-multiply peak"
TORCH, COMPILED, FASTER_TORCH = "PyTorch", "torch.compile", "the faster PyTorch"
PUBLISHED_BERT = "hf://google-bert/bert-base-uncased"
MIN_ROUNDS = 3

Command = list[str | Path]
PEAK_COMMAND: Command = [sys.executable, "-m", "benchmarks.matmul_peak"]


class Skipped(Exception):
    """This machine or command line cannot run the section. The message says why."""


@dataclass(frozen=True)
class Bench:
    scratch: Path
    # Tiny models and one round, to check that the sections run.
    quick: bool
    # None leaves the number to each section.
    given_rounds: int | None
    # What the flags of these names point to.
    paths: Mapping[str, Path | None]

    def rounds(self, usual: int = MIN_ROUNDS) -> int:
        return self.given_rounds or (1 if self.quick else usual)

    def data(self, flag: str) -> Path:
        if path := self.paths[flag]:
            return path
        raise Skipped(f"it needs --{flag}")

    def directory(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @property
    def bert_file(self) -> Path:
        return common.TINY_CONFIG if self.quick else common.BASE_CONFIG

    @property
    def bert(self) -> BertConfig:
        return BertConfig.read(str(self.bert_file))

    @functools.cached_property
    def vocabulary(self) -> Path:
        return hub.locate(PUBLISHED_BERT) / "vocab.txt"

    @functools.cached_property
    def original_python(self) -> Path:
        return self.paths["original_python"] or common.original_environment()

    @functools.cached_property
    def torch_python(self) -> Path:
        return self.paths["torch_python"] or common.torch_environment()

    def torch(self, script: str, *words: str | Path) -> Command:
        """Like ours, it keeps freed memory, in huge pages, which spares it page faults."""
        keep = ("MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={1 << 40}")
        return [
            "env",
            *keep,
            "GLIBC_TUNABLES=glibc.malloc.hugetlb=1",
            self.torch_python,
            HERE / script,
            *words,
        ]

    def google(self, program: str, *flags: str) -> Command:
        script = HERE / "original_bert.py"
        return [self.original_python, script, program, *flags, f"--output_dir={self.directory()}"]


def ours(*words: str) -> Command:
    return [sys.executable, "-m", "benchmarks.paced_harness", *words]


def race(
    contestants: Mapping[str, contest.Contestant],
    examples: int,
    rounds: int,
    steps: Mapping[str, tuple[int, int]] | None = None,
) -> dict[str, list[float]]:
    """Examples a second, by round, in the round's median step. For `PEAK`, GFLOP/s.

    `steps` gives the warm-up steps and the timed ones of a round, for those that do not take 2 and
    1. A turn opens with an untimed step, since a program that was stopped has cold caches.
    `TORCH` races twice, as it is and compiled.
    """

    def measure(name: str) -> Callable[[], float]:
        contestant = contestants[TORCH if name == COMPILED else name]
        if name == PEAK:
            return functools.partial(best_gigaflops, contestant)
        warm_up, timed = (steps or {}).get(name, (2, 1))
        order = turns.COMPILED_STEP if name == COMPILED else turns.STEP
        contestant.steps(warm_up, order)
        return lambda: examples / statistics.median(contestant.steps(1 + timed, order)[1:])

    names = [*contestants, COMPILED] if TORCH in contestants else list(contestants)
    rates = contest.alternate({name: measure(name) for name in names}, rounds)
    if TORCH in rates:
        rates[FASTER_TORCH] = max(rates[TORCH], rates[COMPILED], key=statistics.median)
    return rates


def best_gigaflops(peak: contest.Contestant) -> float:
    return matmul_peak.best_rate(peak.steps(len(matmul_peak.FLOPS)))


def rate_figures(
    rates: Mapping[str, Sequence[float]], unit: str, targets: Mapping[str, float | None]
) -> list[Figure]:
    """Each program's rate, and ours over that of each peer in `targets`."""
    programs = (name for name in rates if name not in (PEAK, FASTER_TORCH))
    return [
        *(Figure(f"{name}, {unit}/s", rates[name]) for name in programs),
        *(
            Figure(f"Speed against {name}", ratios(rates[HARNESS], rates[name]), target)
            for name, target in targets.items()
        ),
    ]


def peak_figures(rates: Mapping[str, Sequence[float]], run: Path, target: float) -> list[Figure]:
    """The FLOPs are those that the finished `run` counted in its own products."""
    timing = last_timing(run)
    gigaflops = timing["flops"] / timing["examples"] / 1e9
    shares = ratios(rates[HARNESS], rates[PEAK], 100 * gigaflops)
    return [
        Figure("GFLOP done for an example", [gigaflops], digits=1),
        Figure("Matrix-multiply peak, GFLOP/s", rates[PEAK], digits=0),
        Figure("Share of the peak, %", shares, target, digits=0),
    ]


def last_timing(run: Path) -> dict[str, Any]:
    timings = [record for record in common.logged(run) if record.get("step") == "TIMING"]
    if not timings:
        raise common.Failure("our program logged no TIMING record: it ended within its warm-up.")
    return dict(timings[-1]["data"])
