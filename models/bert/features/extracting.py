"""Runs BERT's encoder on each line of a text file, and writes the features or embeddings."""

import contextlib
import dataclasses
import itertools
import json
import logging
import textwrap
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints import hub_cache, loading, restoring
from harness.compat import tf
from harness.logs.progress import Progress
from harness.models.bert import embeddings, from_checkpoint
from harness.models.bert.encoder import Encoder
from harness.models.bert.features.flags import Extraction
from harness.models.bert.serving import pooled
from harness.models.bert.text import INPUTS, Encoded
from harness.nn.compute import Compute
from harness.storage import atomic, files

log = logging.getLogger(__name__)

_FLAG, _PAIR, _DECIMALS = "--init_checkpoint", " ||| ", 6
Inputs = dict[str, list[int]]


def extract(job: Extraction) -> None:
    """Runs BERT on each line of --input_file, and writes token features or embeddings to a file.

    `job` holds the validated flags, including --output_file. Blank lines get a result too, so that
    result N always belongs to line N.
    """
    count, longest, cut = 0, 0, []
    for count, (inputs, truncated) in enumerate(_encoded(job), 1):
        longest = max(longest, sum(inputs["input_mask"]))
        cut += [count] if truncated else []
    if cut:
        log.warning(
            "%d line(s) have over %d tokens (--max_seq_length), and are truncated: line %s.",
            len(cut),
            job.length,
            textwrap.shorten(", ".join(map(str, cut)), 200),
        )
    else:  # Padding beyond the longest line would only cost time.
        job = dataclasses.replace(job, length=longest)
    files.make_directory(job.output.parent, "--output_file")
    with _encoder(job) as run, atomic.replacing(job.output) as scratch:
        write = _write_array if job.output.suffix == ".npy" else _write_lines
        write(_results(job, run, count), job, scratch, count)
    log.info("Wrote the results of %d line(s) to %s.", count, job.output)


@contextlib.contextmanager
def _encoder(job: Extraction) -> Iterator[Callable[[list[Inputs]], Any]]:
    """Restores BERT from --init_checkpoint into a session, and yields a function that runs a batch.

    That function takes a list of tokenized examples. It returns the concatenated outputs of
    `job.layers` as [batch, length, layers * width], or with pooling as
    [batch, modes * layers * width]. TensorFloat-32 is turned off for the whole process.
    """
    checkpoint = loading.locate(hub_cache.resolve(job.flags.init_checkpoint, _FLAG), _FLAG)
    # The original computed in float32, and TF32 would keep only 10 bits of each matmul's inputs.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with tf.Graph().as_default():
        inputs = {name: tf.placeholder(tf.int32, [None, job.length]) for name in INPUTS}
        encoder = Encoder.for_batch(job.config, Compute(), inputs["input_mask"], skips_padding=True)
        layout, every = encoder.layout, encoder.every_layer(inputs)
        rows = layout.to_grid(tf.concat([every[number] for number in job.layers], 1))
        result = tf.reshape(rows, [-1, layout.length, len(job.layers) * job.config.hidden_size])
        if job.pooling:
            result = pooled(result, layout.mask, job.pooling)
        from_checkpoint.require_no_more_layers(job.config, checkpoint.describe())
        restoring.allow_surplus()
        restoring.require_weights(checkpoint, _FLAG)
        config = tf.ConfigProto(allow_soft_placement=True, gpu_options={"allow_growth": True})
        with tf.Session(config=config) as session:
            tf.train.Saver().restore(session, str(checkpoint.prefix))
            yield lambda batch: session.run(
                result, {inputs[name]: [x[name] for x in batch] for name in INPUTS}
            )


def _encoded(job: Extraction) -> Iterator[Encoded]:
    lines = files.read_lines(job.flags.input_file, "--input_file")
    return job.text.encode((line.strip().rsplit(_PAIR, 1) for line in lines), job.length)


def _results(
    job: Extraction, run: Callable[[list[Inputs]], Any], count: int
) -> Iterator[tuple[Encoded, Any]]:
    examples, done = _encoded(job), 0
    with Progress("Encoding", "lines", count) as progress:
        while batch := list(itertools.islice(examples, job.flags.batch_size)):
            yield from zip(batch, run([example.inputs for example in batch]), strict=True)
            progress.update(done := done + len(batch))


def _write_lines(
    results: Iterator[tuple[Encoded, Any]], job: Extraction, path: Path, count: int
) -> None:
    tokens = {number: token for token, number in job.text.tokenizer.vocabulary.items()}

    def features(inputs: Inputs, rows: Any) -> Iterator[dict[str, Any]]:
        for number, row in zip(
            inputs["input_ids"][: sum(inputs["input_mask"])], rows, strict=False
        ):
            parts = zip(job.layers, row.reshape(len(job.layers), -1).tolist(), strict=True)
            yield {"token": tokens[number], "layers": [{"index": n, "values": x} for n, x in parts]}

    with path.open("w", encoding="utf-8") as file:
        for number, ((inputs, truncated), values) in enumerate(results):
            values = values.astype(np.float64).round(_DECIMALS)
            own: dict[str, Any] = (
                {"embedding": values.tolist()}
                if job.pooling
                else {"features": list(features(inputs, values))}
            )
            own |= {"truncated_tokens": truncated} if truncated else {}
            # The first key is spelt as the original spells it.
            print(json.dumps({"linex_index": number, **own}), file=file)


def _write_array(
    results: Iterator[tuple[Encoded, Any]], job: Extraction, path: Path, count: int
) -> None:
    parts = len(embeddings.modes(job.pooling)) * len(job.layers)
    shape = (count, parts * job.config.hidden_size)
    with path.open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call]
        file.writelines(values.astype("<f4").tobytes() for _, values in results)
