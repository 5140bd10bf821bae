"""Defines a program's absl flags, separately from the global `FLAGS` that user code may use."""

import dataclasses
import inspect
import json
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from absl import flags as absl_flags

from harness import masking
from harness.cli.arguments import IgnoredParser, InputFileParser, OutputParser
from harness.errors import InputError
from harness.storage import url_map

Flags = absl_flags.FlagValues
T = TypeVar("T")

MAX_INTEGER = 2**31 - 1
TRAINING_CHANNELS, EVALUATION_CHANNELS = ("train", "training"), ("validation", "eval")


class FlagSet:
    """Collects a program's flag definitions, in titled groups that --help shows in order.

    Each method that defines a flag takes its `name` without dashes, its `default` value, and its
    `meaning`, which is the text that --help shows.

    Attributes:
        values: The absl `FlagValues` that holds the flags.
    """

    def __init__(self) -> None:
        self.values = Flags()
        self._title = "Flags"
        self.abbreviable: list[str] = []
        self.channels: dict[str, Sequence[str]] = {}
        # Defines the flags that depend on the values of those defined so far.
        self.define_rest: Callable[[FlagSet], None] | None = None

    def group(self, title: str) -> None:
        """Starts a section of --help, which holds the flags that are defined next."""
        self._title = title

    @property
    def _place(self) -> dict[str, Any]:
        return {"flag_values": self.values, "module_name": self._title}

    def text(self, name: str, default: str | None, meaning: str) -> None:
        """Defines a string flag. `meaning` is its help text."""
        absl_flags.DEFINE_string(name, default, meaning, **self._place)

    def switch(self, name: str, default: bool | None, meaning: str) -> None:
        """Defines a boolean flag, set by --NAME and cleared by --noNAME. `meaning` is its help."""
        absl_flags.DEFINE_boolean(name, default, meaning, **self._place)

    def integer(
        self,
        name: str,
        default: int | None,
        meaning: str,
        low: int | None = 1,
        high: int | None = MAX_INTEGER,
    ) -> None:
        """Defines an integer flag that accepts `low` to `high` inclusive.

        `meaning` is its help text. A bound of None means no limit.
        """
        self._parsed(absl_flags.IntegerParser(low, high), name, default, meaning)

    def number(
        self,
        name: str,
        default: float | None,
        meaning: str,
        low: float = 0,
        high: float | None = None,
    ) -> None:
        """Defines a float flag that accepts finite values from `low` to `high` inclusive.

        `meaning` is its help text. A `high` of None means no upper limit.
        """
        self._parsed(absl_flags.FloatParser(low, high), name, default, meaning)

    def choice(self, name: str, default: str | None, choices: Sequence[str], meaning: str) -> None:
        """Defines a flag whose value is one of `choices`, in any case. `meaning` is its help."""
        parser = absl_flags.EnumParser(choices, case_sensitive=False)
        self._parsed(parser, name, default, f"{' | '.join(choices)}. {meaning}")

    def input_file(self, name: str, meaning: str) -> None:
        """Defines a flag for the path of a file to read, with no default. `meaning` is its help.

        If a flagfile gives a path that is not in the working directory, the path is also looked up
        relative to that flagfile.
        """
        self._parsed(InputFileParser(), name, None, meaning)

    def output(self, name: str, default: str | None, meaning: str) -> None:
        """Defines a flag for a directory to write in, which may be an object store's URL.

        `meaning` is its help text. For a URL, the program gets a local directory that is uploaded.
        """
        self._parsed(OutputParser(True), name, default, meaning)

    def output_file(self, name: str, default: str | None, meaning: str) -> None:
        """Defines a flag for a file to write, which may be an object store's URL.

        `meaning` is its help text. For a URL, the program gets a local file that is uploaded.
        """
        self._parsed(OutputParser(False), name, default, meaning)

    def channel(self, names: Sequence[str], *flags: str) -> None:
        """Declares which data flag gets the path of a SageMaker input channel.

        Args:
            names: The names that the channel may have, such as ("train", "training").
            flags: Names of flags. The first is set to the channel's path, unless any of them
                already has a value.
        """
        self.channels.update(dict.fromkeys(names, flags))

    def ignored(self, names: Sequence[str], reason: str) -> None:
        """Defines flags that are accepted but have no effect. Using one warns with `reason`."""
        for name in names:
            self._parsed(IgnoredParser(), name, None, reason)

    def alias(self, old_name: str, name: str) -> None:
        """Makes `old_name` a second name for the flag `name`."""
        self.values[old_name] = self.values[name]

    def default(self, **values: Any) -> None:
        """Changes the defaults of flags that are already defined, given as `name=value`."""
        for name, value in values.items():
            self.values.set_default(name, value)

    def allow_prefixes(self) -> None:
        """Lets the flags defined so far be shortened to an unambiguous prefix, as in argparse."""
        self.abbreviable = list(self.values)

    def _parsed(self, parser: Any, name: str, default: Any, meaning: str) -> None:
        serializer = absl_flags.ArgumentSerializer[Any]()
        absl_flags.DEFINE(parser, name, default, meaning, serializer=serializer, **self._place)

    def help_text(self) -> str:
        """Returns the list of flags that --help prints, with secret defaults masked."""
        lines = []
        for title, members in self.values.flags_by_module_dict().items():
            lines.append(f"\n{title}:")
            for flag in members:
                names = ", ".join(f"--{name}" for name in self.values if self.values[name] is flag)
                shown = masking.masked(flag.default, flag.name)
                default = "" if shown is None else f" (default: {shown})"
                lines.append(f"  {names}{default}")
                lines.append(textwrap.indent(textwrap.fill(flag.help or "", 90), " " * 6))
        return "\n".join(lines)


