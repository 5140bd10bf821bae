"""Feeds checked batches into the graph through tf.data."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from harness.compat import Tensor, tf, timestamp
from harness.data.schema import Schema
from harness.data.streams import Batch, Batches, Position
from harness.errors import HarnessError, explain_os_error

_PREFETCHED_BATCHES = 4


class Reader:
    """Reads `lookahead` batches ahead, and notes a failure where a generator would raise.

    The batches in hand let the ranks agree to stop, and save, before this one runs dry.
    """

    def __init__(self, open_batches: Callable[[], Batches], lookahead: int = 0) -> None:
        self._open_batches, self._lookahead = open_batches, lookahead
        self._ahead: collections.deque[Batch] = collections.deque()
        self._batches: Batches | None = None
        self.failure: HarnessError | None = None

    def fill(self) -> None:
        self._batches = self._batches or self._open_batches()
        try:
            wanted = self._lookahead + 1 - len(self._ahead)
            self._ahead.extend(itertools.islice(self._batches, wanted))
        except HarnessError as error:
            self.failure = error
        except OSError as error:
            self.failure = explain_os_error(error)

    def rewind(self) -> None:
        self._ahead.clear()
        self._batches = None

    def __iter__(self) -> Iterator[Batch]:
        self.fill()
        while self._ahead:
            yield self._ahead.popleft()
            self.fill()


@dataclass(frozen=True)
class Feed:
    """The graph's end of a reader."""

    features: dict[str, Tensor]
    examples: Tensor
    position: Tensor
    wait_seconds: Tensor
    initializer: Tensor


def feed(reader: Reader, schema: Schema) -> Feed:
    layout = {
        feature.name: tf.io.FixedLenFeature(
            [feature.length.value], tf.int64 if feature.kind == "int64" else tf.float32
        )
        for feature in schema.features
    }

    def parse(records: Tensor, position: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        features = {
            name: tf.cast(value, tf.int32) if value.dtype == tf.int64 else value
            for name, value in tf.io.parse_example(records, layout).items()
        }
        return features, tf.size(records), position

    def generate() -> Iterator[tuple[np.ndarray, list[int]]]:
        for records, position in reader:
            # NumPy's own string type would drop trailing zero bytes.
            yield np.array(records, dtype=object), list(position)

    options = tf.data.Options()
    # Otherwise reading would queue behind the step's ops.
    options.threading.private_threadpool_size = 1
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    with tf.device("/cpu:0"):
        shapes = ([None], [len(Position._fields)])
        dataset = tf.data.Dataset.from_generator(generate, (tf.string, tf.int64), shapes)
        dataset = dataset.map(tf.autograph.experimental.do_not_convert(parse))
        dataset = dataset.prefetch(_PREFETCHED_BATCHES).with_options(options)
        iterator = tf.data.make_initializable_iterator(dataset)
        asked = timestamp()
        with tf.control_dependencies([asked]):
            features, examples, position = iterator.get_next()
        with tf.control_dependencies([examples]):
            waited = timestamp() - asked
        # Holding the step back keeps its own ops out of the measured wait.
        with tf.control_dependencies([waited]):
            features = {name: tf.identity(value, name) for name, value in features.items()}
    return Feed(features, examples, position, waited, iterator.initializer)
