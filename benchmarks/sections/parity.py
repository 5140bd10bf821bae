"""Compares our models' outputs with those of `transformers` and of Google's original programs."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import processes
from benchmarks.bench import Bench
from benchmarks.figures import Figure, single
from benchmarks.processes import as_flags, run_program
from benchmarks.sections import bert_jobs as jobs
from benchmarks.sections.exports import imported_resnet
from harness.checkpoints import assets, hub, hub_cache, loading
from harness.data.formats.tables import Table
from harness.host import process
from harness.models.bert.tag.sentences import TaggedFile
from harness.models.images import image_files
from harness.registry import models

_TOLERANCE = 1e-4
# Our names for BERT's inputs and outputs, and those of `transformers`.
_INPUTS = {
    "input_ids": "input_ids",
    "input_mask": "attention_mask",
    "segment_ids": "token_type_ids",
}
_OUTPUTS = {
    "sequence_output": "last_hidden_state",
    "pooled_output": "pooler_output",
    "masked_lm_logits": "prediction_logits",
    "next_sentence_logits": "seq_relationship_logits",
    **{name: name for name in ("logits", "start_logits", "end_logits")},
}
_SMALL, _TAGGER = "sentence-transformers/all-MiniLM-L6-v2", "dslim/bert-base-NER"
_RATE, _EPOCHS, _SEED, _LINES = "1e-4", "1", "1", 300


def bert_parity(setup: Bench) -> Iterator[Figure]:
    """Compares BERT with `transformers` on MRPC pairs: the published model, and `--bert_runs`."""
    table = setup.data("mrpc") / "dev.tsv"
    yield from _compare_bert(setup, jobs.PUBLISHED, hub.locate(jobs.PUBLISHED), table)
    for run in setup.flags.bert_runs or ():
        run_program("weights", "export", run, output_dir=(folder := setup.directory() / "exported"))
        yield from _compare_bert(setup, run, folder, table)


def _compare_bert(setup: Bench, name: str, folder: Path, table: Path) -> Iterator[Figure]:
    """Compares our checkpoint `name` with the same weights in `folder`, run by `transformers`."""
    from harness.export import inference
    from harness.models.bert import text
    from harness.models.bert.classify import glue
    from harness.weights import inspecting

    saved = setup.directory() / "theirs.npz"
    processes.run(setup.torch("torch_bert.py", "outputs", folder, table, saved))
    theirs, checkpoint = np.load(saved), inspecting.open_named(name)
    found = checkpoint.describe()
    vocabulary = assets.find(checkpoint.prefix.parent, text.WORD_PIECES)
    assert vocabulary is not None
    rows = glue.TASKS["mrpc"].eval.rows(Table(str(table), ""), ())
    pairs = (row.cells[:2] for row in itertools.islice(rows, len(theirs["input_ids"])))
    tokens = text.Text(text.WORD_PIECES, vocabulary, found.config["do_lower_case"])
    examples = [x.inputs for x in tokens.encode(pairs, jobs.LENGTH)]
    batch = {key: np.array([example[key] for example in examples], np.int32) for key in _INPUTS}
    differing = sum(not np.array_equal(batch[key], theirs[x]) for key, x in _INPUTS.items())
    yield single(f"{name}: tokenized inputs that differ", differing, under=1)
    settings = {**found.serving, "max_seq_length": jobs.LENGTH}
    serving = models(found.model)[0].serving(found.config, settings)
    with inference.restored(serving, checkpoint, name) as model:
        ours = model.run(batch)
    for key in filter(ours.__contains__, _OUTPUTS):
        gaps, size = np.abs(ours[key] - theirs[_OUTPUTS[key]]), np.abs(theirs[_OUTPUTS[key]]).max()
        gaps = gaps[batch["input_mask"] > 0] if gaps.shape[1] == jobs.LENGTH else gaps
        label = f"{name}: largest difference in {key}, whose values reach {size:.1f}"
        yield single(label, gaps.max(), under=_TOLERANCE)


def resnet_parity(setup: Bench) -> Iterator[Figure]:
    """Compares the logits of an imported ResNet with those of `transformers`.

    Both get the same pixels: our evaluation crop, with the imported normalization.
    """
    photos, imported = image_files.images_under(setup.data("photos")), imported_resnet(setup)
    process.prepare()
    from harness.export import inference
    from harness.models.resnet import preprocessing, serving
    from harness.models.resnet.config import ResNetConfig, ServingConfig

    checkpoint = loading.locate(str(imported), "--resnet")
    config = ResNetConfig.of_checkpoint(checkpoint.describe())
    assert config is not None
    pixels = np.stack([preprocessing.evaluation_image(p.read_bytes(), 224, False) for p in photos])
    graph = serving.from_pixels(config, ServingConfig(224))
    with inference.restored(graph, checkpoint, "--resnet") as model:
        logits = model.outputs[0].op.inputs[0].op.inputs[0]  # What the ArgMax reads.
        batches = np.array_split(pixels, -(-len(pixels) // 8))
        ours = np.concatenate([model.session.run(logits, {model.inputs[0]: x}) for x in batches])
    images, saved = setup.scratch / "images.npy", setup.scratch / "logits.npy"
    np.save(images, ((pixels - config.mean) / config.std).astype(np.float32).transpose(0, 3, 1, 2))
    processes.run(setup.torch("torch_resnet.py", "logits", setup.flags.resnet, images, saved))
    theirs = np.load(saved)
    gap = np.abs(ours[:, : theirs.shape[1]] - theirs).max()
    yield single("Largest difference in a logit", gap, under=1e-3)
    same = np.sum(ours.argmax(1) == theirs.argmax(1))
    yield single("Images with the same top-1 class", same, len(ours), form=".0f")


def text_parity(setup: Bench) -> Iterator[Figure]:
    """Compares features, embeddings and tagging with the programs that people know them from."""
    checks = {x.__name__.lstrip("_"): x for x in (_features, _embeddings, _imported, _trained)}
    sentences = TaggedFile(Table(str(setup.data("conll_dev")), "--conll_dev")).sentences()[:_LINES]
    lines = setup.scratch / "lines.txt"
    lines.write_text("".join(f"{' '.join(x.words)}\n" for x in sentences))
    if "trained" in setup.chosen(checks):
        setup.data("conll_train")  # Without it, skip now and not after the other checks.
    for name in setup.chosen(checks):
        yield from checks[name](setup, lines)


def _theirs(setup: Bench, *words: str | Path) -> Any:
    return json.loads(processes.run(setup.torch("torch_text.py", *words)).output.splitlines()[-1])


def _json_lines(path: Path) -> list[Any]:
    return list(map(json.loads, path.read_text().splitlines()))


def _features(setup: Bench, lines: Path) -> Iterator[Figure]:
    """Compares `bert_features` with Google's `extract_features.py`, given the same flags.

    The input has single sentences, pairs, an empty line and lines that are truncated.
    """
    folder, scratch = Path(hub_cache.resolve(f"hf://{_SMALL}", "the model")), setup.scratch
    config = json.loads((folder / "manifest.json").read_text())["config"] | {"hidden_act": "gelu"}
    (scratch / "config.json").write_text(json.dumps(config))
    texts = lines.read_text().splitlines()[:40]
    texts += ["", *map(" ||| ".join, itertools.pairwise(texts))]
    (scratch / "pairs.txt").write_text("\n".join(texts))
    flags = [f"--input_file={scratch}/pairs.txt", f"--bert_config_file={scratch}/config.json"]
    flags += [f"--init_checkpoint={folder}/model.ckpt-0", f"--vocab_file={folder}/assets/vocab.txt"]
    flags += ["--layers=-1,-2,0", "--max_seq_length=48", "--batch_size=8"]
    original = (setup.original_python, "-m", "bert.extract_features")
    processes.run([*original, *flags, f"--output_file={scratch}/theirs"])
    run_program("bert_features", *flags, output_file=scratch / "ours")
    found, expected = (_json_lines(scratch / name) for name in ("ours", "theirs"))
    values = [
        [layer.pop("values") for line in file for x in line["features"] for layer in x["layers"]]
        for file in (found, expected)
    ]
    gap = np.abs(np.subtract(values[0], values[1])).max()
    yield single("Features: all but the values are equal (1 for yes)", found == expected, 1)
    yield single("Features: largest difference", gap, under=_TOLERANCE)


def _embeddings(setup: Bench, lines: Path) -> Iterator[Figure]:
    """Compares sentence embeddings, written and frozen, with those of `sentence-transformers`."""
    flags = ("--pooling=mean", "--normalize_embeddings", "--max_seq_length=256")
    written, graph, predicted = (setup.scratch / f"rows.{x}" for x in ("npy", "pb", "npz"))
    files = as_flags(init_checkpoint=f"hf://{_SMALL}", input_file=lines, output_file=written)
    run_program("bert_features", *files, *flags)
    run_program("freeze", *flags, checkpoint=f"hf://{_SMALL}", output_file=graph)
    run_program("predict", lines, model=graph, output_file=predicted)
    expected = _theirs(setup, "embed", _SMALL, lines)
    for name, found in (("written", np.load(written)), ("frozen", np.load(predicted)["embedding"])):
        gap = np.abs(found - expected).max()
        yield single(f"Embeddings, {name}: largest difference", gap, under=_TOLERANCE)


def _imported(setup: Bench, lines: Path) -> Iterator[Figure]:
    """Compares the entities that a frozen tagger finds with its `transformers` pipeline's."""
    graph, tags = setup.scratch / "tags.pb", setup.scratch / "tags.jsonl"
    run_program("freeze", checkpoint=f"hf://{_TAGGER}", output_file=graph)
    run_program("predict", lines, model=graph, output_file=tags)
    found = [[[x["start"], x["end"], x["label"]] for x in y["entities"]] for y in _json_lines(tags)]
    same = sum(map(list.__eq__, found, _theirs(setup, "tag", _TAGGER, lines)))
    yield single(f"{_TAGGER}: entities found", sum(map(len, found)), form=".0f")
    yield single(f"{_TAGGER}: lines with the same entities", same, len(found), form=".0f")


def _trained(setup: Bench, lines: Path) -> Iterator[Figure]:
    """Trains a tagger here and in `transformers`, and checks our scores with `seqeval`."""
    train, dev, run = setup.data("conll_train"), setup.data("conll_dev"), setup.directory()
    flags = as_flags(init_checkpoint=f"hf://{_SMALL}", train_file=train, eval_file=dev)
    flags += as_flags(learning_rate=_RATE, num_train_epochs=_EPOCHS, seed=_SEED, output_dir=run)
    run_program("bert_tag", *flags, "--do_train", "--do_eval")
    ours = dict(x.split(" = ") for x in (run / "eval_results.txt").read_text().splitlines())
    for name, value in _theirs(setup, "score", run / "eval_labels.txt").items():
        yield single(f"Our {name}", float(ours[name]), form=".7f")
        yield single("Its difference from seqeval's", abs(float(ours[name]) - value), under=1e-6)
    theirs = _theirs(setup, "train", _SMALL, train, dev, _RATE, _EPOCHS, _SEED)
    yield single("F1 of transformers with the same recipe", theirs, form=".4f")
    yield single("Its difference from ours", abs(theirs - float(ours["f1"])), under=0.01)
