"""Runs the benchmark's sections, and prints and saves the figures of each as it ends.

With no section named, it runs all that this machine and the flags allow, and says why each of the
others is skipped. A figure that misses its target is marked. That makes the exit status 1 only in
the sections that compare results, such as bert_parity.
"""

import argparse
import dataclasses
import glob
import json
import sys
import tempfile
import time
from concurrent.futures import BrokenExecutor
from pathlib import Path

from benchmarks import figures, processes, sections
from benchmarks.bench import CACHE, INPUTS, MIN_ROUNDS, Bench, Skipped
from benchmarks.sections import SECTIONS

# The flags that take names or paths, separated by commas.
_LISTS = {
    "only": "run only these programs, exports, checks or models of a section that has several",
    "bert_runs": "fine-tuned BERT runs that bert_parity also exports and compares",
    "checkpoints": "the checkpoints that freeze_time freezes (default: ResNet-50 and BERT-Base)",
    "graphs": "the frozen graphs that freeze_portability runs (default: it freezes two)",
}


def _parse_flags() -> argparse.Namespace:
    titles = (f"  {name:<20}{title}" for name, (_, title) in SECTIONS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["sections:", *titles]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("sections", nargs="*", metavar="SECTION", help="the sections to run (default: all)")
    add("--rounds", type=int, help="how often each figure is measured (default: 3 to 9)")
    add("--quick", action="store_true", help="use tiny sizes, only to check that the sections run")
    for name, default, meaning in (
        ("output_dir", CACHE / "benchmarks", "where each section's results and log are saved"),
        ("work_dir", CACHE / "tf1_programs", "where the TF1 programs' code and results are kept"),
    ):
        add(f"--{name}", type=Path, default=default, help=f"{meaning} (default: %(default)s)")
    for name, meaning in INPUTS.items():
        add(f"--{name}", type=Path, metavar="PATH", help=meaning)
    for name, meaning in _LISTS.items():
        add(f"--{name}", type=lambda text: text.split(","), metavar="A,B", help=meaning)
    add("--resnet", default="microsoft/resnet-50", help="the Hugging Face ResNet to import")
    add("--gpu_steps", type=Path, help="the directory that gpu_dump fills and gpu_compare reads")
    add("--gpu_batch", type=int, default=256, help="the batch size of the steps of gpu_dump")
    types = ("float16", "bfloat16")
    add("--gpu_precision", choices=types, default=types[0], help="the 16-bit type of gpu_dump")
    flags = parser.parse_intermixed_args()
    if unknown := [name for name in flags.sections if name not in SECTIONS]:
        parser.error(f"unknown section {unknown[0]}. Choose from {', '.join(SECTIONS)}.")
    if flags.rounds is not None and flags.rounds < MIN_ROUNDS:
        parser.error(f"--rounds={flags.rounds} is too few for a median. Pass {MIN_ROUNDS} or more.")
    for name, meaning in INPUTS.items():
        if (path := getattr(flags, name)) and not (path.exists() or glob.glob(str(path))):
            parser.error(f"--{name}: {path} does not exist. Pass {meaning}.")
    try:
        flags.output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--output_dir: cannot create {flags.output_dir}: {error.strerror}.")
    return flags


def _measure(name: str, flags: argparse.Namespace) -> bool:
    """Runs one section, prints and saves its figures, and returns False if it failed."""
    print(heading := f"## {name}: {SECTIONS[name][1]}\n", flush=True)
    began, log = time.monotonic(), flags.output_dir / f"{name}.log"
    try:
        with tempfile.TemporaryDirectory() as scratch:
            found = processes.in_child(sections.run, name, Bench(Path(scratch), flags), log)
    except Skipped as reason:
        print(f"Skipped: {reason}.\n", flush=True)
        return True
    except (processes.Failure, BrokenExecutor) as failure:
        print(f"error: section {name} failed (see {log}): {failure}\n", file=sys.stderr, flush=True)
        return False
    seconds, machine = time.monotonic() - began, figures.machine()
    caveat = " With --quick the sizes are tiny, and these figures mean nothing." * flags.quick
    print(text := f"{figures.table(found)}\n\n{machine}; {seconds:.0f} s.{caveat}\n", flush=True)
    saved = list(map(dataclasses.asdict, found))
    result = {"machine": machine, "quick": flags.quick, "seconds": seconds, "figures": saved}
    log.with_suffix(".md").write_text(f"{heading}\n{text}")
    log.with_suffix(".json").write_text(json.dumps(result, indent=1))
    return name not in sections.CHECKS or all(figure.is_met for figure in found)


def main() -> int:
    """Runs the sections on the command line, and returns the exit status."""
    flags = _parse_flags()
    passed = [_measure(name, flags) for name in flags.sections or SECTIONS]
    print(f"The results are in {flags.output_dir}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
