"""Measures every speed target. Each section is printed and saved as it ends.

python -m benchmarks --text=TEXT --mrpc=MRPC --photos=PHOTOS [SECTION...]
"""

import argparse
import dataclasses
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    amp_speed,
    bert_speed,
    clicks_speed,
    common,
    data_speed,
    figures,
    mrpc_speed,
    old_scripts_speed,
    ranks_speed,
    resnet_speed,
    start_up,
)
from benchmarks.bench import MIN_ROUNDS, Bench, Skipped
from harness.errors import HarnessError
from harness.storage import atomic, files

# A function's docstring is its section's title.
SECTIONS: dict[str, Callable[[Bench], list[figures.Figure]]] = {
    "old_scripts": old_scripts_speed.old_scripts,
    "bert": bert_speed.full_length,
    "bert_512": bert_speed.half_padded,
    "mrpc": mrpc_speed.mrpc,
    "resnet": resnet_speed.resnet,
    "clicks": clicks_speed.clicks,
    "table_size": clicks_speed.table_size,
    "amp": amp_speed.amp,
    "ranks": ranks_speed.ranks,
    "exchange": ranks_speed.exchange,
    "overlap": ranks_speed.overlap,
    "balance": ranks_speed.balance,
    "overhead": bert_speed.overhead,
    "help": start_up.answers,
    "first_step": start_up.first_step,
    "bert_data": data_speed.records,
}
_PATHS = {
    "text": "a file with one sentence a line and a blank line between documents",
    "mrpc": "the folder of MRPC's train.tsv",
    "photos": "a folder of JPEGs",
    "repositories": "Git directories of the old programs, as OWNER/NAME; default: cloned once",
    "original_python": "Python 3.7 with TensorFlow 1.15 and Google's BERT; default: installed once",
    "torch_python": "Python with PyTorch and transformers; default: installed once",
}


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {k:<13}{v.__doc__}" for k, v in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all")
    for name, meaning in _PATHS.items():
        parser.add_argument(f"--{name}", type=Path, help=meaning)
    parser.add_argument("--output_dir", type=Path, default=Path("runs/benchmarks"))
    parser.add_argument("--rounds", type=int, help="default: 3 to 9, by section")
    parser.add_argument("--quick", action="store_true", help="only check that the sections run")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.sections if name not in SECTIONS]:
        parser.error(f"{unknown[0]} is no section. Choose from {', '.join(SECTIONS)}.")
    if arguments.rounds is not None and arguments.rounds < MIN_ROUNDS:
        parser.error(f"--rounds={arguments.rounds} gives no median. Give {MIN_ROUNDS} or more.")
    for name, meaning in _PATHS.items():
        if (path := getattr(arguments, name)) and not path.exists():
            parser.error(f"--{name}: {path} does not exist. Give {meaning.partition(';')[0]}.")
    return arguments


def _measure(name: str, setup: Bench, output_dir: Path) -> bool:
    """Whether nothing failed. A missed target is a result, not a failure."""
    section, began = SECTIONS[name], time.monotonic()
    print(heading := f"## {name}: {section.__doc__}\n", flush=True)
    try:
        found = section(setup)
    except Skipped as reason:
        print(f"Skipped: {reason}.\n", flush=True)
        return True
    except (common.Failure, HarnessError) as failure:
        print(f"error: {failure}\n", file=sys.stderr, flush=True)
        return False
    seconds = time.monotonic() - began
    caveat = " With --quick the sizes are tiny, and these figures mean nothing." * setup.quick
    print(text := f"{figures.table(found)}\n\n{common.machine()}; {seconds:.0f} s.{caveat}\n")
    result = {
        "machine": common.machine(),
        "quick": setup.quick,
        "seconds": seconds,
        "figures": list(map(dataclasses.asdict, found)),
    }
    atomic.write_text(output_dir / f"{name}.md", f"{heading}\n{text}")
    atomic.write_text(output_dir / f"{name}.json", json.dumps(result, indent=1))
    return True


def main() -> int:
    arguments = _arguments()
    files.make_directory(arguments.output_dir, "--output_dir")
    paths = {name: getattr(arguments, name) for name in _PATHS}
    with tempfile.TemporaryDirectory() as scratch:
        setup = Bench(Path(scratch), arguments.quick, arguments.rounds, paths)
        names = arguments.sections or SECTIONS
        passed = [_measure(name, setup, arguments.output_dir) for name in names]
    print(f"The results are in {arguments.output_dir}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except HarnessError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