def require(flags: Flags, *names: str) -> None:
    """Raises `InputError`, quoting the flag's help, if a named flag is None, empty, 0 or False."""
    for name in names:
        if not flags[name].value:
            raise InputError(f"--{name} is required. {flags[name].help}")


def set_if_unset(flags: Flags, **values: Any) -> None:
    """Sets flags, given as `name=value`, except those that the user passed explicitly."""
    for name, value in values.items():
        if not flags[name].present:
            flags[name].value = value


def copy_flag(flags: Flags, own: str, shared: str) -> None:
    """Copies the value of a model's own flag to the equivalent flag of all training programs.

    Error messages about `shared` then name `own`, which is the flag that the user knows. Nothing
    changes if only `shared` has a value.

    Args:
        flags: The parsed flags, which are changed in place.
        own: The name of the model's flag, such as "model_dir".
        shared: The name of the flag to set, such as "output_dir".
    """
    if flags[own].value or not flags[shared].value:
        flags[shared].value = flags[own].value
        rename(flags, shared, f"--{own}")


def rename(flags: Flags, name: str, words: str) -> None:
    """Makes error messages refer to the flag `name` as `words`, such as "--model_dir".

    Use it when the flag's value came from another flag or from a config file. It changes only what
    `spelling` returns, and not the flag's name on the command line.
    """
    vars(flags[name])["given_as"] = words


def fill(kind: type[T], flags: Flags, **given: Any) -> T:
    """Returns an instance of the dataclass `kind`, with each field set from the flag of its name.

    Values in `given` take precedence. A field that is itself a dataclass is filled recursively.
    """
    for name, field in inspect.signature(kind).parameters.items():
        if name not in given:
            is_group = dataclasses.is_dataclass(group := field.annotation)
            given[name] = fill(group, flags) if is_group else flags[name].value
    return kind(**given)


def spelling(flags: Flags, name: str) -> str:
    """Returns the text by which error messages should refer to the flag `name`.

    That is "--NAME", unless `rename` recorded that the user gave the value under another name.
    """
    return getattr(flags[name], "given_as", f"--{name}")


def resolved(flags: Flags) -> dict[str, Any]:
    """Returns every flag's value by name, as a JSON-serializable dict for logs and manifests.

    Aliases and ignored flags are left out. Secrets are replaced by `***`, here and in later
    messages. A local path that stands for an object store's URL is replaced by that URL.
    """
    values = {
        name: url_map.with_urls(value) if isinstance(value := flags[name].value, str) else value
        for name in flags
        if flags[name].name == name and not isinstance(flags[name].parser, IgnoredParser)
    }
    plain = json.loads(json.dumps(values, default=str))  # A user's flag may hold anything.
    masking.remember(plain)
    return dict(masking.masked(plain))
