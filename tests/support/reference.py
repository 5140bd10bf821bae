"""BERT and its optimisers in float64 NumPy, dense and slow, sharing no code with the product.

Gradients come from the complex-step method: every weight has a leading axis of copies, and
each copy carries a tiny imaginary part in one place.
"""

import functools

import numpy as np

from tests.support.jobs import CONFIG


def _softmax(x):
    exponentials = np.exp(x - x.real.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _dense(w, x, name):
    return x @ w[f"{name}/kernel"][:, None] + w[f"{name}/bias"][:, None, None]


def _norm(w, x, name):
    x = x - x.mean(-1, keepdims=True)
    gamma, beta = (w[f"{name}/LayerNorm/{part}"][:, None, None] for part in ("gamma", "beta"))
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-12) * gamma + beta


def encode(w, batch):
    """Activations are [copy, batch, position, width]."""

    dense, norm = functools.partial(_dense, w), functools.partial(_norm, w)

    def heads(x):
        return x.reshape(*x.shape[:3], CONFIG["num_attention_heads"], -1).swapaxes(2, 3)

    x = w["bert/embeddings/word_embeddings"][:, batch["input_ids"]]
    x = x + w["bert/embeddings/token_type_embeddings"][:, batch["segment_ids"]]
    x = norm(x + w["bert/embeddings/position_embeddings"][:, None], "bert/embeddings")
    penalty = -10000.0 * (1 - batch["input_mask"])[:, None, None, :]
    for number in range(CONFIG["num_hidden_layers"]):
        layer = f"bert/encoder/layer_{number}"
        q, k, v = (
            heads(dense(x, f"{layer}/attention/self/{n}")) for n in ("query", "key", "value")
        )
        attended = _softmax(q @ k.swapaxes(3, 4) / np.sqrt(q.shape[-1]) + penalty) @ v
        attended = attended.swapaxes(2, 3).reshape(x.shape)
        x = norm(
            x + dense(attended, f"{layer}/attention/output/dense"), f"{layer}/attention/output"
        )
        inner = _gelu(dense(x, f"{layer}/intermediate/dense"))
        x = norm(x + dense(inner, f"{layer}/output/dense"), f"{layer}/output")
    return x


def forward(w, batch):
    dense, norm = functools.partial(_dense, w), functools.partial(_norm, w)

    def scores(x, table, bias):
        return x @ w[table].swapaxes(1, 2)[:, None] + w[bias][:, None, None]

    x = encode(w, batch)
    pooled = np.tanh(dense(x[:, :, :1], "bert/pooler/dense"))
    words = norm(_gelu(dense(x, "cls/predictions/transform/dense")), "cls/predictions/transform")
    sentence = "cls/seq_relationship/output"
    return {
        "sequence_output": x,
        "pooled_output": pooled[:, :, 0],
        "masked_lm_logits": scores(
            words, "bert/embeddings/word_embeddings", "cls/predictions/output_bias"
        ),
        "next_sentence_logits": scores(pooled, f"{sentence}_weights", f"{sentence}_bias")[:, :, 0],
    }


def as_batch(examples):
    return {name: np.array([features[name] for features in examples]) for name in examples[0]}


def single(weights):
    return {name: value[None].astype(np.float64) for name, value in weights.items()}


def loss(w, batch):
    outputs, rows = forward(w, batch), np.arange(len(batch["input_ids"]))
    masked = _softmax(outputs["masked_lm_logits"][:, rows[:, None], batch["masked_lm_positions"]])
    right = masked[:, rows[:, None], np.arange(masked.shape[2]), batch["masked_lm_ids"]]
    counts = batch["masked_lm_weights"]
    sentence = _softmax(outputs["next_sentence_logits"])[
        :, rows, batch["next_sentence_labels"][:, 0]
    ]
    return -(np.log(right) * counts).sum((1, 2)) / (counts.sum() + 1e-5) - np.log(sentence).mean(1)


def _unflatten(flat, like):
    parts = np.split(flat, np.cumsum([x.size for x in like.values()])[:-1], axis=-1)
    pairs = zip(like.items(), parts, strict=True)
    return {name: part.reshape(*flat.shape[:-1], *x.shape) for (name, x), part in pairs}


def gradient(weights, batch):
    flat = np.concatenate([value.ravel() for value in weights.values()])
    return loss(_unflatten(flat + 1e-30j * np.eye(flat.size), weights), batch).imag / 1e-30


def clip(g):
    return g / max(1.0, np.linalg.norm(g))


# From g[micro-batch, rank, weight] to the gradient that the optimiser is given.
ORDERS = {
    "reduce_each": lambda g: sum(clip(part.mean(0) / len(g)) for part in g),
    "post_accumulation": lambda g: np.mean(
        [sum(clip(x / len(g)) for x in r) for r in g.swapaxes(0, 1)], 0
    ),
    "clip_once": lambda g: clip(g.mean((0, 1))),
}


def train(weights, updates, rates, order, lamb):
    """`updates` is [update][micro-batch][rank] of batches. Returns weights and first moments."""
    weights = {name: value.astype(np.float64) for name, value in weights.items()}
    m = v = 0.0
    for t, (update, rate) in enumerate(zip(updates, rates, strict=True), 1):
        g = ORDERS[order](np.array([[gradient(weights, b) for b in ranks] for ranks in update]))
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        corrections = (1 - 0.9**t, 1 - 0.999**t) if lamb else (1, 1)
        directions = m / corrections[0] / (np.sqrt(v / corrections[1]) + 1e-6)
        for name, u in _unflatten(directions, weights).items():
            w = weights[name]
            u = u + (0 if "LayerNorm" in name or "bias" in name else 0.01) * w
            trust = np.linalg.norm(w) / np.linalg.norm(u) if lamb and w.any() and u.any() else 1
            weights[name] = w - rate * trust * u
    return weights, _unflatten(m, weights)
