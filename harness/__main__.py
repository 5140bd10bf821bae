"""Lists the programs."""

import sys

from harness.registry import PROGRAMS
from harness.version import __version__


def main(arguments: list[str]) -> int:
    if arguments and arguments[0] in PROGRAMS:
        print(f"error: write this as 'python -m harness.{arguments[0]}'.", file=sys.stderr)
        return 2
    print(f"harness {__version__}: TF1 Estimator jobs on today's TensorFlow\n")
    for name, summary in PROGRAMS.items():
        print(f"  python -m harness.{name:<17}{summary}")
    print("\nEach takes --help.")
    return 0 if set(arguments) <= {"-h", "--help", "--version"} else 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
