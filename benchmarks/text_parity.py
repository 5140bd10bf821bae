"""Compares tagging, features and embeddings with the programs that people know them from.

python -m benchmarks.text_parity TRAIN_CONLL DEV_CONLL [features] [embeddings] [imported] [trained]
"""

import itertools
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common
from harness.checkpoints import hub_cache
from harness.data.formats.tables import Table
from harness.models.bert.tag.sentences import TaggedFile

_SMALL, _TAGGER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
_RATE, _EPOCHS, _SEED, _LINES = "1e-4", "1", "1", 300


def _ours(program: str, *words: str | Path) -> None:
    common.run([sys.executable, "-m", f"harness.{program}", *words])


def _theirs(*words: str | Path) -> Any:
    script = Path(__file__).with_name("torch_text.py")
    return json.loads(common.run([common.torch_environment(), script, *words])[0].splitlines()[-1])


def _json_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text().splitlines()))


def features(scratch: Path, lines: Path, train: str, dev: str) -> None:
    """On one command line, with pairs, an empty line and lines that are cut."""
    folder = Path(hub_cache.resolve(f"hf://{_SMALL}", "the model"))
    config = json.loads((folder / "manifest.json").read_text())["config"] | {"hidden_act": "gelu"}
    (scratch / "config.json").write_text(json.dumps(config))
    texts = lines.read_text().splitlines()[:40]
    (scratch / "pairs.txt").write_text(
        "\n".join([*texts, "", *map(" ||| ".join, itertools.pairwise(texts))])
    )
    flags = [f"--input_file={scratch}/pairs.txt", f"--bert_config_file={scratch}/config.json"]
    flags += [f"--init_checkpoint={folder}/model.ckpt-0", f"--vocab_file={folder}/assets/vocab.txt"]
    flags += ["--layers=-1,-2,0", "--max_seq_length=48", "--batch_size=8"]
    original = (common.original_environment(), "-m", "bert.extract_features")
    common.run([*original, *flags, f"--output_file={scratch}/theirs"])
    _ours("bert_features", *flags, f"--output_file={scratch}/ours")
    found, expected = (_json_lines(scratch / name) for name in ("ours", "theirs"))
    values = [
        [layer.pop("values") for line in side for x in line["features"] for layer in x["layers"]]
        for side in (found, expected)
    ]
    gap = np.abs(np.subtract(values[0], values[1])).max()
    print(f"Features: all but the values equal: {found == expected}; largest difference {gap:.1e}")


def embeddings(scratch: Path, lines: Path, train: str, dev: str) -> None:
    flags = ("--pooling=mean", "--normalize_embeddings", "--max_seq_length=256")
    places = (f"--input_file={lines}", f"--output_file={scratch}/rows.npy")
    _ours("bert_features", f"--init_checkpoint=hf://{_SMALL}", *places, *flags)
    _ours("freeze", f"--checkpoint=hf://{_SMALL}", f"--output_file={scratch}/rows.pb", *flags)
    _ours("predict", f"--model={scratch}/rows.pb", f"--output_file={scratch}/rows.npz", lines)
    expected = _theirs("embed", _SMALL, lines)
    found = (np.load(scratch / "rows.npy"), np.load(scratch / "rows.npz")["embedding"])
    written, frozen = (np.abs(x - expected).max() for x in found)
    print(f"Embeddings: largest difference {written:.1e}, and {frozen:.1e} for the export")


def imported(scratch: Path, lines: Path, train: str, dev: str) -> None:
    _ours("freeze", f"--checkpoint=hf://{_TAGGER}", f"--output_file={scratch}/tags.pb")
    _ours("predict", f"--model={scratch}/tags.pb", f"--output_file={scratch}/tags.jsonl", lines)
    found = [
        [[x["start"], x["end"], x["label"]] for x in line["entities"]]
        for line in _json_lines(scratch / "tags.jsonl")
    ]
    same = sum(map(list.__eq__, found, _theirs("tag", _TAGGER, lines)))
    print(
        f"{_TAGGER}: the same entities in {same} of {len(found)} lines, with {sum(map(len, found))}"
    )


def trained(scratch: Path, lines: Path, train: str, dev: str) -> None:
    data = (f"--train_file={train}", f"--eval_file={dev}", "--do_train", "--do_eval")
    recipe = (f"--learning_rate={_RATE}", f"--num_train_epochs={_EPOCHS}", f"--seed={_SEED}")
    _ours(
        "bert_tag",
        f"--init_checkpoint=hf://{_SMALL}",
        *data,
        *recipe,
        f"--output_dir={scratch}/run",
    )
    results = dict(
        x.split(" = ") for x in (scratch / "run/eval_results.txt").read_text().splitlines()
    )
    for name, value in _theirs("score", scratch / "run/eval_labels.txt").items():
        print(f"{name}: {results[name]}, and {value:.7f} by seqeval", flush=True)
    print(f"F1 of transformers: {_theirs('train', _SMALL, train, dev, _RATE, _EPOCHS, _SEED):.4f}")


def main(train: str, dev: str, *names: str) -> None:
    checks = {x.__name__: x for x in (features, embeddings, imported, trained)}
    with tempfile.TemporaryDirectory() as scratch:
        sentences = TaggedFile(Table(dev, "DEV_CONLL")).sentences()[:_LINES]
        (lines := Path(scratch, "lines.txt")).write_text(
            "".join(f"{' '.join(x.words)}\n" for x in sentences)
        )
        for name in names or checks:
            checks[name](Path(scratch), lines, train, dev)
            sys.stdout.flush()


if __name__ == "__main__":
    main(*sys.argv[1:])
