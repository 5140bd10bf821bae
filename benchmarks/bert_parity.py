"""Compares BERT here and in `transformers`: a hub model, and exports of fine-tuned runs.

python -m benchmarks.bert_parity MRPC_DEV_TSV [RUN_DIRECTORY...]
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import common
from benchmarks.bench import PUBLISHED_BERT
from harness.checkpoints import assets, hub
from harness.data.formats.tables import Table
from harness.export import inference
from harness.models.bert import text
from harness.models.bert.classify import glue
from harness.registry import models
from harness.weights import inspecting

LENGTH, LIMIT = 128, 1e-4
# Ours, and theirs.
INPUTS = {"input_ids": "input_ids", "input_mask": "attention_mask", "segment_ids": "token_type_ids"}
OUTPUTS = {
    "sequence_output": "last_hidden_state",
    "pooled_output": "pooler_output",
    "masked_lm_logits": "prediction_logits",
    "next_sentence_logits": "seq_relationship_logits",
    **{name: name for name in ("logits", "start_logits", "end_logits")},
}


def compare(name: str, folder: Path, table: Path, python: Path, scratch: Path) -> float:
    script = Path(__file__).with_name("torch_bert.py")
    common.run([python, script, "outputs", folder, table, scratch / "theirs.npz"])
    theirs, checkpoint = np.load(scratch / "theirs.npz"), inspecting.open_named(name)
    found = checkpoint.describe()
    vocabulary = assets.find(checkpoint.prefix.parent, text.WORD_PIECES)
    assert vocabulary is not None
    rows = itertools.islice(
        glue.TASKS["mrpc"].eval.rows(Table(str(table), ""), ()), len(theirs["input_ids"])
    )
    tokens = text.Text(text.WORD_PIECES, vocabulary, found.config["do_lower_case"])
    examples = [x.inputs for x in tokens.encode((row.cells[:2] for row in rows), LENGTH)]
    batch = {key: np.array([example[key] for example in examples], np.int32) for key in INPUTS}
    same = all(np.array_equal(batch[key], theirs[other]) for key, other in INPUTS.items())
    print(f"{name}: the token ids {'are the same' if same else 'DIFFER'}")
    serving = models(found.model)[0].serving(
        found.config, {**found.serving, "max_seq_length": LENGTH}
    )
    with inference.restored(serving, checkpoint, name) as model:
        ours = model.run(batch)
    worst = 0.0 if same else np.inf
    for key in filter(ours.__contains__, OUTPUTS):
        gaps = np.abs(ours[key] - theirs[OUTPUTS[key]])
        gaps = gaps[batch["input_mask"] > 0] if gaps.shape[1] == LENGTH else gaps
        size = np.abs(theirs[OUTPUTS[key]]).max()
        print(f"  {key:<22}differs by at most {gaps.max():.1e}, in values up to {size:.1f}")
        worst = max(worst, gaps.max())
    return float(worst)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path)
    parser.add_argument("runs", nargs="*")
    parser.add_argument("--torch_python", type=Path)
    arguments = parser.parse_args()
    python, gaps = arguments.torch_python or common.torch_environment(), []
    for name in (PUBLISHED_BERT, *arguments.runs):
        with tempfile.TemporaryDirectory() as scratch:
            folder = hub.locate(name) if name == PUBLISHED_BERT else Path(scratch, "exported")
            if name != PUBLISHED_BERT:
                common.run(
                    [
                        sys.executable,
                        "-m",
                        "harness.weights",
                        "export",
                        name,
                        f"--output_dir={folder}",
                    ]
                )
            gaps.append(compare(name, folder, arguments.table, python, Path(scratch)))
    sys.exit(f"Over the limit of {LIMIT}." if max(gaps) > LIMIT else 0)


if __name__ == "__main__":
    main()
