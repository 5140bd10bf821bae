"""Makes a script's random ops give the same values on every release of TensorFlow.

Each stateful op is swapped for its stateless twin, whose values depend only on its seed and its
shape. Initializers and input pipelines keep their real ops: their results are replayed instead,
and what they draw by themselves is compared.
"""

import collections
import functools
import random
import re
import sys
import threading
import weakref
from typing import Any, Callable, Dict, Iterator, Optional, Set

import numpy as np

from .hooking import internal, wrap
from .watcher import Watcher

SCOPE = "harness_verify"
_INITIALIZER = re.compile(r"(tensorflow|tf_keras|keras)\b.*\.(init_ops|initializers)")
_KERAS_BACKEND = re.compile(r"(tensorflow|tf_keras|keras)\b.*(backend|initializers)")
_FLOAT_TWINS = {
    "random_uniform": "StatelessRandomUniform",
    "random_standard_normal": "StatelessRandomNormal",
    "truncated_normal": "StatelessTruncatedNormal",
}
# The methods of `tf.random.Generator`, each with the plain op that takes the same arguments.
_GENERATOR_METHODS = {
    "uniform": "random_uniform",
    "normal": "random_normal",
    "truncated_normal": "truncated_normal",
    "binomial": "",
    "make_seeds": "",
}
_SEEDED_BY_CALLER = ("random_uniform", "random_normal", "truncated_normal")
# A run that measures noise scales its initializers' draws by this, and then loads the recorded
# values anyway. That shows which first values are drawn at all, even if the script sets a seed.
_MARK = 0.999


def seed_python(seed: int) -> None:
    """Seeds the generators of Python and NumPy, with which scripts shuffle and make their data."""
    random.seed(seed)
    np.random.seed(seed)
    seeds = iter(range(seed, sys.maxsize))

    def default_rng(original: Any, seed: Any = None) -> Any:
        return original(next(seeds) if seed is None else seed)

    wrap(np.random, "default_rng", default_rng)
    # Each release of Keras takes other values from these generators, as seeds for its ops. That
    # would shift all that the script draws afterwards.
    for module, private in ((np.random, np.random.RandomState()), (random, random.Random())):
        for name in ("randint", "normal"):
            wrap(module, name, functools.partial(_shield, private, name))


def _shield(private: Any, name: str, original: Any, *arguments: Any, **options: Any) -> Any:
    is_keras = _KERAS_BACKEND.match(sys._getframe(2).f_globals.get("__name__") or "")
    return (getattr(private, name) if is_keras else original)(*arguments, **options)


def _callers() -> Iterator[Any]:
    frame: Any = sys._getframe()
    while frame:
        yield frame.f_globals.get("__name__") or "", frame.f_code.co_name
        frame = frame.f_back


def is_in_input_pipeline() -> bool:
    """Returns whether the caller is inside a function that `tf.data` is tracing."""
    return any(".data.ops." in x and name.endswith("wrapper_helper") for x, name in _callers())


def is_in_background() -> bool:
    """Returns whether this is a daemon's or a pool's thread. Such threads prepare batches."""
    thread = threading.current_thread()
    return thread.daemon or thread.name.startswith("ThreadPoolExecutor")


def _is_in_initializer() -> bool:
    return any(_INITIALIZER.match(module) for module, _ in _callers())


