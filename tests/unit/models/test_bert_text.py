"""Reading and tokenizing text."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain import instances
from harness.models.bert.tokenization import Tokenizer, read_vocabulary
from harness.storage import files
from tests.support.text_jobs import SPECIAL, refused


@pytest.mark.parametrize("case", ["cased", "uncased"])
def test_googles_tokens(golden, case):
    tokenizer = Tokenizer(read_vocabulary(golden / "tokenizer/vocab.txt"), case == "uncased")
    with (golden / "tokenizer/tokens.jsonl").open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in lines]
    assert [tokenizer.words(row["text"]) for row in rows] == [row[case]["words"] for row in rows]
    assert tokenizer.encode([row["text"] for row in rows]) == [row[case]["ids"] for row in rows]


def test_words_and_pieces():
    vocabulary = {token: n for n, token in enumerate([*SPECIAL, "a", "##a", "cafe", ",", "中"])}
    google, nvidia = Tokenizer(vocabulary, True), Tokenizer(vocabulary, True, nvidia=True)
    assert google.encode(["CAFÉ,\u200baa中a\u2028ab [CLS]"]) == [[7, 8, 5, 6, 9, 5, 1, 1, 1, 1]]
    assert Tokenizer(vocabulary, lower_case=False).words("CAFÉ,") == ["CAFÉ", ","]
    texts = ["a" * 101, "a" * 201, "a\ue000"]
    assert google.encode(texts) == [[5] + [6] * 100, [1], [1]]
    assert nvidia.encode(texts) == [[1], [1], [5]]


def test_a_misspelt_key_of_the_config_is_refused():
    with refused("config.json", "unknown key 'num_atention_heads'", "'num_attention_heads'"):
        BertConfig.checked({"vocab_size": 9, "num_atention_heads": 4}, "config.json")


@given(st.integers(0, 2**32), st.integers(0, 600))
def test_our_shuffle_draws_as_pythons_does(seed, count):
    ours, theirs = (list(range(count)) for _ in range(2))
    own_rng, rng = random.Random(seed), random.Random(seed)
    instances.shuffle(ours, own_rng)
    rng.shuffle(theirs)
    assert ours == theirs and own_rng.random() == rng.random()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_text_reads_alike_in_any_encoding_with_any_line_end(tmp_path, encoding, end):
    lines = ["a caf\u00e9", "", "\u4e2d\u6587 \u2028 too"]
    (tmp_path / "text").write_bytes(f"{end.join(lines)}\n".encode(encoding))
    assert list(files.read_lines(tmp_path / "text", "--flag")) == lines
