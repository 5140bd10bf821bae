"""Opens a model's input, which checks a sample of it."""

from harness.bundle import Input
from harness.data import channels
from harness.data.arrays import Arrays, ArraySource
from harness.data.balancing import BalancedSource
from harness.data.corpus import Corpus
from harness.data.damage import DamageBudget
from harness.data.input_fn import InputFn
from harness.data.pipe_source import PipeSource
from harness.data.streams import FileSource, Source


def open_source(wanted: Input, budget: DamageBudget) -> Source:
    source = _plain_source(wanted, budget)
    return BalancedSource(source, wanted.balanced_by) if wanted.balanced_by else source


def _plain_source(wanted: Input, budget: DamageBudget) -> Source:
    if isinstance(wanted.data, InputFn):
        return wanted.data
    if isinstance(wanted.data, Arrays):
        return ArraySource(wanted.data, wanted.schema)
    if channel := channels.pipe_of(wanted.data):
        return PipeSource(channel, wanted.data.flag, wanted.schema)
    return FileSource(Corpus(wanted.data, wanted.schema, budget))
