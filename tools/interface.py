"""Generates tests/stored/interface.txt, which lists the public programs, flags and Python names.

Each line is one thing that users may rely on. A line may leave the file only if CHANGELOG.md
quotes it, beside the upgrade step.
"""

import inspect
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import harness
from harness import modeling, registry
from harness.cli.arguments import IgnoredParser
from harness.nn.compute import Compute
from harness.training.train_op import TrainOp

PATH = Path(__file__).parents[1] / "tests/stored/interface.txt"
CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"

# The built-in models pass these classes further arguments. Only those that
# docs/guide/own-models.md describes are public.
_PUBLIC_ARGUMENTS = {
    "Feature": ("name", "kind", "length", "below", "sparse"),
    "Recipe": ("optimizer", "learning_rate", "clip_norm", "gradient_factor"),
    "Input": ("data", "schema", "batch_size", "decode"),
    "Job": ("model_fn_builder", "train", "eval", "config", "serving"),
    "Model": ("name", "plan", "serving", "define_flags"),
    "Schema": ("features",),
    "Serving": ("sample", "build", "signature_keys", "free_axes"),
    "WarmUpThenCosine": ("peak", "warmup_steps", "total_steps"),
    "WarmUpThenPolynomial": ("peak", "warmup_steps", "total_steps", "decay_from", "power"),
    "WarmUpThenSteps": ("peak", "warmup_steps", "boundaries", "rates"),
    "FilePatterns": ("flag", "value"),
    # Users receive instances of these, and never construct them.
    "Flags": (),
    "FlagSet": (),
    "StepContext": (),
}
_FLAG_METHODS = ("text", "switch", "integer", "number", "choice", "default")


def text() -> str:
    """Returns the new content of the file. Exits if it drops a line that the changelog omits."""
    lines = [*_python_names(), *_flags()]
    newest_section = CHANGELOG.read_text().split("\n## ")[1]
    leaving = set(PATH.read_text().splitlines()).difference(lines)
    if unnamed := sorted(f"`{line}`" for line in leaving if f"`{line}`" not in newest_section):
        raise SystemExit(
            f"error: users may rely on these lines of {PATH.name}, which the code no longer "
            f"offers. Restore them, or quote each in the first section of {CHANGELOG.name} with "
            "its upgrade step:\n" + "\n".join(unnamed)
        )
    return "".join(f"{line}\n" for line in lines)


def _python_names() -> Iterator[str]:
    for module in (harness, modeling):
        for name in module.__all__:
            yield (full_name := f"{module.__name__}.{name}")
            thing = getattr(module, name)
            if inspect.isclass(thing) and issubclass(thing, Exception):
                yield f"{full_name} is a {thing.__base__ and thing.__base__.__name__}"
            elif callable(thing):
                yield from _arguments(full_name, thing, _PUBLIC_ARGUMENTS.get(name))
    for method in _FLAG_METHODS:
        yield from _arguments(f"FlagSet.{method}", getattr(modeling.FlagSet, method))
    yield from (f"StepContext.{x}" for x in inspect.signature(modeling.StepContext).parameters)
    yield from _arguments("StepContext.train_op.minimize", TrainOp.minimize)
    yield from _arguments("StepContext.compute.random_key", Compute.random_key)


def _arguments(
    name: str, function: Callable[..., Any], public: Collection[str] | None = None
) -> Iterator[str]:
    """Yields a line for each public argument, with its position if all before it are public."""
    has_place = True
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        is_public = public is None or argument.name in public
        has_place &= is_public and argument.kind == argument.POSITIONAL_OR_KEYWORD
        if is_public:
            optional = "=..." * (argument.default is not argument.empty)
            yield f"{name}({argument.name}{optional}){f' at {place}' * has_place}"


def _flags() -> Iterator[str]:
    for program in registry.PROGRAMS:
        flag_set = registry.program_flags(program)
        yield f"harness.{program}"
        for name in sorted(flag_set.values):
            flag = flag_set.values[name]
            is_ignored = isinstance(flag.parser, IgnoredParser)
            kind = "ignored" if is_ignored else f"{flag.flag_type()} {flag.default}"
            yield f"harness.{program} --{name} {kind}"
            choices = getattr(flag.parser, "enum_values", ())
            yield from (f"harness.{program} --{name}={choice}" for choice in choices)
