"""`python -m harness.weights import`."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file

from harness.models.resnet.config import ResNetConfig
from tests.support import formula, reference_resnet
from tests.support.exports import run_export
from tests.support.jobs import Output
from tests.support.processes import Forked

LEAVES = {
    "gamma": "weight",
    "kernel": "weight",
    "beta": "bias",
    "bias": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
HUB_CONFIG = {
    "model_type": "resnet",
    "depths": [2, 2, 2, 2],
    "hidden_sizes": [64, 128, 256, 512],
    "layer_type": "basic",
}
MEAN, STD = [0.5, 0.4, 0.3], [0.2, 0.25, 0.3]


def their_name(name, timm):
    scope, leaf = name.rsplit("/", 1)
    is_norm = scope.endswith("BatchNorm")
    part = "normalization" if is_norm else "convolution"
    if block := re.search(r"block_(\d)_(\d)/(?:shortcut|conv_(\d))", scope):
        stage, number, k = (int(x or 0) for x in block.groups())
        if timm:
            unit = f"{'bn' if is_norm else 'conv'}{k}" if k else f"downsample.{int(is_norm)}"
            scope = f"layer{stage + 1}.{number}.{unit}"
        else:
            unit = f"layer.{k - 1}" if k else "shortcut"
            scope = f"resnet.encoder.stages.{stage}.layers.{number}.{unit}.{part}"
    elif "dense" in scope:
        scope = "fc" if timm else "classifier.1"
    else:
        scope = ("bn1" if is_norm else "conv1") if timm else f"resnet.embedder.embedder.{part}"
    return f"{scope}.{LEAVES[leaf]}"


@pytest.fixture(scope="module")
def weights():
    return formula.random_weights(ResNetConfig("resnet18", 1000, "resnet18"))


def publish(folder, weights, timm=False, **changes):
    folder.mkdir(exist_ok=True)
    tensors = {
        their_name(name, timm): (x.transpose(3, 2, 0, 1) if x.ndim == 4 else x.T).copy()
        for name, x in weights.items()
    }
    save_file({**tensors, "bn1.num_batches_tracked": np.array(5)}, folder / "model.safetensors")
    config = HUB_CONFIG
    if timm:
        config = {"architecture": "resnet18", "pretrained_cfg": {"mean": MEAN, "std": STD}}
    else:
        stated = {"image_mean": MEAN, "image_std": STD}
        (folder / "preprocessor_config.json").write_text(json.dumps(stated))
    (folder / "config.json").write_text(json.dumps({**config, **changes}))


def import_weights(source, directory):
    return Forked("harness.weights", "import", source, f"--output_dir={directory}").result()


@pytest.mark.parametrize("timm", [False, True])
def test_imported_weights_keep_their_padding_and_normalisation(resnet, weights, timm):
    publish(resnet.root / "their model", weights, timm)
    import_weights(resnet.root / "their model", resnet.out).ok()
    config = resnet.out.json()["config"]
    assert config["mean"] + config["std"] == pytest.approx(255 * np.array(MEAN + STD))
    frozen, output = resnet.root / "model.pb", "resnet18/output/softmax"
    Forked("harness.freeze", f"--checkpoint={resnet.out}", f"--output_file={frozen}").result().ok()
    images = np.random.default_rng(0).standard_normal((1, 224, 224, 3), np.float32)
    found = run_export(frozen, {"input": images.transpose(0, 3, 1, 2)})
    logits = reference_resnet.logits(weights, "resnet18", images, True, True)
    np.testing.assert_allclose(found[output][:, :1000], reference_resnet.softmax(logits), rtol=1e-2)
    assert found[output][0, 1000] < 1e-30

    flags = (f"--finetune_checkpoint={resnet.out}", "--num_classes=10", "--arch=resnet18")
    resnet.run(*flags, "--num_iter=1", out="tuned")
    assert resnet.output("tuned").json()["config"] == {**config, "num_classes": 10}
    import_weights(resnet.root / "their model", resnet.out).fails(
        "--output_dir", "holds a checkpoint"
    )


def test_what_cannot_be_imported_is_explained(tmp_path, weights):
    folder, out = tmp_path / "model", Output(tmp_path / "out")
    stem = "resnet18/conv2d/conv2d/kernel"
    for changed, config, message in [
        (weights, {"model_type": "vit"}, "'vit' model"),
        (weights, {"downsample_in_bottleneck": True}, "v1.5"),
        ({k: x for k, x in weights.items() if "dense" not in k}, {}, "classifier.1.weight"),
        ({**weights, stem: weights[stem][:3, :3]}, {}, "has shape [3, 3, 3, 64]"),
        ({**weights, stem: weights[stem] * np.nan}, {}, "is not finite"),
    ]:
        publish(folder, changed, **config)
        import_weights(folder, out).fails(message)
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    import_weights(folder, out).fails("model.safetensors cannot be read")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    import_weights(folder, out).fails("Pickled weights are never loaded")
    import_weights(tmp_path / "nowhere", out).fails("neither a folder nor a hub name")
    assert out.steps() == []
