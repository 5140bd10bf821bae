"""ALBERT: its records, its shared weights, and the way from text to an export."""

import collections
import itertools
import json
import random

import numpy as np
import pytest
import sentencepiece

from harness.checkpoints.directory import CheckpointDir
from harness.data.formats import example
from harness.models.bert.pretrain.albert_instances import AlbertInstanceMaker, AlbertSampling
from harness.models.bert.sentence_pieces import SentencePieces
from harness.models.bert.tokenization import Tokenizer
from tests.support import made_up_text
from tests.support.exports import freeze, nodes_of
from tests.support.jobs import CONFIG, Output, read_examples
from tests.support.processes import Forked
from tests.support.text_jobs import reviews, write_csv

ALBERT = {**CONFIG, "embedding_size": 6, "num_hidden_layers": 4, "inner_group_num": 2}
GROUP = "bert/encoder/transformer/group_{}/inner_group_1/attention_1/self/query/kernel"


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    made_up_text.write(root)
    sentencepiece.SentencePieceTrainer.train(
        input=str(root / "train.txt"),
        model_prefix=str(root / "pieces"),
        vocab_size=64,
        hard_vocab_limit=False,
        control_symbols=["[CLS]", "[SEP]", "[MASK]"],
        user_defined_symbols=["7,", "7", ","],
        minloglevel=2,
    )
    return root


def test_sentence_pieces(corpus):
    pieces = SentencePieces((corpus / "pieces.model").read_bytes(), True, "")
    plain, dressed, number = pieces.encode(["the baker", " TH\u00c9\tbaker ", "7,"])
    assert plain == dressed and number[-2:] == [pieces.vocabulary[x] for x in "7,"]
    assert [pieces.starts_word(x) for x in ("\u2581the", "er", ",", "9")] == [
        True,
        False,
        True,
        True,
    ]


def make_maker(**changes):
    """Tokens count up through each document. Every third continues a word."""
    tokens = [
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *(f"{'##' * (n % 3 == 2)}{n}" for n in range(3000)),
    ]
    settings = {
        "ngram": 3,
        "favor_shorter_ngram": True,
        "random_next_sentence": False,
        "do_permutation": False,
    }
    sampling = AlbertSampling(200, 30, 0.15, 0, 20, True, **{**settings, **changes})
    return AlbertInstanceMaker(Tokenizer({x: n for n, x in enumerate(tokens)}, True), sampling)


def instances(**changes):
    maker = make_maker(**changes)
    documents = np.arange(4, 1804).reshape(10, 10, 18).tolist()
    for payload in itertools.chain.from_iterable(maker.make(documents, random.Random(0))):
        found = {name: np.array(values) for name, (_, values) in example.decode(payload).items()}
        used = found["masked_lm_weights"] > 0
        found["positions"], found["original"] = (
            found["masked_lm_positions"][used],
            found["input_ids"].copy(),
        )
        found["original"][found["positions"]] = found["masked_lm_ids"][used]
        yield found


def test_pairs_are_swapped_and_whole_words_are_masked():
    labels = []
    for found in instances():
        ids, length = found["original"], found["input_mask"].sum()
        second = np.argmax(found["segment_ids"])
        labels += list(found["next_sentence_labels"])
        assert (
            (ids[length - 2] + 1 == ids[1]) if labels[-1] else (ids[second - 2] + 1 == ids[second])
        )
        inner = (ids > 3) & (ids % 3 == 0)
        assert list(found["token_boundary"]) == list(~inner * found["input_mask"])
        masked = np.isin(range(200), found["positions"])
        assert all(masked[at] == masked[at - 1] for at in np.flatnonzero(inner))
        assert masked.sum() == round(0.15 * length) and ids[masked].min() > 3
    assert 0.4 < np.mean(labels) < 0.6


@pytest.mark.parametrize(("shorter", "weights"), [(True, [6, 3, 2]), (False, [2, 3, 6])])
def test_the_length_of_masked_runs(shorter, weights):
    words = [[position] for position in range(300000)]
    chosen = sorted(
        make_maker(favor_shorter_ngram=shorter)._runs(words, 3000, set(), random.Random(0))
    )
    lengths = list(map(len, np.split(chosen, np.flatnonzero(np.diff(chosen) > 1) + 1)))
    assert np.bincount(lengths)[1:4] / len(lengths) == pytest.approx(
        np.divide(weights, 11), abs=0.04
    )


def test_permutation_doubles_the_slots():
    found = next(instances(do_permutation=True))
    assert len(found["masked_lm_ids"]) == 60 and len(found["positions"]) == 2 * 27
    kept = collections.Counter(found["input_ids"][found["positions"]])
    assert len(kept.keys() & set(found["masked_lm_ids"])) >= 27


def test_from_text_to_a_classifiers_export(corpus, tmp_path):
    def run(program, *flags):
        return Forked(f"harness.{program}", *flags, cwd=tmp_path).result()

    model, sizes = f"--spm_model_file={corpus / 'pieces.model'}", "--max_seq_length=16"
    run(
        "bert_data",
        model,
        sizes,
        f"--input_file={corpus / 'eval.txt'}",
        "--output_file=records",
        "--dupe_factor=1",
    ).ok()
    assert "token_boundary" in read_examples(tmp_path / "records")[0]
    for groups in (1, 2):
        (tmp_path / f"{groups}.json").write_text(
            json.dumps({**ALBERT, "vocab_size": 64, "num_hidden_groups": groups})
        )
    flags = (
        "--albert_config_file=1.json",
        sizes,
        "--input_file=records",
        "--output_dir=first",
        "--train_batch_size=4",
    )
    flags += ("--num_train_steps=3", "--num_warmup_steps=1", "--do_eval", "--max_eval_steps=1")
    run("bert_pretrain", *flags, "--start_warmup_step=2").fails("--start_warmup_step=2", "negative")
    run("bert_pretrain", *flags, "--masked_lm_budget=0.1").fails("--masked_lm_budget")
    run("bert_pretrain", *flags).ok().says("dialect albert", "sentence_order_accuracy")
    write_csv(tmp_path / "a.csv", reviews(8, 0))
    flags = (
        "--albert_config_file=2.json",
        "--init_checkpoint=first/model.ckpt-best",
        model,
        sizes,
        "--do_train",
    )
    flags += ("--train_file=a.csv", "--train_step=1", "--learning_rate=0", "--output_dir=second")
    run("bert_classify", *flags).fails("group_1", "not cover the encoder")
    run("bert_classify", *flags, "--init_from_group0").ok()
    before, after = (Output(tmp_path / name).tensors() for name in ("first", "second"))
    np.testing.assert_array_equal(after[GROUP.format(1)], before[GROUP.format(0)])
    freeze(tmp_path / "second", tmp_path / "model.pb").ok()
    products = [node for node in nodes_of(tmp_path / "model.pb").values() if node.op == "MatMul"]
    assert len({node.input[1] for node in products}) < len(products) - 10
    run("predict", "--model=model.pb", "the baker").ok().says("the baker\t", "praise 0.")


def test_the_originals_best_checkpoint_is_never_replaced(tmp_path):
    for name in ("model.ckpt-3.index", "model.ckpt-3.json", "model.ckpt-best.index"):
        (tmp_path / name).write_text(name)
    assert not CheckpointDir(tmp_path).name_best("model.ckpt-best", 3)
    assert (tmp_path / "model.ckpt-best.index").read_text() == "model.ckpt-best.index"
