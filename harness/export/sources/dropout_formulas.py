"""Recognises dropout and other training noise by evaluating the subgraph around a random op.

A formula, meaning a small elementwise subgraph, counts as dropout only if its mean over all values
of its random op equals its input. Inference can then leave it out.
"""

import collections
import contextlib
import enum
import itertools
import re
import statistics
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from harness.export.graph import random_ops, scalars, writes
from harness.export.graph.editable import Graph, Node, node_of

_UNIFORM = {"RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"}
NORMAL = {
    *("RandomStandardNormal", "StatelessRandomNormal", "StatelessRandomNormalV2"),
    *("TruncatedNormal", "StatelessTruncatedNormal", "StatelessTruncatedNormalV2"),
}
_QUANTILES = np.array([statistics.NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)])
# The inputs on which a formula is evaluated.
INPUTS = np.array([[0.0], [1.0], [-2.7]])
# The values to assume for a dropout rate that is fed or scheduled.
_RATES = (0.3, 0.6)
# Rounding a dropout's scale to float16 causes an error of nearly this much.
_TOLERANCE = 2e-3
_MAX_OPS_BEFORE, _MAX_OPS_AFTER, _MAX_SETTINGS = 2, 4, 16
# Keras documents this layer as active in training only.
_KERAS_NOISE = re.compile(r"(^|/)gaussian_noise(_\d+)*/")


class _Kind(enum.Enum):
    """Classifies a tensor, in the search for dropout, as a scalar setting, as noise or as data."""

    SETTING = "only scalars, such as a dropout rate"
    NOISE = "scalars and one random op"
    DATA = "anything else"


class _Form(enum.Enum):
    """How training noise changes a tensor: it masks it, scales it, or is added to it."""

    MASK = "drops some of it"
    SCALE = "multiplies it"
    SHIFT = "is added to it"


class Dropout(NamedTuple):
    """One dropout, or other training noise, that was found in a graph.

    It is the subgraph from the tensor `start` to the node `end`. Averaged over the noise, its
    output equals `start` (alpha dropout is the exception), so inference can replace `end` with
    `start`.
    """

    start: str
    end: str
    # The node that combines the noise with the data, and the index of its noise input.
    join: str
    place: int
    random_op: str
    form: _Form
    # The mean of that noise input, or None if feeding the mean would not turn the dropout off.
    mean: float | None

    def is_for_training(self, allow_sampling: bool | None) -> bool:
        """Returns whether this noise is only for training, so that the export should remove it.

        Dropout masks always are. Other noise could be meant for sampling, so it is kept if
        `allow_sampling` is True (--allow_sampling), and removed if it is False. With None,
        multiplicative noise and Keras's GaussianNoise are removed, and other additive noise is
        kept.
        """
        if allow_sampling is not None:
            return self.form is _Form.MASK or not allow_sampling
        return self.form is not _Form.SHIFT or bool(_KERAS_NOISE.search(self.join))


