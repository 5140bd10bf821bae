"""What `transformers`, `sentence-transformers` and `seqeval` answer, for `text_parity`.

python torch_text.py TASK ARGUMENTS...   prints one line of JSON. It runs outside the project.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import SentenceTransformer
from seqeval import metrics


def _columns(path: str) -> list[list[tuple[str, ...]]]:
    """Returns each sentence of a CoNLL file as a list of its columns."""
    blocks = (block.splitlines() for block in Path(path).read_text().split("\n\n"))
    rows = ([x.split() for x in block if x.strip() and "-DOCSTART-" not in x] for block in blocks)
    return [list(zip(*sentence, strict=True)) for sentence in rows if sentence]


def score(path: str) -> dict[str, float]:
    """Returns seqeval's scores for a file whose lines have a word, its tag and a predicted tag."""
    _, true, predicted = (list(map(list, x)) for x in zip(*_columns(path), strict=True))
    return {
        x: getattr(metrics, f"{x}_score")(true, predicted) for x in ("precision", "recall", "f1")
    }


def embed(name: str, path: str) -> Any:
    """Returns the embedding that the model `name` gives each line of a file."""
    return SentenceTransformer(name).encode(Path(path).read_text().splitlines()).tolist()


def tag(name: str, path: str) -> Any:
    """Returns the start, end and label of each entity that the model `name` finds, by line."""
    tagger = transformers.pipeline("token-classification", name, aggregation_strategy="first")
    found = tagger(Path(path).read_text().splitlines())
    return [[[x["start"], x["end"], x["entity_group"]] for x in line] for line in found]


def train(name: str, train_file: str, eval_file: str, rate: str, epochs: str, seed: str) -> float:
    """Fine-tunes the model `name` as a tagger, and returns its F1 on `eval_file`.

    It follows BERT's recipe: Adam with weight decay and no bias correction, a 10% warm-up, and
    batches of 32.
    """
    torch.manual_seed(int(seed))
    training, held_out = _columns(train_file), _columns(eval_file)
    tags = sorted({tag for sentence in training for tag in sentence[-1]})
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))

    def batch_of(sentences: Any) -> dict[str, Any]:
        words = [list(x[0]) for x in sentences]
        batch = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = torch.full_like(batch["input_ids"], -100)
        for row, sentence in enumerate(sentences):
            for word, true in enumerate(sentence[-1]):
                labels[row, batch.word_to_tokens(row, word).start] = tags.index(true)
        return {**batch, "labels": labels}

    total, rng = int(len(training) / 32 * int(epochs)), random.Random(int(seed))
    stream = [x for _ in range(int(epochs)) for x in rng.sample(training, len(training))]
    moments = {key: (x, 0 * x.data, 0 * x.data) for key, x in model.train().named_parameters()}
    for step in range(total):
        model.zero_grad()
        model(**batch_of(stream[32 * step : 32 * step + 32])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        share = step / int(total / 10) if step < int(total / 10) else 1 - step / total
        for key, (weight, mean, square) in moments.items():
            mean.lerp_(weight.grad, 0.1)
            square.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
            decay = 0 if "LayerNorm" in key or "bias" in key else 0.01
            weight.data.mul_(1 - float(rate) * share * decay)
            weight.data.addcdiv_(mean, square.sqrt().add_(1e-6), value=-float(rate) * share)
    predicted = []
    with torch.no_grad():
        for first in range(0, len(held_out), 32):
            batch = batch_of(held_out[first : first + 32])
            for best, labels in zip(
                model.eval()(**batch).logits.argmax(-1), batch["labels"], strict=True
            ):
                predicted.append([tags[number] for number in best[labels >= 0]])
    return float(metrics.f1_score([list(x[-1]) for x in held_out], predicted))


if __name__ == "__main__":
    task: Any = {"embed": embed, "score": score, "tag": tag, "train": train}[sys.argv[1]]
    print(f"\n{json.dumps(task(*sys.argv[2:]))}")
