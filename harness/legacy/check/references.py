"""Lists the full names that a module imports or reaches through its imports."""

import ast
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

_CAUGHT = {"AttributeError", "ImportError", "ModuleNotFoundError"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
# More add nothing to a verdict, and would make the work quadratic.
_MAX_PARTS = 12
_MAX_MEANINGS = 8

# variable: the full names that it may stand for
Meanings = Mapping[str, list[str]]


@dataclass(frozen=True)
class Reference:
    line: int
    name: str
    is_module: bool = False


def find(tree: ast.Module) -> Iterator[Reference]:
    """Leaves out those in a `try` whose handler gives the script another way."""
    waiting: list[tuple[ast.AST, ChainMap[str, list[str]]]] = [(tree, ChainMap())]
    while waiting:
        node, meanings = waiting.pop()
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, (ast.Module, *_FUNCTIONS)):
            meanings = _enter(node, meanings)
        elif isinstance(node, ast.Import):
            yield from (Reference(node.lineno, alias.name, True) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield Reference(node.lineno, node.module, True)
            named = (alias for alias in node.names if alias.name != "*")
            yield from (Reference(alias.lineno, f"{node.module}.{alias.name}") for alias in named)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
            if names := _resolve(node, meanings):
                yield from (Reference(node.lineno, name) for name in names)
                children = []
        elif isinstance(node, ast.Try) and any(map(_recovers, node.handlers)):
            children = [*node.handlers, *node.orelse, *node.finalbody]
        waiting += [(child, meanings) for child in children]


def _recovers(handler: ast.ExceptHandler) -> bool:
    """A broad handler does not count: it is usually there to report errors."""
    named = ast.walk(handler.type) if handler.type else []
    catches = any(isinstance(node, ast.Name) and node.id in _CAUGHT for node in named)
    return catches and not isinstance(handler.body[-1], ast.Raise)


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """In the order of the source, and without the insides of nested functions."""
    waiting = list(ast.iter_child_nodes(scope))[::-1]
    while waiting:
        yield (node := waiting.pop())
        if not isinstance(node, _FUNCTIONS):
            waiting += list(ast.iter_child_nodes(node))[::-1]


def _enter(scope: ast.AST, outer: ChainMap[str, list[str]]) -> ChainMap[str, list[str]]:
    """Follows imports, and lines like `slim = tf.contrib.slim`. Other variables hide those."""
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
