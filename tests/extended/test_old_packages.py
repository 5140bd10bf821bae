"""Runs public TF1 packages from PyPI, unmodified, under `harness.legacy`.

Most trials are a package's own tests. They run only if OLD_PROGRAMS_DIR names a directory for the
packages and the logs. With TF1_PYTHON, they run in that Python with TensorFlow 1.15 instead.
"""

import json
import os
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support.old_code import SCRIPTS

_OWN_SCRIPT = str(SCRIPTS / "on_libraries.py")
_PATIENCE_SECS = 900
# Some of these packages ask a cloud where they are running, so they get no network but loopback.
_OFFLINE = ("unshare", "-Urn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def _modules(package: str, *names: str) -> list[list[str]]:
    return [["-m", *f"{package}.{name}".split()] for name in names]


def _own_script(name: str) -> list[list[str]]:
    return [[_OWN_SCRIPT, name, "model"]]


_PROBABILITY = "tensorflow-probability==0.25.0 decorator dm-tree"
_TRANSLATOR = "--model=translator.py --config=translator.yml --auto_config"

# The keys list a package and what it imports. The values are the commands to try.
TRIALS = {
    "albert-tensorflow==1.1": [
        *_modules("albert", "modeling_test", "optimization_test"),
        *_own_script("albert"),
    ],
    "tf-slim==1.1.0": _modules(
        "tf_slim",
        "nets.resnet_v2_test",
        "nets.vgg_test VGG16Test",
        "layers.layers_test",
        "layers.optimizers_test",
        "learning_test",
        "training.training_test",
    ),
    f"tensorflow-gan==2.0.0 tensorflow-hub==0.7.0 {_PROBABILITY}": _modules(
        "tensorflow_gan.python.estimator", "gan_estimator_test", "tpu_gan_estimator_test"
    ),
    # Its other Estimator programs ask Google Cloud's metadata server where they are running.
    "tf-models-official==0.0.3.dev1": _modules(
        "official",
        "mnist.mnist --data_dir=. --model_dir=model --export_dir=export --train_epochs=3",
        "mnist.mnist_test",
        "r1.resnet.cifar10_test BaseTest.test_cifar10_model_fn_train_mode_v1"
        " BaseTest.test_cifar10_model_fn_eval_mode_v2 BaseTest.test_dataset_input_fn",
        "r1.utils.export_test",
        "transformer.model.beam_search_test",
    ),
    f"mesh-tensorflow==0.1.21 gin-config future mock {_PROBABILITY}": _modules(
        "mesh_tensorflow", "ops_test", "layers_test"
    ),
    "tensorflow-privacy==0.2.2 mock dm-tree": _modules(
        "tensorflow_privacy.privacy.optimizers", "dp_optimizer_test"
    ),
    "tensorflow-ranking==0.1.6": _own_script("ranking"),
    "tensorflow-hub==0.7.0": _own_script("hub"),
    "adanet==0.9.0 tensorboard": _own_script("adanet"),
    "OpenNMT-tf==1.25.3 rouge==0.3.1 pyyaml tensorboard": _modules(
        "opennmt.bin",
        f"main train {_TRANSLATOR}",
        f"main train {_TRANSLATOR.replace('model=translator.py', 'model_type=NMTSmall')}",
    ),
}


def _write_mnist(directory: Path) -> None:
    """Writes images of stripes under MNIST's file names, so that nothing is downloaded."""
    labels = np.arange(1000, dtype=np.uint8) % 10
    images = 255 * (np.arange(784) // 79 == labels[:, None]).astype(np.uint8)
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 2051, len(labels), 28, 28)
        (directory / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 2049, len(labels))
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())


def _write_translator(directory: Path) -> None:
    """Writes a tiny Transformer for OpenNMT, its settings, and lines for it to copy."""
    lines = np.random.default_rng(0).choice(list("abcdef"), (256, 4))
    (directory / "lines.txt").write_text("".join(" ".join(line) + "\n" for line in lines))
    (directory / "words.txt").write_text("\n".join(["<blank>", "<s>", "</s>", *"abcdef"]) + "\n")
    (directory / "translator.py").write_text(
        "import opennmt\n"
        "def model():\n"
        "    sides = [opennmt.inputters.WordEmbedder('words', 16) for _ in range(2)]\n"
        "    return opennmt.models.Transformer(*sides, 1, 16, 2, 32)\n"
    )
    data = dict.fromkeys(("train_features_file", "train_labels_file"), "lines.txt")
    vocabularies = ("words", "source_words_vocabulary", "target_words_vocabulary")
    settings = {
        "model_dir": "model",
        "data": data | dict.fromkeys(vocabularies, "words.txt"),
        "train": {"train_steps": 20, "batch_size": 64, "effective_batch_size": 128},
    }
    (directory / "translator.yml").write_text(json.dumps(settings))


# The trials that are known to fail or have not been run, by a word of their command.
_UNSURE = {
    "tf_slim.layers.layers_test": "one test expects the name that dropout's op once had",
    "official.mnist.mnist": "its export gives Keras a 28x28 input for a model that declares 784",
    "tensorflow_privacy.privacy.optimizers.dp_optimizer_test": "it takes TF2's API, by the version",
    "--model_type=NMTSmall": "recurrent models have not been tried with our tf.contrib.seq2seq",
}


def _cases():
    for requirements, commands in TRIALS.items():
        name = requirements.partition("==")[0]
        for number, command in enumerate(commands):
            marks = [pytest.mark.xfail(reason=_UNSURE[x]) for x in command if x in _UNSURE]
            yield pytest.param(name, requirements, number, marks=marks, id=f"{name}-{number}")


@pytest.mark.parametrize(("name", "requirements", "number"), list(_cases()))
def test_an_old_package_runs(downloads, tmp_path, name, requirements, number):
    if not (packages := downloads / name).is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, f"--target={packages}", *requirements.split()], check=True)
    _write_mnist(tmp_path)
    _write_translator(tmp_path)
    old_python = os.getenv("TF1_PYTHON")
    python = [old_python] if old_python else [sys.executable, "-m", "harness.legacy"]
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "TEST_TMPDIR": str(tmp_path)}
    command = [*_OFFLINE, *python, *TRIALS[requirements][number]]
    with (log := downloads / f"{name}-{number}{'-tf1' * bool(old_python)}.log").open("w") as file:
        done = subprocess.run(
            command, stdout=file, stderr=file, cwd=tmp_path, env=env, timeout=_PATIENCE_SECS
        )
    assert done.returncode == 0, log.read_text(errors="replace")[-3000:]
