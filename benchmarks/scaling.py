"""An estimate, not a measurement, of how BERT-Large pretraining would scale over DGX A100s.

The published rates are those of phase 1, with AMP and at batch 64, in the README of
TensorFlow/LanguageModeling/BERT in NVIDIA/DeepLearningExamples.
"""

import statistics

from benchmarks.figures import Figure

# Of a step, by its arithmetic.
BACKWARD_SHARE = 2 / 3

_GPUS_A_HOST, _ESTIMATED_GPUS = 8, (8, 64, 512)
# Bytes a second in each direction: a GPU's NVLinks, and one InfiniBand port of 200 Gbit/s.
_WITHIN_HOST, _BETWEEN_HOSTS = 300e9, 25e9
# 336 million weights in float16, as NVIDIA's job and --fp16_allreduce send them.
_GRADIENT_BYTES = 2 * 336e6
_ONE_GPU_RATE = 356.845
_MICRO_BATCH_SECONDS = 64 / _ONE_GPU_RATE
# By GPUs: sequences a second, and the micro-batches of an update, after which it exchanges.
_PUBLISHED = {8: (2871.89, 128), 32: (11159, 32), 128: (41144, 8), 256: (77479.87, 4)}


def ring_seconds(gpus: int, rate: float) -> float:
    """One ring, at the rate of its slowest link, with no latency and no slow rank."""
    return 2 * (gpus - 1) / gpus * _GRADIENT_BYTES / rate


def efficiency(exchange: float, computing: float, hidden: float) -> float:
    """`hidden` is the share of the exchange that overlaps, while the backward pass lasts."""
    return computing / (computing + exchange - min(hidden * exchange, BACKWARD_SHARE * computing))


def estimates(hidden: float) -> list[Figure]:
    figures, implied_rates = [], []
    for gpus, (rate, parts) in _PUBLISHED.items():
        computing, published = parts * _MICRO_BATCH_SECONDS, rate / gpus / _ONE_GPU_RATE
        estimated = efficiency(ring_seconds(gpus, _stated_rate(gpus)), computing, hidden=0)
        label = f"NVIDIA's job on {gpus} GPUs, efficiency"
        figures += [_percent(f"{label} ESTIMATED", estimated), _percent(label, published)]
        if gpus > _GPUS_A_HOST:
            implied_rates.append(ring_seconds(gpus, 1) / (computing / published - computing))
    implied = statistics.median(implied_rates)
    figures.append(Figure("The rate between hosts that would explain those, GB/s", [implied / 1e9]))
    for gpus in _ESTIMATED_GPUS:
        label = f"ESTIMATE for {gpus} GPUs without accumulation"
        rates = {label: _stated_rate(gpus)}
        if gpus > _GPUS_A_HOST:
            rates["The same at that rate"] = implied
        for name, rate in rates.items():
            share = efficiency(ring_seconds(gpus, rate), _MICRO_BATCH_SECONDS, hidden)
            figures.append(_percent(name, share, 90))
    return figures


def _stated_rate(gpus: int) -> float:
    return _WITHIN_HOST if gpus <= _GPUS_A_HOST else _BETWEEN_HOSTS


def _percent(name: str, share: float, target: float | None = None) -> Figure:
    return Figure(f"{name}, %", [100 * share], target, digits=1)
