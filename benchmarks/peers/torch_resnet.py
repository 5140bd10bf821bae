"""The PyTorch side of the ResNet benchmarks. Runs in an environment of its own.

torch_resnet.py train BATCH              trains in channels-last, as a contestant
torch_resnet.py logits NAME IN OUT       scores normalised NCHW images with a published model
"""

import sys
from typing import Any

import numpy as np
import torch
import transformers
import turns  # type: ignore[import-not-found]  # It lies beside this script.


def train(batch: str) -> None:
    """Trains ResNet-50 on one batch of noise, as a contestant."""
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1001))
    network = network.to(memory_format=torch.channels_last).train()
    optimizer = torch.optim.SGD(network.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    images = torch.randn(int(batch), 3, 224, 224).to(memory_format=torch.channels_last)

    def step(form: Any) -> None:
        optimizer.zero_grad()
        form(images, labels=torch.arange(len(images))).loss.backward()
        optimizer.step()

    compiled = torch.compile(network)
    turns.repeat(lambda: step(network), lambda: step(compiled))


def logits(name: str, source: str, target: str) -> None:
    """Saves to `target` the logits of a published model for the images in the file `source`."""
    network = transformers.ResNetForImageClassification.from_pretrained(name).eval()
    with torch.no_grad():
        batches = torch.from_numpy(np.load(source)).split(8)
        np.save(target, torch.cat([network(batch).logits for batch in batches]).numpy())


if __name__ == "__main__":
    task: Any = {"train": train, "logits": logits}[sys.argv[1]]
    task(*sys.argv[2:])
