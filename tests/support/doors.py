"""Command lines that verify harness.train and harness.bert_pretrain."""

import json
from pathlib import Path

from tests.support import jobs
from tests.support.processes import Forked

CODE = "tests.support.script_parts"
SMALL_BERT = Path(__file__).parent / "old_scripts/small_bert.py"


def train(root, *extra):
    """It has dropout, shuffling, a hook that feeds, and a flag that must be left out."""
    flags = [f"--model={CODE}:NOISY", f"--input_fn={CODE}:shuffled", f"--model_dir={root / 'run'}"]
    flags += [f"--training_hooks={CODE}:HALVE", "--num_accumulation_steps=2"]
    return ["-m", "harness.train", *flags, *extra]


def bert(root, python, *extra):
    job = jobs.Job(root)
    job.configure(num_hidden_layers=1)
    (root / "job.flags").write_text(
        f"--bert_config_file={job.config}\n--max_seq_length={jobs.LENGTH}\n"
        f"--max_predictions_per_seq={jobs.PREDICTIONS}\n--train_batch_size=4\n--do_train\n"
        "--num_train_steps=12\n--num_warmup_steps=0\n--learning_rate=0.01\n"
    )
    flags = [f"--flagfile={root / 'job.flags'}", f"--input_file={job.data / 'part-0'}"]
    flags += [f"--output_dir={root / 'run'}", *extra]
    reference = [f"--reference_python={python}", f"--original={SMALL_BERT}"]
    return [*reference, "-m", "harness.bert_pretrain", *flags]


def attempt(root, words):
    return Forked(
        "harness.verify", f"--output_dir={root / 'result'}", "--updates=3", *words
    ).result()


def verify(root, words, verdict):
    """Returns the process's result and the content of verify.json."""
    result = attempt(root, words)
    assert result.status == (verdict != "match"), result.output
    found = json.loads((root / "result/verify.json").read_text())
    assert found["verdict"] == verdict, result.output
    assert not (root / "run").exists()
    return result, found
