"""Tries public TF1 code bases, unmodified, under `harness.legacy`.

python -m benchmarks.legacy_code_bases WORK_DIR [PACKAGE...] [--tf1_python=PYTHON]

Most trials are the code base's own tests. The logs stay in WORK_DIR.
"""

import argparse
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

_OWN_SCRIPT = str(Path(__file__).parents[1] / "tests/support/old_scripts/on_libraries.py")
_PATIENCE_SECS = 900


def _modules(package: str, *names: str) -> list[list[str]]:
    return [["-m", *f"{package}.{name}".split()] for name in names]


def _own_script(name: str) -> list[list[str]]:
    return [[_OWN_SCRIPT, name, "model"]]


_PROBABILITY = "tensorflow-probability==0.25.0 decorator dm-tree"
_TRANSLATOR = "--model=translator.py --config=translator.yml --auto_config"

# The package, and then what it imports: the commands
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
    """Stripes under MNIST's file names, so that nothing is downloaded."""
    labels = np.arange(1000, dtype=np.uint8) % 10
    images = 255 * (np.arange(784) // 79 == labels[:, None]).astype(np.uint8)
    for part in ("train", "t10k"):
        header = struct.pack(">4I", 2051, len(labels), 28, 28)
        (directory / f"{part}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        header = struct.pack(">2I", 2049, len(labels))
        (directory / f"{part}-labels-idx1-ubyte").write_bytes(header + labels.tobytes())


def _write_translator(directory: Path) -> None:
    """A tiny Transformer for OpenNMT, and lines for it to copy."""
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


def _install(requirements: list[str], directory: Path) -> None:
    if not directory.is_dir():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", str(directory), *requirements], check=True)


def _outcome(command: list[str], packages: Path, log: Path) -> str:
    path = os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as file:
        _write_mnist(Path(scratch))
        _write_translator(Path(scratch))
        environ = {**os.environ, "PYTHONPATH": path, "TEST_TMPDIR": scratch}
        try:
            status = subprocess.run(
                command, stdout=file, stderr=file, cwd=scratch, env=environ, timeout=_PATIENCE_SECS
            ).returncode
        except subprocess.TimeoutExpired:
            return "timed out"
    text = log.read_text(errors="replace")
    lines = re.findall(r"^(?:Ran \d+ tests?|OK\b.*|FAILED .*|RESULT .*)", text, re.MULTILINE)
    return f"exit {status}: {', '.join(lines or text.splitlines()[-1:])}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_dir", type=Path)
    parser.add_argument("packages", nargs="*", help="all by default")
    parser.add_argument("--tf1_python", help="run in this Python with TensorFlow 1.15 instead")
    flags = parser.parse_args()
    runner = [flags.tf1_python] if flags.tf1_python else [sys.executable, "-m", "harness.legacy"]
    for requirements, commands in TRIALS.items():
        name = requirements.partition("==")[0]
        if flags.packages and name not in flags.packages:
            continue
        _install(requirements.split(), packages := flags.work_dir.absolute() / name)
        for number, command in enumerate(commands):
            log = flags.work_dir / f"{name}-{number}{'-tf1' if flags.tf1_python else ''}.log"
            print(*command[:3], _outcome([*runner, *command], packages, log), flush=True)


if __name__ == "__main__":
    main()
