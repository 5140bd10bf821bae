"""What holds of the source as a whole. import-linter checks its layers."""

import ast

from harness import registry
from tests.support.processes import ROOT

SOURCES = sorted(
    {path.resolve() for name in ("harness", "models") for path in (ROOT / name).rglob("*.py")}
)


def test_every_module_and_public_class_says_what_it_is():
    silent = []
    for path in SOURCES:
        module = ast.parse(path.read_text())
        classes = [x for x in module.body if isinstance(x, ast.ClassDef) and x.name[0] != "_"]
        silent += [
            f"{path}: {getattr(x, 'name', '')}"
            for x in (module, *classes)
            if not ast.get_docstring(x)
        ]
    assert len(SOURCES) > 300 and not silent


def test_each_row_of_the_registry_has_its_models_name():
    assert [x.name for x in registry.models()] == [x.stored_name for x in registry.MODELS.values()]
