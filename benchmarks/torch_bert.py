"""BERT in `transformers`, as a peer. Runs in the PyTorch environment.

torch_bert.py time FOLDER MRPC_TRAIN_TSV STEPS
torch_bert.py outputs FOLDER MRPC_TSV OUTPUT.npz
"""

import json
import random
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers

BATCH, LENGTH, COMPARED = 32, 128, 16


def time_steps(folder: str, rows: list[list[str]], steps: int) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).train()
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, fused=True)
    rng, seconds = random.Random(0), []
    for _ in range(steps):
        labels, _, _, first, second = map(list, zip(*rng.sample(rows, BATCH), strict=True))
        batch = tokenizer(
            first, second, padding=True, truncation=True, max_length=LENGTH, return_tensors="pt"
        )
        began = time.perf_counter()
        model(**batch, labels=torch.tensor(list(map(int, labels)))).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - began)
    print("STEP_SECONDS", json.dumps(seconds))


def save_outputs(folder: str, rows: list[list[str]], path: str) -> None:
    """Loads the class that the folder names, or the one with both pretraining heads."""
    kind = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    kind = kind.replace("MaskedLM", "PreTraining")
    model, notes = getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values()), notes
    _, _, _, first, second = map(list, zip(*rows[:COMPARED], strict=True))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(first, second, padding="max_length", max_length=LENGTH, return_tensors="pt")
    with torch.no_grad():
        found = {**batch, **model.eval()(**batch), **model.bert(**batch)}
    np.savez(path, **{name: value.numpy() for name, value in found.items()})


if __name__ == "__main__":
    action, model_folder, table, last = sys.argv[1:]
    pairs = [line.split("\t") for line in Path(table).read_text().split("\n")[1:] if line]
    if action == "time":
        time_steps(model_folder, pairs, int(last))
    else:
        save_outputs(model_folder, pairs, last)
