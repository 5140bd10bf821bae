"""Made-up records, and a model small enough to train on them in milliseconds."""

import io
import json
import random
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from harness.data.formats import example, tfrecord

SMALL_LENGTH, SMALL_PREDICTIONS, SMALL_VOCABULARY = 32, 5, 200


def records(lengths: Sequence[int], length: int, predictions: int, vocabulary: int) -> bytes:
    """Returns the content of a TFRecord file for BERT pretraining, with 15% of the tokens masked.

    Args:
        lengths: The number of real tokens in each record.
        length: The sequence length, to which each record is padded.
        predictions: The largest number of masked tokens in a record.
        vocabulary: The size of the vocabulary.
    """
    rng, framed = random.Random(0), []
    for real in lengths:
        masked = min(predictions, max(1, round(0.15 * real)))
        padding, unused = [0] * (length - real), [0] * (predictions - masked)
        integers = {
            "input_ids": rng.choices(range(vocabulary), k=real) + padding,
            "input_mask": [1] * real + padding,
            "segment_ids": [int(2 * place >= real) for place in range(real)] + padding,
            "masked_lm_positions": sorted(rng.sample(range(1, real), masked)) + unused,
            "masked_lm_ids": rng.choices(range(vocabulary), k=masked) + unused,
            "next_sentence_labels": [rng.randrange(2)],
        }
        weights = {"masked_lm_weights": [1] * masked + unused}
        framed.append(tfrecord.frame(example.encode(integers, weights)))
    return b"".join(framed)


def small_records(count: int) -> bytes:
    """Returns the content of a TFRecord file that the model of `small_job` can train on."""
    lengths = random.Random(0).choices(range(8, SMALL_LENGTH + 1), k=count)
    return records(lengths, SMALL_LENGTH, SMALL_PREDICTIONS, SMALL_VOCABULARY)


def image_records(count: int, width: int, height: int) -> bytes:
    """Returns the content of a TFRecord file like ImageNet's: JPEGs of noise, in ten classes."""
    rng, framed = random.Random(count), []
    for _ in range(count):
        image = Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height))
        image.save(encoded := io.BytesIO(), "JPEG")
        label = {"image/class/label": [rng.randint(1, 10)]}
        payload = example.encode(label, {}, {"image/encoded": encoded.getvalue()})
        framed.append(tfrecord.frame(payload))
    return b"".join(framed)


def small_job(directory: Path) -> list[str]:
    """Writes the config of a one-layer BERT with dropout, and returns the flags that train it."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "max_position_embeddings": SMALL_LENGTH}
    counts = {"vocab_size": SMALL_VOCABULARY, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = directory / "small.json"
    config.write_text(json.dumps({**sizes, **counts}))
    return [
        f"--bert_config_file={config}",
        f"--max_seq_length={SMALL_LENGTH}",
        f"--max_predictions_per_seq={SMALL_PREDICTIONS}",
        "--do_train",
        "--train_batch_size=4",
        "--learning_rate=1e-3",
        "--num_warmup_steps=5",
        "--seed=1",
    ]
