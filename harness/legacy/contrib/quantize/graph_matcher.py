"""Finds trees of ops by their types. The Object Detection API's exporters use it."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

# For each pattern that matched: its op, and the tensor through which that was reached.
Found = dict[Any, tuple[Any, Any]]


class OpTypePattern:
    """An op of a type such as `Add|AddV2` or `*`, with inputs that match if they are given."""

    def __init__(
        self, op_type: str, name: Any = None, inputs: Any = None, ordered_inputs: bool = True
    ) -> None:
        self.name, self._types, self._is_ordered = name, op_type.split("|"), ordered_inputs
        self._inputs = [OpTypePattern(x) if isinstance(x, str) else x for x in inputs or ()]

    def match(self, op: Any, tensor: Any) -> Found | None:
        if self._types != ["*"] and op.type not in self._types:
            return None
        if self._inputs and len(self._inputs) != len(op.inputs):
            return None
        for order in [self._inputs] if self._is_ordered else itertools.permutations(self._inputs):
            parts = [pattern.match(x.op, x) for pattern, x in zip(order, op.inputs, strict=False)]
            if all(parts):
                return {self: (op, tensor), **collections.ChainMap(*filter(None, parts))}
        return None


class OneofPattern:
    """The first of several patterns that matches."""

    def __init__(self, sub_patterns: Sequence[Any]) -> None:
        self._patterns = sub_patterns

    def match(self, op: Any, tensor: Any) -> Found | None:
        return next(filter(None, (pattern.match(op, tensor) for pattern in self._patterns)), None)


class MatchResult:
    """One match, in which a pattern is looked up by itself or by its name."""

    def __init__(self, found: Found) -> None:
        self._found = found | {pattern.name: x for pattern, x in found.items() if pattern.name}

    def get_op(self, pattern_or_name: Any) -> Any:
        return self._found.get(pattern_or_name, (None, None))[0]

    def get_tensor(self, pattern_or_name: Any) -> Any:
        return self._found.get(pattern_or_name, (None, None))[1]


class GraphMatcher:
    """Looks for one pattern."""

    def __init__(self, pattern: Any) -> None:
        self._pattern = pattern

    def match_op(self, op: Any) -> MatchResult | None:
        return MatchResult(found) if (found := self._pattern.match(op, None)) else None

    def match_ops(self, ops: Sequence[Any]) -> Iterator[MatchResult]:
        return filter(None, map(self.match_op, ops))

    def match_graph(self, graph: Any) -> Iterator[MatchResult]:
        return self.match_ops(graph.get_operations())
