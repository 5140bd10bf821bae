"""BERT in `transformers`, as a peer. Runs in the PyTorch environment.

torch_bert.py pretrain CONFIG BATCH                  as a contestant
torch_bert.py classify CONFIG BATCH FOLDER MRPC_TSV  the same, with that folder's tokenizer
torch_bert.py outputs FOLDER MRPC_TSV OUTPUT.npz
"""

import random
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
import turns  # type: ignore[import-not-found]  # It lies beside this script.

LENGTH, PREDICTIONS, COMPARED = 128, 19, 16
_NOT_PREDICTED = -100


def _rows(table: str) -> list[list[str]]:
    return [line.split("\t") for line in Path(table).read_text().split("\n")[1:] if line]


def _train(model: Any, next_batch: Callable[[], dict[str, Any]], dynamic: bool = False) -> None:
    optimizer = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True)

    def step(form: Any) -> None:
        form(**next_batch()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    compiled = torch.compile(model, dynamic=dynamic)
    turns.repeat(lambda: step(model), lambda: step(compiled))


def pretrain(config_file: str, batch: str) -> None:
    """Pretrains on random tokens, as a contestant."""
    config, size = transformers.BertConfig.from_json_file(config_file), int(batch)

    def next_batch() -> dict[str, Any]:
        ids = torch.randint(config.vocab_size, (size, LENGTH))
        is_masked = torch.rand(size, LENGTH).argsort() < PREDICTIONS
        return {
            "input_ids": ids,
            "labels": torch.where(is_masked, ids, _NOT_PREDICTED),
            "next_sentence_label": torch.randint(2, (size,)),
        }

    _train(transformers.BertForPreTraining(config), next_batch)


def classify(config_file: str, batch: str, folder: str, table: str) -> None:
    """Fine-tunes on the MRPC file `table` with the tokenizer in `folder`, as a contestant."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rng, rows = random.Random(0), _rows(table)

    def next_batch() -> dict[str, Any]:
        labels, _, _, first, second = map(list, zip(*rng.sample(rows, int(batch)), strict=True))
        inputs = tokenizer(
            first, second, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
        )
        return {**inputs, "labels": torch.tensor(list(map(int, labels)))}

    config = transformers.BertConfig.from_json_file(config_file)
    _train(transformers.BertForSequenceClassification(config), next_batch, dynamic=True)


def save_outputs(folder: str, table: str, path: str) -> None:
    """Saves the inputs and outputs of the model in `folder` for the first pairs of an MRPC file.

    It loads the class that the folder's config names, but a masked LM with both pretraining heads.
    """
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    kind = kind.replace("MaskedLM", "PreTraining")
    model, notes = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    _, _, _, first, second = map(list, zip(*_rows(table)[:COMPARED], strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(first, second, padding="max_length", max_length=LENGTH, return_tensors="pt")
    with torch.no_grad():
        found = {**batch, **model.eval()(**batch), **model.bert(**batch)}
    np.savez(path, **{name: value.numpy() for name, value in found.items()})


if __name__ == "__main__":
    task: Any = {"pretrain": pretrain, "classify": classify, "outputs": save_outputs}[sys.argv[1]]
    task(*sys.argv[2:])
