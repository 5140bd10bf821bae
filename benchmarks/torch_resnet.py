"""The PyTorch side of the ResNet benchmarks. Runs in an environment of its own.

torch_resnet.py train BATCH STEPS        times training in channels-last
torch_resnet.py logits NAME IN OUT       scores normalised NCHW images with a published model
"""

import json
import sys
import time

import numpy as np
import torch
import transformers


def train(batch: int, steps: int) -> None:
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1001))
    network = network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    images = torch.randn(batch, 3, 224, 224).to(memory_format=torch.channels_last)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        optimizer.zero_grad()
        network(images, labels=torch.arange(batch)).loss.backward()
        optimizer.step()
        seconds.append(time.perf_counter() - began)
    print("STEP_SECONDS", json.dumps(seconds))


def logits(name: str, source: str, target: str) -> None:
    network = transformers.ResNetForImageClassification.from_pretrained(name).eval()
    with torch.no_grad():
        batches = torch.from_numpy(np.load(source)).split(8)
        np.save(target, torch.cat([network(batch).logits for batch in batches]).numpy())


if __name__ == "__main__":
    if sys.argv[1] == "train":
        train(*map(int, sys.argv[2:]))
    else:
        logits(*sys.argv[2:])
