"""`rules.ORDER` lists every edit of a finished graph, and decides the order of the edits."""

import importlib
import pkgutil

from harness import graph_edits
from harness.graph_edits import rules
from harness.graph_edits.rule import Rule


def subclasses(base):
    return {x for child in base.__subclasses__() for x in (child, *subclasses(child))}


def test_every_rule_is_listed_once():
    for module in pkgutil.iter_modules(graph_edits.__path__):
        importlib.import_module(f"{graph_edits.__name__}.{module.name}")
    defined = [rule for rule in subclasses(Rule) if rule.__module__.startswith("harness.")]
    assert sorted(rules.ORDER, key=str) == sorted(defined, key=str)


def test_each_rule_sees_the_edits_of_those_before_it(monkeypatch):
    calls = []

    def select(self, graph):
        calls.append((type(self), "select"))
        return ["new", "old"]

    for rule in rules.ORDER:
        monkeypatch.setattr(rule, "select", select)
        monkeypatch.setattr(rule, "edit", lambda self, op: calls.append((type(self), op)))
    backwards = [object.__new__(rule) for rule in reversed(rules.ORDER)]
    rules.apply(None, backwards, may_edit=lambda op: op == "new")
    assert calls == [(rule, call) for rule in rules.ORDER for call in ("select", "new")]
