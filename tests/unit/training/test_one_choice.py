"""Only `runner._choose_driver` asks what kind of model a job has. The rest calls its driver."""

import ast
from pathlib import Path

import pytest

import harness.training

ROOT = Path(harness.training.__file__).parent
MODULES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.rglob("*.py"))
# What tells the kinds of model apart, and the classes that only one kind has.
SIGNALS = {"has_own_train_op", "OWN_PREFIX"}
KINDS = {"Driver", "UserModelDriver", "PlainDriver", "TrainOp", "PlainTrainOp", "InputFn"}
KINDS |= {"RecordInput", "TrainingInput", "EvaluationInput", "InOwnGraph", "InTrainingGraph"}
BRANCHES = (ast.If, ast.IfExp, ast.While, ast.BoolOp, ast.Match, ast.comprehension)


def names_in(node):
    return {getattr(x, "id", None) or getattr(x, "attr", None) for x in ast.walk(node)}


def offences(source, may_import_plain=False):
    """Yields the code that could make a module depend on the kind of model."""
    tree = ast.parse(source)
    tree.body = [x for x in tree.body if getattr(x, "name", "") != "_choose_driver"]
    yield from SIGNALS & names_in(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and "cast" in names_in(node.func) and KINDS & names_in(node):
            yield ast.unparse(node)
        if isinstance(node, BRANCHES):
            tested = getattr(node, "test", None) or getattr(node, "subject", node)
            yield from KINDS & names_in(tested)
        if isinstance(node, ast.Assign) and "isinstance" in names_in(node):
            yield from KINDS & names_in(node)
        if isinstance(node, ast.ImportFrom) and not may_import_plain:
            imported = [f"{node.module}.{alias.name}" for alias in node.names]
            yield from (x for x in imported if "training.plain" in x or "data.input_fn" in x)


@pytest.mark.parametrize("module", MODULES)
def test_no_module_asks_for_the_kind_of_model(module):
    assert not list(offences((ROOT / module).read_text(), module.startswith("plain/")))


@pytest.mark.parametrize(
    "source",
    [
        "strict = job.graph.has_own_train_op",
        "if isinstance(source, InputFn): pass",
        "is_ours = isinstance(train_op, TrainOp)",
        "context = cast(TrainOp, train_op)",
        "from harness.training import plain",
    ],
)
def test_the_check_finds_each_way_of_asking(source):
    assert list(offences(source))
