"""The registry of patches. Every change that harness makes to another package goes through it.

A module declares a `Patch` at its top level, which changes nothing, and applies it later:

    _NO_LIMIT = Patch(When.TRAINING, "library.module.function", "Removes the limit on ...")

    def remove_limit() -> None:
        _NO_LIMIT.wrap(lambda original, x: original(x, limit=None))

`python -m tools` writes docs/reference/patches.md from the declarations, and `harness doctor`
checks that their targets exist. This module does not import TensorFlow.
"""

import contextlib
import enum
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from harness.errors import InputError

REMEDY = (
    "Install a release of that package which harness supports, or update the patch as harness's "
    "CONTRIBUTING.md describes."
)
_ABSENT = object()
_DECLARED: list["Patch"] = []


class When(enum.Enum):
    """The occasions on which harness patches other packages. Each value is a heading in the docs.

    A "plain" `model_fn` is a user's Estimator `model_fn` that builds its own train op.
    """

    IMPORT = "When harness imports TensorFlow"
    TRAINING = "During training"
    USER_CODE = "For a user's model or an old script"
    PLAIN_MODEL_FN = "While a plain `model_fn` or its `input_fn` is called"
    LEGACY = "Under `harness.legacy` or `--tf1`"
    TF1 = "Under `--tf1`, or `harness.legacy` without `--tf2`"
    SCRIPT = "Only under `harness.legacy`"


