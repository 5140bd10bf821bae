"""Pairs the inputs, and the outputs, of two models: as the flags say, by name, or by shape."""

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence

from harness.errors import InputError
from harness.verify.exports.flags import Pair

# For each input or output of a model, all the names that it goes by, the most telling first.
Names = Mapping[str, Sequence[str]]


def find(wanted: str, names: Names) -> str | None:
    """Returns the one entry of `names` that the user's name `wanted` stands for, or None."""
    if wanted in names:
        return wanted
    for is_same in _NAME_TESTS:
        if len(found := [x for x, known in names.items() if is_same([wanted], known)]) == 1:
            return found[0]
    return None


def given(pairs: Iterable[Pair], first: Names, second: Names, flag: str) -> list[Pair]:
    """Returns the pairs in the flag `flag`, under the models' own names for them."""

    def own(wanted: str, names: Names, which: str) -> str:
        if (name := find(wanted, names)) is None:
            raise InputError(
                f"--{flag}: the {which} model has no {wanted}. It has {', '.join(names)}. Write "
                "FIRST=SECOND where the two models' names differ."
            )
        return name

    found = [Pair(own(a, first, "first"), own(b, second, "second")) for a, b in pairs]
    if any(len(set(names)) < len(found) for names in zip(*found, strict=True)):
        raise InputError(f"--{flag} names the same tensor twice. Name each only once.")
    return found


def complete(
    known: Sequence[Pair], first: Names, second: Names, fits: Callable[[str, str], bool], flag: str
) -> list[Pair]:
    """Returns `known`, and the further pairs that names or shapes leave no doubt about.

    Args:
        known: The pairs that the user gave.
        first: The first model's inputs, or its outputs.
        second: The same of the second model.
        fits: Says whether the shapes and types of an entry of each allow them to be a pair.
        flag: The flag to show in the `InputError` for an ambiguous pairing.
    """
    pairs = list(known)

    def candidates(test: Callable[[str, str], bool]) -> list[Pair]:
        left, right = unpaired(pairs, first, second)
        return [Pair(a, b) for a in left for b in right if test(a, b)]

    def by_name(is_same: "_NameTest") -> Callable[[str, str], bool]:
        return lambda a, b: is_same(_telling(first[a]), _telling(second[b]))

    for test in (*map(by_name, _NAME_TESTS), fits, lambda a, b: len(first) == len(second) == 1):
        found = candidates(test)
        pairs += [p for p in found if sum(p[0] == a or p[1] == b for a, b in found) == 1]
    if doubtful := candidates(fits):
        left, right = (", ".join(dict.fromkeys(names)) for names in zip(*doubtful, strict=True))
        for pair in doubtful:
            pairs += [pair] * all(pair[0] != a and pair[1] != b for a, b in pairs)
        raise InputError(
            f"neither names nor shapes tell how to pair the first model's {left} with the "
            f"second's {right}. Pass {as_flag(flag, pairs)}, with the pairs corrected if that "
            "order is wrong."
        )
    return sorted(pairs, key=lambda pair: list(first).index(pair.first))


def unpaired(pairs: Sequence[Pair], first: Names, second: Names) -> tuple[list[str], list[str]]:
    """Returns the entries of `first`, and those of `second`, that are in no pair."""
    left, right = {pair.first for pair in pairs}, {pair.second for pair in pairs}
    return [x for x in first if x not in left], [x for x in second if x not in right]


def as_flag(flag: str, pairs: Iterable[Pair]) -> str:
    """Returns the flag that gives these pairs, quoted for a shell."""
    return f"--{flag}={shlex.quote(','.join(a if a == b else f'{a}={b}' for a, b in pairs))}"


def _telling(names: Sequence[str]) -> list[str]:
    """Leaves out the names that TensorFlow gives a function's results, which tell only an order."""
    return [name for name in names if "PartitionedCall" not in name] or list(names)


def _plain(name: str) -> str:
    """Returns a name without what converters add to it, or replace in it."""
    return re.sub(r"\W", "_", name.removesuffix(":0").removeprefix("serving_default_"))


def _is_scoped(long: str, short: str) -> bool:
    """Returns whether `long` is `short` under a scope, such as the `import/` of a loaded graph."""
    return long.removesuffix(":0").endswith("/" + short.removesuffix(":0"))


_NameTest = Callable[[Sequence[str], Sequence[str]], bool]
# Ways in which two lists of names can be those of one tensor, the surest first.
_NAME_TESTS: tuple[_NameTest, ...] = (
    lambda left, right: left[0].removesuffix(":0") == right[0].removesuffix(":0"),
    lambda left, right: not set(map(_plain, left)).isdisjoint(map(_plain, right)),
    lambda left, right: any(_is_scoped(a, b) or _is_scoped(b, a) for a in left for b in right),
)
