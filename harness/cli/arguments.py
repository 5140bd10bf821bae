"""Parses command lines into absl flags, accepting absl's, argparse's and TF1's spellings."""

import difflib
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from absl import flags as absl_flags

from harness import masking
from harness.cli import flagfile
from harness.cli.flagfile import RawFlag
from harness.errors import InputError
from harness.storage import inputs, remote, url_map

log = logging.getLogger(__name__)

MAX_NESTING = 16
MAX_FLAGFILES = 256

_FLAG = re.compile(r"--?([A-Za-z_][\w.-]*)(?:=(.*))?", re.DOTALL)
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "1", "yes", "y", "on"), "true"),
    **dict.fromkeys(("false", "f", "0", "no", "n", "off"), "false"),
}
# absl's own flags, which old launch scripts pass out of habit.
_HARMLESS = {"logtostderr", "alsologtostderr", "stderrthreshold", "verbosity", "v", "undefok"}
# By difflib's measure, a name this similar to a flag's is taken for a misspelling of it.
_MISSPELT_SIMILARITY = 0.75


class InputFileParser(absl_flags.ArgumentParser):  # type: ignore[type-arg]
    """The absl parser that marks a string flag as the path of an input file.

    If a flagfile sets such a flag to a path that is not in the working directory, the path is also
    looked up relative to that flagfile.
    """


class OutputParser(absl_flags.ArgumentParser):  # type: ignore[type-arg]
    """The absl parser that marks a string flag as the path of an output directory or file.

    If such a flag is an object store's URL, the program writes to a local path, which is uploaded.
    `is_directory` says whether the flag names a directory, rather than a file.
    """

    def __init__(self, is_directory: bool) -> None:
        self.is_directory = is_directory


class IgnoredParser(absl_flags.ArgumentParser):  # type: ignore[type-arg]
    """The absl parser that marks an obsolete flag, which old launch scripts may still pass.

    Such a flag is accepted with any value or none, and has no effect except to log a warning.
    """


def apply(
    flags: absl_flags.FlagValues, arguments: Sequence[str], abbreviable: Sequence[str] = ()
) -> None:
    """Sets `flags` from a command line and its flagfiles. A repeated flag keeps its last value.

    Args:
        flags: The defined flags, which are changed in place.
        arguments: The command line, without the program's name.
        abbreviable: The flags that may be shortened to an unambiguous prefix, as in argparse.

    Raises:
        InputError: If a value is invalid, or an unknown flag looks like a misspelling of a known
            one. Other unknown flags only cause a warning.
    """
    latest: dict[str, RawFlag] = {}
    expanded = list(_expand(_split_command_line(arguments), (), []))
    listed = ",".join(given.value or "" for given in expanded if given.name == "undefok")
    may_be_undefined = {name.strip() for name in listed.replace("-", "_").split(",")}
    for given in expanded:
        if known := _canonical(flags, given, abbreviable):
            latest[known.name] = known
        elif _spellings(given).isdisjoint(may_be_undefined | _HARMLESS):
            _report_unknown(flags, given)
    for given in latest.values():
        _assign(flags[given.name], given)
    flags.mark_as_parsed()


def apply_known(flags: absl_flags.FlagValues, arguments: Sequence[str]) -> None:
    """Sets `flags` in place from the command line `arguments`, silently skipping unknown flags.

    This is a first pass, to read a flag such as --model that decides which other flags exist.
    """
    for given in _expand(_split_command_line(arguments), (), []):
        if known := _canonical(flags, given, ()):
            _assign(flags[known.name], known)
    flags.mark_as_parsed()


def expanded(arguments: Sequence[str]) -> list[str]:
    """Returns a command line with its flagfiles read, and each flag as --name=value or --name."""
    return [
        f"--{given.name.replace('-', '_')}{'' if given.value is None else '=' + given.value}"
        for given in _expand(_split_command_line(arguments), (), [])
    ]


def _split_command_line(arguments: Sequence[str]) -> list[RawFlag]:
    found: list[RawFlag] = []
    for argument in arguments:
        if flag := _FLAG.fullmatch(argument):
            found.append(RawFlag(flag[1], flag[2]))
        elif found and found[-1].value is None and argument != "--":
            found[-1] = replace(found[-1], value=argument)
        elif argument.strip() not in ("", "--"):
            raise InputError(
                f"{argument!r} is not a flag. Write --name=value, and quote a pattern such as "
                "'data/*' so that the shell does not expand it."
            )
    return found


def _expand(
    flags: Iterable[RawFlag], parents: tuple[Path, ...], seen: list[Path]
) -> Iterator[RawFlag]:
    for given in flags:
        masking.remember(given.value, given.name)
        if given.name != "flagfile":
            yield given
            continue
        what = f"{given.where}--flagfile"
        if not given.value:
            raise InputError(f"{what} needs a path: --flagfile=PATH.")
        path = Path(inputs.local(_locate(given), what))
        seen.append(path)
        if path.resolve() in parents:
            raise InputError(f"{what}: {path} includes itself. Remove that --flagfile.")
        if len(parents) >= MAX_NESTING or len(seen) > MAX_FLAGFILES:
            raise InputError(
                f"{what}: too many flagfiles include each other. The limit is {MAX_FLAGFILES} "
                f"flagfiles, nested {MAX_NESTING} deep. Merge some of them into one file."
            )
        yield from _expand(flagfile.read(path, what), (*parents, path.resolve()), seen)