class Patch:
    """One declared monkey patch of another package, or a table of like patches.

    Creating it only registers it, and a method such as `wrap` or `set` applies it. Those methods
    raise `InputError` if a target is gone from the installed package. They change each target only
    once, however often they are called. Those that take several values or wrappers need either one
    for each target, in order, or a single one for all targets.

    Args:
        when: The occasion on which it is applied. This only sorts the list in the docs.
        targets: The dotted name of what it changes, or several names. `table[key]` names an entry
            of a dictionary. A `*` stands for names that are known only at run time; see `assign`.
        reason: Whole sentences that say what the patch does and why.
        is_new: Whether it adds names that the package may lack. Then only their parents must exist.

    Attributes:
        module: The name of the module that declares it.
        originals: For each place that it has changed, the owner and the value that was there. The
            key is the owner's `id`, with the attribute's name or the entry's key.
    """

    def __init__(
        self, when: When, targets: str | Iterable[str], reason: str, is_new: bool = False
    ) -> None:
        self.when, self.reason, self.is_new = when, reason, is_new
        self.targets = [targets] if isinstance(targets, str) else list(targets)
        self.module: str = sys._getframe(1).f_globals["__name__"]
        self.originals: dict[tuple[int, str], tuple[Any, Any]] = {}
        _DECLARED.append(self)

    def fault(self) -> str | None:
        """Returns an error message if a name that this patch changes is gone, or else None.

        It imports the targets' modules to look, but does not apply the patch.
        """
        for target in self.targets:
            needed = _split(target)[0] if self.is_new else target
            while "*" in needed:
                needed = _split(needed)[0]
            try:
                resolve(needed)
            except (AttributeError, ImportError, KeyError) as error:
                return (
                    f"{_release(target)} has no {needed} ({type(error).__name__}: {error}), so "
                    f'this patch in {self.module} cannot be applied: "{self.reason}"'
                )
        return None

    def check(self) -> None:
        """Raises `InputError` if a name that this patch changes is gone from its package."""
        if fault := self.fault():
            raise InputError(f"{fault} {REMEDY}")

    def wrap(self, *wrappers: Callable[..., Any]) -> None:
        """Sends each call of a target function to `wrapper(original, *arguments, **keywords)`.

        Pass one wrapper for each of the patch's targets, in order, or a single one for all. It does
        nothing if the patch has been applied already.
        """
        for owner, key, wrapper in self._places(wrappers):
            call = _calling(wrapper, _get(owner, key))
            is_static = isinstance(_own(owner, key), staticmethod)
            self.assign(owner, key, staticmethod(call) if is_static else call)

    def replace(self, make: Callable[[Any], Any]) -> None:
        """Replaces each of the patch's targets with `make(original)`, unless already applied.

        `make` is called now, once for each target, like a decorator. Unlike `wrap`, this adds no
        stack frame of its own to later calls.
        """
        for owner, key, _ in self._places([make]):
            self.assign(owner, key, make(_get(owner, key)))

    def set(self, *values: Any, keep_existing: bool = False) -> None:
        """Applies the patch by setting its targets to `values`, unless it is applied already.

        Args:
            values: One value for each target, in order, or a single one for all.
            keep_existing: Whether to set only the targets that do not exist yet.
        """
        for owner, key, value in self._places(values):
            if not keep_existing or _own(owner, key) is _ABSENT:
                self.assign(owner, key, value)

    def assign(self, owner: Any, key: str, value: Any) -> None:
        """Sets the attribute `key` of `owner`, or that entry of a dictionary, as part of the patch.

        Use it where the place is found at run time, so that the target cannot name it exactly. It
        records the old value, and does nothing if this patch has set that place before.
        """
        if self._claim(owner, key):
            _put(owner, key, value)

    def add_import_hooks(self, *finders: Any, last: bool = False) -> None:
        """Puts module finders at the start of `sys.meta_path`, or at its end if `last` is true.

        Only the first call on each patch has an effect.
        """
        if self._claim(sys, "meta_path"):
            place = len(sys.meta_path) if last else 0
            sys.meta_path[place:place] = finders

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Returns a context that, on exit, undoes what this patch has set inside the block.

        It applies nothing itself: call a method such as `set` in the block.
        """
        outer, self.originals = self.originals, {}
        try:
            yield
        finally:
            for (_, key), (owner, original) in self.originals.items():
                _put(owner, key, original)
            self.originals = outer

    @contextlib.contextmanager
    def wrapping(self, *wrappers: Callable[..., Any]) -> Iterator[None]:
        """Wraps the patch's target functions for the length of a `with` block.

        Each call of a target goes to `wrapper(original, *arguments, **keywords)`. Pass one wrapper
        for each target, in order, or a single one for all.
        """
        with self.scope():
            self.wrap(*wrappers)
            yield

    def _places(self, values: Sequence[Any]) -> list[tuple[Any, str, Any]]:
        """Pairs each target with its new value, as `(owner, key, value)`, without changing it.

        The owner is the module, class or dictionary that holds the target under `key`. `values` has
        one item for each target, or a single one for all. Returns an empty list if the patch has
        been applied, and raises `InputError` if a target is gone.
        """
        if self.originals:
            return []
        self.check()
        values = [*values] * len(self.targets) if len(values) == 1 else values
        pairs = zip(map(_split, self.targets), values, strict=True)
        return [(resolve(parent), key, value) for (parent, key), value in pairs]

    def _claim(self, owner: Any, key: str) -> bool:
        """Records the current value of the attribute or entry `key` of `owner`, before a change.

        Returns True if the caller should go on to change it, and False if this patch already has.
        """
        if not self.originals:
            self.check()
        if (id(owner), key) in self.originals:
            return False
        self.originals[id(owner), key] = (owner, _own(owner, key))
        return True


def within(parent: str, names: str | Iterable[str]) -> list[str]:
    """Returns `parent.name` for each of `names`, as targets for a `Patch`.

    `names` is an iterable, or one string of names separated by whitespace.
    """
    return [f"{parent}.{name}" for name in (names.split() if isinstance(names, str) else names)]


def resolve(name: str) -> Any:
    """Returns the object named by `a.b.c` or `a.table[key]`, and imports modules as needed."""
    parent, key = _split(name)
    if not parent:
        return importlib.import_module(name)
    owner = resolve(parent)
    # The attribute comes first, because importing some of TensorFlow's modules makes a copy.
    if hasattr(owner, "__path__") and not hasattr(owner, key):
        return importlib.import_module(name)
    return _get(owner, key)


def declared() -> list[Patch]:
    """Returns every patch, after importing the modules that declare one, and so TensorFlow."""
    package = Path(__file__).parent
    for directory, _, names in os.walk(package, followlinks=True):
        for path in (Path(directory, name) for name in names if name.endswith(".py")):
            if b"\nfrom harness.patching import " in path.read_bytes():
                parts = path.relative_to(package.parent).with_suffix("").parts
                importlib.import_module(".".join(parts).removesuffix(".__init__"))
    own = (patch for patch in _DECLARED if patch.module.startswith("harness."))
    return sorted(own, key=lambda patch: patch.module)


def _split(name: str) -> tuple[str, str]:
    """Splits `parent.attribute` or `parent[key]` into its two parts."""
    parent, _, key = name[:-1].rpartition("[") if name.endswith("]") else name.rpartition(".")
    return parent, key


def _get(owner: Any, key: str) -> Any:
    return owner[key] if isinstance(owner, dict) else getattr(owner, key)


def _own(owner: Any, key: str) -> Any:
    """Returns the attribute or dictionary entry `key` that `owner` itself stores, or `_ABSENT`.

    It ignores base classes and `__getattr__`.
    """
    return (owner if isinstance(owner, dict) else vars(owner)).get(key, _ABSENT)


def _put(owner: Any, key: str, value: Any) -> None:
    if not isinstance(owner, dict):
        delattr(owner, key) if value is _ABSENT else setattr(owner, key, value)
    elif value is _ABSENT:
        del owner[key]
    else:
        owner[key] = value


def _calling(wrapper: Callable[..., Any], original: Any) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return call


def _release(target: str) -> str:
    """Returns the package and version of the dotted name `target`, such as "numpy 2.0.2"."""
    from importlib import metadata

    package = target.partition(".")[0]
    if package in sys.stdlib_module_names:
        return f"Python {sys.version.split()[0]}"
    with contextlib.suppress(metadata.PackageNotFoundError):
        return f"{package} {metadata.version(package)}"
    return f"{package} {getattr(sys.modules.get(package), '__version__', '(version unknown)')}"