class Formulas:
    """Finds the random ops that a graph's outputs depend on, and the dropouts built from them."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.needed_nodes()
        self.kinds: dict[str, _Kind] = {}
        self.random_op_of: dict[str, str] = {}
        self.readers: dict[str, list[Node]] = collections.defaultdict(list)
        # A placeholder of unknown shape may be a rate or the data. Only data is passed to a Shape
        # op.
        measured = {x.input[0] for x in self.nodes if x.op == "Shape"} | set(graph.inputs)
        for node in self.nodes:
            kind = self._classify(node)
            is_data = kind is _Kind.SETTING and node.name in measured
            self.kinds[node.name] = _Kind.DATA if is_data else kind
            for tensor in scalars.operands(node):
                self.readers[node_of(tensor)].append(node)

    def dropouts(self) -> Iterator[Dropout]:
        """Yields a `Dropout` for each dropout or similar noise that the outputs depend on.

        It looks for subgraphs whose output, averaged over their random op, equals their input.
        """
        taken: set[str] = set()
        for node in self.nodes:
            kinds = [self._kind(x) for x in scalars.operands(node)]
            is_join = kinds.count(_Kind.DATA) == 1 and _Kind.NOISE in kinds
            if is_join and node.op in scalars.OPS and (found := self._dropout(node, kinds, taken)):
                taken.add(found.end)
                yield found

    def idle_random_ops(self) -> list[str]:
        """Returns the names of the random ops whose values cannot affect the outputs.

        An example is the random op of a sparse dropout with a rate of 0.
        """
        exits = collections.defaultdict(list)
        for name, random_op in self.random_op_of.items():
            is_read = any(self.kinds[x.name] is _Kind.DATA for x in self.readers[name])
            if is_read or name in self.graph.outputs:
                exits[random_op].append(name)
        idle = []
        for random_op, names in exits.items():
            with contextlib.suppress(scalars.Unknown):
                if not any(np.ptp(self.sampled(x, random_op, x, {})[0]) for x in names):
                    idle.append(random_op)
        return idle

    def settings(self, tensors: list[str]) -> list[str]:
        """Returns the names of the scalar settings that these tensors depend on, nearest first.

        A setting, such as a fed dropout rate, is a tensor other than a Const that depends on
        neither the data nor a random op. At most `_MAX_SETTINGS` are returned.
        """
        found: list[str] = []
        pending, seen = collections.deque(tensors), set()
        while pending and len(found) < _MAX_SETTINGS:
            tensor = pending.popleft()
            if tensor in seen or self._kind(tensor) is _Kind.DATA or tensor in self.graph.values:
                continue
            seen.add(tensor)
            found += [tensor] * (self._kind(tensor) is _Kind.SETTING)
            if (node := self.graph.producer(tensor)).op not in _UNIFORM | NORMAL:
                pending += scalars.operands(node)
        return found

    def sampled(self, tensor: str, random_op: str, noise: str, given: Mapping[str, Any]) -> Any:
        """Evaluates a tensor with NumPy on a grid that covers the distribution of one random op.

        Args:
            tensor: The name of the tensor to evaluate.
            random_op: The uniform or normal random op to vary.
            noise: The noise tensor, such as a mask, whose discontinuity must be located exactly.
            given: The values to assume for other tensors, by name.

        Returns:
            The tensor's values, and the probability of each.
        """
        if self.graph.nodes[random_op].op in NORMAL:
            points, weights = _QUANTILES, np.full(len(_QUANTILES), 1 / len(_QUANTILES))
        else:
            points = cell = np.linspace(0, 1 - 1e-12, 65)
            # A mask jumps from 0 to 1 at its rate. Refining the grid there makes its mean exact.
            for _ in range(4):
                values = scalars.evaluate(self.graph, noise, {**given, random_op: cell})
                jump = int(np.argmax(np.abs(np.diff(values + 0 * cell))))
                cell = np.linspace(cell[jump], cell[jump + 1], 65)
                points = np.union1d(points, cell)
            edges = np.concatenate([[0], (points[1:] + points[:-1]) / 2, [1]])
            weights = np.diff(edges)
        return scalars.evaluate(
            self.graph, tensor, {**given, random_op: points}
        ) + 0 * points, weights

    def _kind(self, tensor: str) -> _Kind:
        # A loop's NextIteration input has not been classified yet.
        return self.kinds.get(node_of(tensor), _Kind.DATA)

    def _classify(self, node: Node) -> _Kind:
        if node.op in _UNIFORM | NORMAL:
            self.random_op_of[node.name] = node.name
            return _Kind.NOISE
        if node.op == "Const":
            return _Kind.SETTING if scalars.is_number(self.graph.values[node.name]) else _Kind.DATA
        if node.op == "Placeholder" or node.op in writes.VARIABLES:
            return _Kind.DATA if node.attr["shape"].shape.dim else _Kind.SETTING
        operands = scalars.operands(node)
        kinds = set(map(self._kind, operands))
        is_source = not operands and node.op != "ZerosLike"
        if _Kind.DATA in kinds or is_source or node.op in random_ops.BUILDERS:
            return _Kind.DATA
        if _Kind.NOISE not in kinds:
            return _Kind.SETTING
        sources = {self.random_op_of[x] for x in map(node_of, operands) if x in self.random_op_of}
        if node.op not in scalars.OPS or len(sources) > 1:
            return _Kind.DATA
        self.random_op_of[node.name] = sources.pop()
        return _Kind.NOISE

    def data(self, node: Node) -> list[str]:
        """Returns the names of the node's inputs that carry data, such as activations.

        It leaves out random noise, and scalars such as a dropout rate.
        """
        return [x for x in scalars.operands(node) if self._kind(x) is _Kind.DATA]

    def _is_step(self, node: Node) -> bool:
        """Returns whether the node is elementwise arithmetic on exactly one data tensor.

        Its other inputs may be scalars or noise, and an Identity counts too. Such a node may be one
        step of a dropout, such as the division by the keep probability.
        """
        is_arithmetic = node.op in scalars.OPS and node.op not in {*scalars.PASS_THROUGH, "Cast"}
        return (is_arithmetic or node.op == "Identity") and len(self.data(node)) == 1

    def _dropout(self, join: Node, kinds: list[_Kind], taken: set[str]) -> Dropout | None:
        """Returns the dropout around the node `join`, or None if there is none.

        It tries each chain of arithmetic before and after the node, and picks the one whose mean
        output is closest to its input.

        Args:
            join: A node that combines one data tensor with noise, such as the Mul by a mask.
            kinds: The `_Kind` of each of that node's operands.
            taken: The names of the last nodes of earlier dropouts, whose scaling must not be
                counted as part of this one.
        """
        place = kinds.index(_Kind.NOISE)
        noise, starts, ends = join.input[place], self.data(join), [join]
        random_op = self.random_op_of[node_of(noise)]
        for _ in range(_MAX_OPS_BEFORE):
            if starts[-1] not in taken and self._is_step(before := self.graph.producer(starts[-1])):
                starts += self.data(before)
        for _ in range(_MAX_OPS_AFTER):
            ends += [x for x in self.readers[ends[-1].name] if self._is_step(x)][:1]
        results: list[tuple[Any, ...]] = []
        for end, start in itertools.product(ends, starts):
            if found := self._shown(start, end, random_op, noise):
                results.append((round(found[0], 6), len(results), start, end.name, *found[1:]))
        if not results:
            return None
        _, _, start, last, form, mean = min(results)
        return Dropout(start, last, join.name, place, random_op, form, mean)

    def _shown(
        self, start: str, end: Node, random_op: str, noise: str
    ) -> tuple[float, _Form, float | None] | None:
        """Tests whether the subgraph from the tensor `start` to the node `end` is a dropout.

        It is one if its output, averaged over the values of the node named `random_op`, equals its
        input, or if it is alpha dropout. `noise` names the tensor, such as a mask, that is combined
        with the data.

        Returns None if it is not a dropout. Otherwise returns the relative error of that average,
        the `_Form`, and the mean of `noise`. That mean is None for alpha dropout, and for a rate
        that is not constant.
        """
        try:
            values, weights = self.sampled(end.name, random_op, noise, {start: INPUTS})
        except scalars.Unknown:
            return self._shown_at_any_rate(start, end, random_op, noise)
        if (error := _bias(values, weights)) <= _TOLERANCE:
            mean = float(np.dot(*self.sampled(noise, random_op, noise, {})))
            return error, _form(values), mean
        return (_TOLERANCE, _Form.MASK, None) if _is_alpha_dropout(values, weights) else None

    def _shown_at_any_rate(
        self, start: str, end: Node, random_op: str, noise: str
    ) -> tuple[float, _Form, None] | None:
        """Tests whether a subgraph is a dropout whose rate is fed or scheduled, and so unknown.

        The subgraph leads from the tensor `start` to the node `end`, and applies the tensor
        `noise`, which comes from the node named `random_op`. Each scalar that `noise` depends on is
        tried as the rate, at two assumed values. The mean output must equal the input at both.

        Returns the relative error of that mean, the `_Form` and None, or only None if it is not a
        dropout.
        """
        for rate in self.settings([noise]):
            with contextlib.suppress(scalars.Unknown):
                tried = [
                    self.sampled(end.name, random_op, noise, {start: INPUTS, rate: x})
                    for x in _RATES
                ]
                error = max(_bias(*each) for each in tried)
                # A rate that comes out as nearly 0 would pass whatever the formula is.
                is_noisy = all(np.sqrt(np.square(x[1] - 1) @ w) > 0.05 for x, w in tried)
                if error <= _TOLERANCE and is_noisy:
                    return error, _form(tried[0][0]), None
        return None


def _form(values: Any) -> _Form:
    if np.ptp(values[0]):
        return _Form.SHIFT
    return _Form.MASK if len(np.unique(values[1].round(6))) <= 2 else _Form.SCALE


def _is_linear(values: Any) -> bool:
    zero, one, other = values
    return bool(np.allclose(other - zero, (one - zero) * INPUTS[2], atol=1e-6))


def _bias(values: Any, weights: Any) -> float:
    """Returns how far a candidate dropout's mean output is from its input, as a relative error.

    The result is infinite if the output is not linear in the input.

    Args:
        values: The candidate's outputs, with a row for each of `INPUTS` and a column for each value
            of its random op.
        weights: The probability of each column.
    """
    if not _is_linear(values):
        return np.inf
    return float(np.abs((values @ weights - INPUTS[:, 0]) / np.maximum(1, abs(INPUTS[:, 0]))).max())


def _is_alpha_dropout(values: Any, weights: Any) -> bool:
    """Returns whether a subgraph's outputs are those of alpha dropout, as used with SELU.

    Alpha dropout sets some values to a constant, and keeps a mean of 0 and a variance of 1.

    Args:
        values: The outputs, with a row for each of `INPUTS` and a column for each value of the
            random op.
        weights: The probability of each column.
    """
    shift, gain = values[0], values[1] - values[0]
    if not _is_linear(values) or len(np.unique(gain.round(6))) != 2 or gain.min() != 0:
        return False
    moments = [shift @ weights, (np.square(shift) + np.square(gain)) @ weights]
    return bool(np.ptp(shift) > 0 and np.allclose(moments, [0, 1], atol=_TOLERANCE))