def _locate(given: RawFlag) -> str:
    """Returns the path or URL of the input file that is the value of the flag `given`.

    If the flag came from a flagfile, and the path does not exist in the working directory, it is
    looked up relative to that flagfile. If it is not there either, it is returned as it was
    written.
    """
    path = given.value or ""
    if not (given.file and path) or "://" in path or Path(path).exists():
        return path
    beside = given.file.parent / path
    # A flagfile from an object store was downloaded alone, so files beside it need their URLs.
    if remote.is_url(url := url_map.with_urls(str(beside))):
        return url
    return str(beside) if beside.exists() else path


def _canonical(
    flags: absl_flags.FlagValues, given: RawFlag, abbreviable: Sequence[str]
) -> RawFlag | None:
    """Returns a copy of the flag `given` under its defined name, or None if it is unknown.

    This resolves hyphens, aliases and abbreviations, and turns --noNAME into NAME=false.

    Args:
        flags: The defined flags.
        given: A flag's name and value, as the user wrote them.
        abbreviable: The names of the flags that may be shortened to a prefix.

    Raises:
        InputError: If an abbreviation could mean several flags.
    """
    name, value = given.name.replace("-", "_"), given.value
    positive = re.sub("^no_?", "", name)
    if name not in flags and positive in flags and _is_switch(flags[positive]):
        name, value = positive, "false" if _boolean(given) == "true" else "true"
    if name in flags:
        return replace(given, name=flags[name].name, value=value)
    if name in _HARMLESS or positive in _HARMLESS:
        return None
    meant = sorted({flags[whole].name for whole in abbreviable if whole.startswith(name)})
    if len(meant) > 1:
        raise InputError(
            f"{given.where}--{given.name} could mean --{' or --'.join(meant)}. Write the flag's "
            "full name."
        )
    if meant:
        return replace(given, name=meant[0])
    return None


def _spellings(given: RawFlag) -> set[str]:
    """Returns the names by which the unknown flag `given` is compared with other flags' names.

    They are its name with underscores for hyphens, and the same without any leading "no" or "no_".
    """
    name = given.name.replace("-", "_")
    return {name, re.sub("^no_?", "", name)}


def _report_unknown(flags: absl_flags.FlagValues, given: RawFlag) -> None:
    """Logs a warning for the unknown flag `given`, or raises `InputError` if it seems misspelt.

    `tf.app.run` ignored unknown flags, and launchers rely on that. But after a misspelling, the
    job would run without the setting that the user meant.
    """
    names = {name.lower() for name in _spellings(given)}
    near = [known for known in flags if any(_resembles(name, known.lower()) for name in names)]
    if nearest := difflib.get_close_matches(max(names, key=len), near, n=1, cutoff=0):
        raise InputError(
            f"{given.where}there is no flag --{given.name}. Did you mean --{nearest[0]}? Correct "
            f"the name, or pass --undefok={given.name} to ignore the flag."
        )
    log.warning("%sunknown flag --%s is ignored.", given.where, given.name)


def _resembles(name: str, known: str) -> bool:
    """Returns whether the unknown flag `name` looks like a mistake for the defined flag `known`.

    It does if the two are spelt similarly, have the same letters in another order, or if every
    underscore-separated word of `name` is in `known`.
    """
    return (
        difflib.SequenceMatcher(None, name, known).ratio() >= _MISSPELT_SIMILARITY
        or sorted(name) == sorted(known)
        or set(name.split("_")) <= set(known.split("_"))
    )


def _is_switch(flag: absl_flags.Flag) -> bool:  # type: ignore[type-arg]
    return flag.boolean or isinstance(flag.parser, IgnoredParser)


def _boolean(given: RawFlag) -> str:
    word = (given.value or "true").lower()
    if word not in _BOOLEANS:
        raise InputError(
            f"{given.where}--{given.name} must be true or false, but is {given.value!r}."
        )
    return _BOOLEANS[word]


def _assign(flag: absl_flags.Flag, given: RawFlag) -> None:  # type: ignore[type-arg]
    if isinstance(flag.parser, IgnoredParser):
        log.warning("%s--%s is ignored: %s", given.where, given.name, flag.help)
        return
    value = given.value
    if flag.boolean:
        value = _boolean(given)
    elif value is None:
        raise InputError(f"{given.where}--{given.name} needs a value: --{given.name}=VALUE.")
    elif "\0" in value:
        raise InputError(
            f"{given.where}the value of --{given.name} contains a null character. Remove that "
            "character."
        )
    elif isinstance(flag.parser, InputFileParser):
        value = _locate(given)
    try:
        flag.parse(value)
        valid = not isinstance(flag.value, float) or math.isfinite(flag.value)
    except absl_flags.IllegalFlagValueError:
        valid = False
    if not valid:
        choices = getattr(flag.parser, "enum_values", None)
        expected = f"one of {', '.join(choices)}" if choices else flag.parser.syntactic_help
        raise InputError(
            f"{given.where}--{given.name}={value} is not valid. The value must be {expected}."
        )
    if isinstance(flag.parser, absl_flags.EnumParser) and flag.value != value:
        log.info("--%s=%s is read as %s.", given.name, value, flag.value)
