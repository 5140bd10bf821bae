"""A ResNet's forward pass in NumPy, which finds the network's structure from its weights."""

import itertools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def windows(x, size, stride, symmetric, fill=0.0):
    """[batch, rows, columns, channels, size, size]"""
    margins = []
    for side in x.shape[1:3]:
        total = max((-(-side // stride) - 1) * stride + size - side, 0)
        margins.append([size // 2] * 2 if symmetric else [total // 2, total - total // 2])
    padded = np.pad(x, [(0, 0), *margins, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, (size, size), (1, 2))[:, ::stride, ::stride]


def conv(x, kernel, stride=1, symmetric=False):
    groups = x.shape[3] // kernel.shape[2]
    patches = np.split(windows(x, len(kernel), stride, symmetric), groups, 3)
    parts = zip(patches, np.split(kernel, groups, 3), strict=True)
    return np.concatenate([np.tensordot(p, k, [(4, 5, 3), (0, 1, 2)]) for p, k in parts], 3)


def logits(weights, scope, images, symmetric_convs=False, symmetric_pool=False, first_index=0):
    def unit(x, name, stride=1):
        x = conv(x, weights[f"{name}/conv2d/kernel"], stride, symmetric_convs)
        gamma, beta, mean, variance = (
            weights[f"{name}/BatchNorm/{part}"]
            for part in ("gamma", "beta", "moving_mean", "moving_variance")
        )
        return (x - mean) / np.sqrt(variance + 1e-5) * gamma + beta

    def holds(prefix):
        return any(name.startswith(prefix) for name in weights)

    is_small = len(weights[f"{scope}/conv2d/conv2d/kernel"]) == 3
    x = unit(images.astype(np.float64), f"{scope}/conv2d", 1 if is_small else 2).clip(0)
    if not is_small:
        x = windows(x, 3, 2, symmetric_pool, fill=-np.inf).max((4, 5))
    kind, part, depth = (
        ("btlnck", "bottleneck", 3) if holds(f"{scope}/btl") else ("basic", "conv", 2)
    )
    for stage, number in itertools.product(range(4), range(36)):
        block = f"{scope}/{kind}_block_{stage + first_index}_{number + first_index}"
        if not holds(f"{block}/"):
            continue
        stride = 2 if stage and not number else 1
        shortcut = unit(x, f"{block}/shortcut/conv2d", stride) if holds(f"{block}/short") else x
        for k in range(1, depth + 1):
            x = unit(x, f"{block}/{part}_{k}", stride if k == depth - 1 else 1)
            x = (x + shortcut if k == depth else x).clip(0)
    head = f"{scope}/output/dense"
    return x.mean((1, 2)) @ weights[f"{head}/kernel"].squeeze() + weights[f"{head}/bias"]


def softmax(values):
    raised = np.exp(values - values.max(-1, keepdims=True))
    return raised / raised.sum(-1, keepdims=True)
