"""Opens the data of a model's `Input` as the right kind of `Source`."""

from harness.data import channels
from harness.data.arrays import Arrays, ArraySource
from harness.data.corpus import Corpus
from harness.data.corruption import CorruptRecordLimit
from harness.data.file_source import FileSource
from harness.data.input import Input
from harness.data.input_fn import InputFn
from harness.data.pipes.source import PipeSource
from harness.data.streams import Source


def open_source(wanted: Input, corrupt_limit: CorruptRecordLimit) -> Source:
    """Returns the `Source` of a model's data: an `input_fn`, arrays, a pipe or TFRecord files.

    Opening files or a pipe checks a sample of the records against the input's schema.

    Args:
        wanted: The data that the model asks for, and its schema.
        corrupt_limit: Decides whether a corrupt record in a file is skipped or is an error.
    """
    if isinstance(wanted.data, InputFn):
        return wanted.data
    if isinstance(wanted.data, Arrays):
        return ArraySource(wanted.data, wanted.schema)
    if channel := channels.pipe_of(wanted.data):
        return PipeSource(channel, wanted.data.flag, wanted.schema)
    return FileSource(Corpus(wanted.data, wanted.schema, corrupt_limit))
