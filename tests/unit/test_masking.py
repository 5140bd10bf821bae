"""What counts as a secret, and what does not."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import masking
from tests.support.processes import ROOT

FORMS = [
    lambda x: {"db_password": x},
    lambda x: {"hf-token": x},
    lambda x: {"AWS_SECRET_ACCESS_KEY": x},
    lambda x: {"wandb_key": x},
    lambda x: {"dbpass": x},
    lambda x: {"params": json.dumps({"api_key_prod": x})},
    lambda x: {"headers": [{"Authorization": x}]},
    lambda x: {"params": json.dumps({"db": {"apiKey": x}, "depth": 2})},
    lambda x: {"params": json.dumps({"inner": json.dumps({"token": x})})},
    lambda x: {"params": repr({"client_secret": x})},
    lambda x: {"hparams": f"rate=0.1,access_token={x},depth=2"},
    lambda x: {"source": f"postgresql://reader:{x}@db:5432/data"},
    lambda x: {"source": f"Server=db;Pwd={x};Database=data"},
    lambda x: {"url": f"https://b.example/o?X-Amz-Signature={x}&x=1"},
    lambda x: {"url": f"https://b.example/o?x=1&key={x}"},
    lambda x: {"command": f"upload --api-key {x} --fast"},
    lambda x: {"header": f"Authorization: Bearer {x}"},
]


@pytest.fixture(autouse=True)
def _nothing_known(monkeypatch):
    monkeypatch.setattr(masking, "_known", set())


@given(st.sampled_from(FORMS), st.text("QZ09+/@=!%_", min_size=6).map(lambda x: f"Q{x}Z"))
def test_a_secret_is_masked_in_any_form_and_then_in_messages(form, secret):
    masking._known.clear()
    safe = masking.masked(form(secret))
    assert secret[:4] not in json.dumps(safe) and secret[-4:] not in json.dumps(safe)
    assert masking.masked(safe) == safe
    masking.remember(form(secret))
    assert masking.masked_message(f"cannot log in with {secret}.") == "cannot log in with ***."


@pytest.mark.parametrize(
    ("given", "safe"),
    [
        ('{"token": "abc", "depth": 2}', '{"token": "***", "depth": 2}'),
        ('{"db_password": 1234}', '{"db_password": "***"}'),
        ("rate=0.1,password=a,b,depth=2", "rate=0.1,password=***,depth=2"),
        ("https://ghp_abc@example.org/a.git", "https://***@example.org/a.git"),
        ("mysql://root:1234@db/data", "mysql://root:***@db/data"),
    ],
)
def test_the_rest_of_a_value_stays(given, safe):
    assert masking.masked(given) == safe


@pytest.mark.parametrize("name", ["HF_TOKEN_RO", "slack_token_v2", "openai_key", "key"])
def test_under_a_doubtful_name_a_random_value_is_a_secret_and_a_word_is_not(name):
    assert masking.masked({name: "user_id"}) == {name: "user_id"}
    assert masking.masked(f"{name}=user_id") == f"{name}=user_id"
    assert masking.masked({name: "xoxb-41a7Kq"}) == {name: "***"}
    assert masking.masked(f"{name}=xoxc-52b8Lr") == f"{name}=***"


def test_the_words_of_machine_learning_are_no_secrets():
    flags = {"mask_token": "[MASK]", "eos_token": "</s>", "tokenizer": "wordpiece", "token": 5}
    flags |= {"max_tokens": 512, "label_key": "income", "signature_def_key": "serving_default"}
    flags |= {"blank_token": "<b>", "num_pass": 3, "token_level": "word"}
    flags |= {"token_file": "a.txt", "use_auth_token": True, "password": "", "second_pass": None}
    flags |= {"init": "hf://owner/model@v1", "url": "http://host:8080/a@b", "x": "pad_token=0"}
    assert masking.masked(flags) == flags
    message = "vocab.txt lacks the token: [CLS]. Check your credentials and --api_key first."
    assert masking.masked_message(message) == message


def test_no_flag_of_ours_is_taken_for_a_secret():
    lines = map(str.split, (ROOT / "tests/stored/interface.txt").read_text().splitlines())
    names = [words[1].partition("=")[0] for words in lines if words[1:]]
    flags = {name: "value" for name in names if name.startswith("--")}
    assert len(flags) > 200 and masking.masked(flags) == flags


@pytest.mark.parametrize("unit", ["a", "a=", "://a:", "token=", "[", '{"a":', "a ", "token=a,"])
def test_a_long_value_takes_no_time(unit):
    began = time.process_time()
    masking.masked(unit * (100_000 // len(unit)))
    assert time.process_time() - began < 5
