"""The `harness` command, which starts one of the programs and completes command lines."""

import difflib
import os
import re
import sys
from typing import NoReturn

from harness import registry
from harness.registry import PROGRAMS
from harness.version import __version__

_USAGE = """harness runs TF1 Estimator and Horovod jobs on today's TensorFlow.

  harness PROGRAM [FLAGS]          Run a program, as 'python -m harness.PROGRAM' does
  harness PROGRAM --help           List its flags
  harness --version                Print the version
  harness --completion bash|zsh    Print a script that sets up tab completion

Programs:"""
_OPTIONS = ("--help", "--version", "--completion")
# Where `harness --complete` offers nothing, the shell completes a path.
_COMPLETION_SCRIPTS = {
    "bash": """_harness() {
  mapfile -t COMPREPLY < <(harness --complete "${COMP_LINE:0:COMP_POINT}" 2>/dev/null)
}
complete -o default -F _harness harness""",
    "zsh": """_harness() {
  local -a found=(${(f)"$(harness --complete "${words[1,CURRENT-1]} $PREFIX" 2>/dev/null)"})
  compset -P '--*='
  compadd -a found || _files
}
(( $+functions[compdef] )) || { autoload -Uz compinit && compinit; }
compdef _harness harness""",
}


def main() -> None:
    """Runs the `harness` command: replaces this process with the program that `sys.argv` names.

    It also handles --help, --version and tab completion. Anything else prints an error, and exits
    with status 2.
    """
    match sys.argv[1:]:
        case [program, *arguments] if program in PROGRAMS:
            _start(program, arguments)
        case [] | ["--help" | "-h" | "help", *_]:
            print(_USAGE, *(f"  {name:<17}{text}" for name, text in PROGRAMS.items()), sep="\n")
        case ["--version"]:
            print(f"harness {__version__}")
        case ["--completion", shell] if shell in _COMPLETION_SCRIPTS:
            print(_COMPLETION_SCRIPTS[shell])
        case ["--completion", *_]:
            _fail("--completion takes the name of a shell. Run 'harness --completion bash' or zsh.")
        case ["--complete", line]:
            sys.stdout.writelines(f"{word}\n" for word in completions(line))
        case [word, *_]:
            nearest = difflib.get_close_matches(word, PROGRAMS, n=1)
            guess = f" Did you mean 'harness {nearest[0]}'?" if nearest else ""
            _fail(
                f"the first argument must name a program, but is {word!r}.{guess} "
                "Run 'harness --help' to list the programs."
            )


def completions(line: str) -> list[str]:
    """Returns the programs, flags or flag values that can complete the last word of `line`.

    This serves the shell's tab completion. `line` is the command up to the cursor, such as "harness
    resnet --ba".
    """
    words = re.split(r"\s+", line.lstrip())
    last, choices = words[-1], [*PROGRAMS, *_OPTIONS] if len(words) == 2 else []
    if len(words) == 3 and words[1] == "--completion":
        choices = list(_COMPLETION_SCRIPTS)
    elif len(words) > 2 and words[1] in PROGRAMS:
        flags = registry.program_flags(words[1]).values
        if last.startswith("-") and "=" not in last:
            negated = [f"no{x}" for x in flags if flags[x].boolean and last.startswith("--no")]
            choices = [f"--{name}" for name in (*flags, *negated, "flagfile", "help")]
        else:
            flag, last = last.split("=", 1) if "=" in last else (words[-2], last)
            if flag.startswith("--") and flag[2:] in flags:
                choices = list(getattr(flags[flag[2:]].parser, "enum_values", ()))
    return sorted(choice for choice in choices if choice.startswith(last))


def _start(program: str, arguments: list[str]) -> NoReturn:
    """Replaces this process with `python -m harness.PROGRAM`, keeping Python's own options.

    The program then has the same `sys.path`, `__main__` and signals however it was started.
    """
    options = sys.orig_argv[1 : -len(sys.argv)]
    if not (options and re.fullmatch("-[A-Za-z]*m", options[-1])):
        options.append("-m")
    os.execv(sys.executable, [sys.executable, *options, f"harness.{program}", *arguments])


def _fail(message: str) -> NoReturn:
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)


if __name__ == "__main__":
    main()
