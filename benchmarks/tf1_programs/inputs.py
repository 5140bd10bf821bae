"""Tiny made-up data, in the form that each program reads."""

import gzip
import io
import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import synthetic
from harness.data.formats import example, tfrecord

_WORDS = [a + b for a in string.ascii_lowercase[:8] for b in "aeiou"]
_TOPICS = ["体育", "财经", "房产", "家居", "教育", "科技", "时尚", "时政", "游戏", "娱乐"]
_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BERT = {
    "vocab_size": 128,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "max_position_embeddings": 128,
    "type_vocab_size": 2,
}


def make(folder: Path) -> None:
    """Writes the texts, digits, photos and records that the programs read into `folder`."""
    rng = np.random.default_rng(0)
    for name, content in {**_texts(rng), **_digits(rng), **_photos(rng)}.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)


def _texts(rng: Any) -> dict[str, Any]:
    def lines(count: int) -> list[str]:
        return [" ".join(rng.choice(_WORDS, rng.integers(5, 12))) for _ in range(count)]

    def text(count: int) -> str:
        return "\n".join(lines(count)) + "\n"

    def clicks(user: int) -> str:
        return " ".join(map(str, [user, *rng.permutation(30)[:3]])) + "\n"

    def tagged(line: str) -> str:
        return "".join(f"{x} {'B-PER' if x < 'c' else 'O'}\n" for x in line.split())

    pairs = "".join(f"{n % 2}\t1\t2\t{x}\t{x[::-1]}\n" for n, x in enumerate(lines(33)))
    return {
        "bert_config.json": json.dumps(_BERT),
        "vocab.txt": "\n".join([*_SPECIAL, *_WORDS]) + "\n",
        "words.txt": "\n".join(["<unk>", "<s>", "</s>", *_WORDS]) + "\n",
        "vectors.txt": "".join(f"{x} {' '.join(map(str, rng.normal(size=300)))}\n" for x in _WORDS),
        "pieces.txt": "\n".join(["<pad>", "<unk>", "<s>", "</s>", *_WORDS]),
        "news.txt": "".join(f"{_TOPICS[n % 10]}\t{x}\n" for n, x in enumerate(lines(20))),
        **{f"clicks/{x}.txt": "".join(map(clicks, range(20))) for x in ("train", "test")},
        "pretraining/part-0": synthetic.records([32, 20] * 16, 32, 5, 128),
        "pretraining/part-1": synthetic.records([25, 31] * 16, 32, 5, 128),
        "documents/text.txt": "\n".join(text(8) for _ in range(40)),
        **{f"text/{x}.txt": text(200) for x in ("input", "train", "valid", "test", "a", "b")},
        **{f"text/{x}.{y}": text(24) for x in ("train", "dev") for y in ("src", "tgt")},
        **{f"mrpc/{x}.tsv": pairs for x in ("train", "dev")},
        **{
            f"ner/{x}.txt": "\n".join(map(tagged, lines(24))) + "\n"
            for x in ("train", "dev", "test")
        },
    }


def _digits(rng: Any) -> dict[str, Any]:
    def idx(array: Any) -> bytes:
        header = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
        return gzip.compress(header + array.tobytes())

    x, y = rng.integers(0, 256, (6000, 28, 28), np.uint8), rng.integers(0, 10, 6000, np.uint8)
    np.savez(whole := io.BytesIO(), x_train=x[:768], y_train=y[:768], x_test=x[:8], y_test=y[:8])
    return {
        **{f"home/.keras/datasets/{x}": whole.getvalue() for x in ("mnist.npz", "MNIST-data-0")},
        "mnist/train-images-idx3-ubyte.gz": idx(x),
        "mnist/train-labels-idx1-ubyte.gz": idx(y),
        "mnist/t10k-images-idx3-ubyte.gz": idx(x[:100]),
        "mnist/t10k-labels-idx1-ubyte.gz": idx(y[:100]),
    }


def _encoded(pixels: Any, kind: str) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), kind)
    return file.getvalue()


def _photos(rng: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    records = []
    for number in range(16):
        pixels = rng.integers(0, 256, (12, 12, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        (top, left), label = rng.integers(4, 32, 2), 1 + number % 2
        mask = np.zeros((96, 96), np.uint8)
        mask[top : top + 56, left : left + 56] = 1
        found[f"photos/{'ab'[label - 1]}/{number}.jpg"] = jpeg = _encoded(pixels, "JPEG")
        edges = {"ymin": top, "xmin": left, "ymax": top + 56, "xmax": left + 56}
        numbers = {"class/label": label, "object/class/label": label, "height": 96, "width": 96}
        texts = {"encoded": jpeg, "format": b"jpeg", "source_id": b"%d" % number}
        texts |= {
            "object/mask": _encoded(mask, "PNG"),
            "object/class/text": b"ab"[label - 1 : label],
        }
        content = example.encode(
            {f"image/{key}": [value] for key, value in numbers.items()},
            {f"image/object/bbox/{key}": [value / 96] for key, value in edges.items()},
            {f"image/{key}": value for key, value in texts.items()},
        )
        records.append(tfrecord.frame(content))
    for split, count in (("train", 8), ("validation", 2)):
        found |= {
            f"records/{split}-0000{n}-of-00002": b"".join(records[n::2][:count]) for n in (0, 1)
        }
    return found | {"labels.pbtxt": "item {id: 1 name: 'a'}\nitem {id: 2 name: 'b'}\n"}