class Draws:
    """Patches TensorFlow's random ops. Create it before the script builds any.

    In a session's graph, each random op stays, and a `Select` picks its twin only while an update
    runs. So `tf.Variable(tf.random_normal(...))` still draws its own first values.
    """

    def __init__(self, watcher: Watcher) -> None:
        self._watcher, self._ops = watcher, internal("framework.ops")
        self._tf: Any = sys.modules["tensorflow"]
        self._counts: Any = collections.Counter()
        self._seeds: Any = weakref.WeakKeyDictionary()
        self._replaced: Any = weakref.WeakKeyDictionary()
        stateful = internal("ops.gen_random_ops")
        twins: Dict[str, Callable[..., Any]] = {
            **{x: functools.partial(self._floats, kind) for x, kind in _FLOAT_TWINS.items()},
            "random_uniform_int": self._integers,
            "multinomial": self._categories,
            "random_shuffle": self._shuffled,
        }
        for name, twin in twins.items():
            wrap(stateful, name, functools.partial(self._draw, twin))
        for module in ("ops.gen_stateless_random_ops", "ops.gen_stateless_random_ops_v2"):
            for name in (f"stateless_{x}{end}" for x in _SEEDED_BY_CALLER for end in ("", "_v2")):
                wrap(internal(module), name, self._draw_with_own_seed)
        generator = getattr(internal("ops.stateful_random_ops"), "Generator", None)
        for name in _GENERATOR_METHODS:
            wrap(generator, name, self._draw_from_generator)

    def feeds(self, graph: Any) -> Dict[Any, Any]:
        """Returns the feeds that make a graph's random ops give the current update's values."""
        seed = np.array([self._watcher.settings.seed, self._watcher.update], np.int64)
        return {self._seeds[graph]: seed} if graph in self._seeds else {}

    def replaced(self, graph: Any) -> Set[str]:
        """Returns the names of the graph's random ops whose values `feeds` replaces."""
        names: Set[str] = self._replaced.setdefault(graph, set())
        return names

    def _draw(self, twin: Any, original: Any, *arguments: Any, **options: Any) -> Any:
        tf, seed = self._tf, self._watcher.settings.seed
        if _is_in_initializer():
            return self._marked(original(*arguments, **options))
        is_eager = tf.executing_eagerly()
        # Background threads draw in an order that differs from run to run.
        if (is_eager and is_in_background()) or is_in_input_pipeline():
            return original(*arguments, **options)
        if is_eager:
            key = self._watcher.update, original.__name__, _shape_of(arguments, options)
            self._counts[key] += 1
            return twin([seed, (key[0] << 20) + self._counts[key]], *arguments, **options)
        graph = self._ops.get_default_graph()
        # Releases trace a function a different number of times, so its ops cannot be counted.
        if graph.building_function:
            return twin([seed, 1], *arguments, **options)
        real = original(*arguments, **options)
        self.replaced(graph).add(real.op.name)
        with tf.name_scope(SCOPE):
            fed = self._seed_of(graph)
            shared = twin(fed, *arguments, **options)
            chosen = tf.raw_ops.Select(condition=fed[1] > 0, x=shared, y=self._marked(real))
        chosen.set_shape(real.shape)
        return chosen

    def _seed_of(self, graph: Any) -> Any:
        if graph not in self._seeds:
            with graph.control_dependencies(None), graph.device(None):
                unfed = self._tf.zeros([2], self._tf.int64)
                self._seeds[graph] = self._tf.raw_ops.PlaceholderWithDefault(input=unfed, shape=[2])
        return self._seeds[graph]

    def _draw_with_own_seed(self, original: Any, *arguments: Any, **options: Any) -> Any:
        value = original(*arguments, **options)
        return self._marked(value) if _is_in_initializer() else value

    def _draw_from_generator(self, original: Any, own: Any, *arguments: Any, **options: Any) -> Any:
        """Draws as the plain ops do, since a Keras layer may use those in another release."""
        name, tf = original.__name__, self._tf
        if _is_in_initializer() or is_in_input_pipeline():
            return original(own, *arguments, **options)
        is_in_function = not tf.executing_eagerly() and self._ops.inside_function()
        if name == "make_seeds" and is_in_function and not (arguments or options):
            return tf.constant([[self._watcher.settings.seed], [1]], tf.int64)
        dtype = options.get("dtype", arguments[3] if arguments[3:] else tf.float32)
        plain = getattr(internal("ops.random_ops"), _GENERATOR_METHODS[name], None)
        if plain and tf.as_dtype(dtype).is_floating:
            return plain(*arguments[:4], **options)
        self._watcher.notes.add_once("unshared", "the draws of a tf.random.Generator")
        return original(own, *arguments, **options)

    def _marked(self, value: Any) -> Any:
        is_marked = self._watcher.settings.nudge and value.dtype.is_floating
        return self._tf.multiply(value, _MARK, name=SCOPE) if is_marked else value

    def _stateless(self, kind: str, key: Any, **inputs: Any) -> Any:
        value = getattr(self._tf.raw_ops, kind)(seed=key, **inputs)
        if not self._tf.executing_eagerly():
            # XLA has a generator of its own.
            value.op._set_attr("_XlaCompile", self._tf.compat.v1.AttrValue(b=False))
        return value

    def _floats(self, kind: str, key: Any, shape: Any, dtype: Any, *_: Any, **__: Any) -> Any:
        return self._stateless(kind, key, shape=shape, dtype=dtype)

    def _integers(self, key: Any, shape: Any, minval: Any, maxval: Any, *_: Any, **__: Any) -> Any:
        bounds = {"minval": minval, "maxval": maxval}
        return self._stateless("StatelessRandomUniformInt", key, shape=shape, **bounds)

    def _categories(self, key: Any, logits: Any, num_samples: Any, *_: Any, **options: Any) -> Any:
        inputs = {"logits": logits, "num_samples": num_samples}
        dtype = options.get("output_dtype") or self._tf.int64
        return self._stateless("StatelessMultinomial", key, output_dtype=dtype, **inputs)

    def _shuffled(self, key: Any, value: Any, *_: Any, **__: Any) -> Any:
        tf = self._tf
        value = tf.convert_to_tensor(value)
        if value.shape.ndims == 0:
            return value
        noise = self._floats("StatelessRandomUniform", key, tf.shape(value)[:1], tf.float32)
        return tf.gather(value, tf.math.top_k(noise, tf.size(noise)).indices)


def _shape_of(arguments: Any, options: Any) -> Optional[str]:
    """Returns the `shape` argument of an eager random op as text, if it has that argument."""
    first = np.asarray(arguments[0] if arguments else options.get("shape", ()))
    return str(first.tolist()) if first.dtype.kind == "i" and first.size <= 8 else None
