"""Lists the full dotted names that a source file imports, or uses through its imports."""

import ast
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.legacy import guards

# A condition with such a word tests what is installed, so only one of its branches must work.
_PROBE = re.compile(
    r"^(hasattr|dir|find_spec)$|(^|_)py(thon)?_?[23]|^_*version|(tf|tensorflow|loose|parse)_?ver",
    re.I,
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# Limits on a name's parts and a variable's meanings, without which the work would be quadratic.
_MAX_PARTS = 12
_MAX_MEANINGS = 8

# Maps each variable to the full dotted names that it may stand for.
Meanings = Mapping[str, list[str]]


@dataclass(frozen=True)
class Reference:
    """A full dotted name that a line of a script uses, for `--check` to look up.

    Attributes:
        line: The line's number.
        name: The name with its aliases expanded, such as `tensorflow.train.Saver`. In a relative
            import it begins with dots.
        is_module: Whether it must be a module, as `x` must in `import x` and `from x import y`.
        is_import: Whether the line only imports it. That succeeds for any module that TensorFlow
            1.15 had.
    """

    line: int
    name: str
    is_module: bool = False
    is_import: bool = False


@dataclass(frozen=True)
class Choice:
    """Branches of a script of which only one must work, as in a `try` with a fallback.

    Each of `branches` lists the names that one branch uses, as `Reference`s and nested `Choice`s.
    `--check` reports a missing name only if every branch has one.
    """

    branches: list[list["Reference | Choice"]]


def find(tree: ast.Module) -> list[Reference | Choice]:
    """Returns a `Reference` for each dotted name that a parsed file imports or uses via an import.

    Those in the branches of a `try` with a fallback, or of an `if` that tests a version, are
    grouped as a `Choice`, since only one branch must work.
    """
    found: list[Reference | Choice] = []
    waiting: list[tuple[ast.AST, ChainMap[str, list[str]], list[Reference | Choice]]]
    waiting = [(tree, ChainMap(), found)]
    while waiting:
        node, meanings, into = waiting.pop()
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (ast.Module, *_FUNCTIONS)):
            meanings = _enter(node, meanings)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            into += _imported(node)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Load):
            if names := _resolve(node, meanings):
                into += (Reference(node.lineno, name) for name in names)
                children = []
        elif branches := _branches(node):
            into.append(choice := Choice([[] for _ in branches]))
            for branch, own in zip(branches, choice.branches, strict=True):
                waiting += [(child, meanings, own) for child in branch]
            children = list(getattr(node, "finalbody", ()))
        waiting += [(child, meanings, into) for child in children]
    return found


def _imported(node: ast.Import | ast.ImportFrom) -> list[Reference]:
    if isinstance(node, ast.Import):
        return [Reference(node.lineno, alias.name, True, True) for alias in node.names]
    module = "." * node.level + (node.module or "")
    prefix = f"{module}." if node.module else module
    named = (Reference(x.lineno, prefix + x.name, False, True) for x in node.names if x.name != "*")
    return [Reference(node.lineno, module, True, True), *named]


def _branches(node: ast.AST) -> list[Sequence[ast.AST]]:
    if isinstance(node, ast.Try) and (handlers := guards.fallbacks(node)):
        return [[*node.body, *node.orelse], *(handler.body for handler in handlers)]
    if isinstance(node, ast.If | ast.IfExp):
        words = (getattr(x, "id", "") or getattr(x, "attr", "") for x in ast.walk(node.test))
        if any(map(_PROBE.search, words)):
            return [x if isinstance(x, list) else [x] for x in (node.body, node.orelse)]
    return []


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yields a scope's syntax nodes in source order, without the bodies of nested functions."""
    waiting = list(ast.iter_child_nodes(scope))[::-1]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, _FUNCTIONS):
            waiting += list(ast.iter_child_nodes(node))[::-1]


def _enter(scope: ast.AST, outer: ChainMap[str, list[str]]) -> ChainMap[str, list[str]]:
    """Returns the full dotted names that each variable of a module or function may stand for.

    It follows imports and lines like `slim = tf.contrib.slim`. Any other assignment or argument
    hides the outer scope's variable of that name.

    Args:
        scope: The syntax node of the module or function.
        outer: The same mapping for the enclosing scopes. The result is a new child of it.
    """
    own: dict[str, list[str]] = {}
    meanings = outer.new_child(own)
    for node in _own_nodes(scope):
        for variable, names in _bindings(node, meanings):
            own[variable] = list(dict.fromkeys(own.get(variable, []) + names))[:_MAX_MEANINGS]
    return meanings


def _bindings(node: ast.AST, meanings: Meanings) -> list[tuple[str, list[str]]]:
    if isinstance(node, ast.Import):
        modules = ((a.asname, a.name if a.asname else a.name.partition(".")[0]) for a in node.names)
        return [(variable or module, [module]) for variable, module in modules]
    if isinstance(node, ast.ImportFrom) and node.module and not node.level:
        return [(a.asname or a.name, [f"{node.module}.{a.name}"]) for a in node.names]
    if isinstance(node, ast.Assign):
        names = _resolve(node.value, meanings)
        return [(target.id, names) for target in node.targets if isinstance(target, ast.Name)]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [(node.id, [])]
    return [(node.arg, [])] if isinstance(node, ast.arg) else []


def _resolve(node: ast.expr, meanings: Meanings) -> list[str]:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    roots = meanings.get(node.id, []) if isinstance(node, ast.Name) else []
    return [".".join([*root.split("."), *reversed(attributes)][:_MAX_PARTS]) for root in roots]
