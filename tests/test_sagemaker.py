"""Jobs that AWS's own training toolkit launches, in a temporary base directory."""

import json
import re
import shutil
import sys

import numpy as np

from harness.data import example, tfrecord
from tests.support.exports import manifest_of, run_export
from tests.support.fifos import Feeder
from tests.support.processes import ROOT, Command, Forked

METRICS = json.loads((ROOT / "deploy/sagemaker/metrics.json").read_text())
CONVNET = {"program": "convnet", "epochs": 6, "batch-size": 16, "display_loss_steps": 1}


def train(base, channels, hyperparameters):
    """`channels` gives each one's mode."""
    (base / "code").mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / "deploy/sagemaker/entry.py", base / "code")
    stated = {
        **hyperparameters,
        "sagemaker_program": "entry.py",
        "sagemaker_submit_directory": str(base / "code"),
        "sagemaker_job_name": "job",
        "model_dir": "/opt/ml/model",
    }
    for folder in ("input/config", "model", "output/data", "checkpoints"):
        (base / folder).mkdir(parents=True, exist_ok=True)
    for name, content in {
        "hyperparameters": {name: json.dumps(value) for name, value in stated.items()},
        "inputdataconfig": {name: {"TrainingInputMode": mode} for name, mode in channels.items()},
        "resourceconfig": {"current_host": "localhost", "hosts": ["localhost"]},
    }.items():
        (base / f"input/config/{name}.json").write_text(json.dumps(content))
    env = {"SAGEMAKER_BASE_DIR": str(base), "AWS_EC2_METADATA_DISABLED": "true"}
    toolkit = "from sagemaker_training import trainer; trainer.train()"
    return Command(sys.executable, "-c", toolkit, env={**env, "PYTHONPATH": str(ROOT)}).result()


def metrics(output):
    found = {each["Name"]: re.findall(each["Regex"], output) for each in METRICS}
    return {name: float(values[-1]) for name, values in found.items() if values}


def accuracy(job, base):
    (name,) = (end["name"] for end in manifest_of(base / "model/1")["inputs"])
    outputs = run_export(base / "model/1", {name: np.float32(job.images[100:, ..., None] / 255)})
    return np.mean(outputs["probabilities"].argmax(1) == job.labels[100:])


def test_convnet_in_file_mode(convnet):
    base = convnet.root / "ml"
    shutil.copytree(convnet.data, base / "input/data/training")
    found = metrics(train(base, {"training": "File"}, CONVNET).ok().output)
    assert found["validation:accuracy"] > 0.8 and found["train:throughput"] > 0
    assert list(base.glob("checkpoints/*.index")) and accuracy(convnet, base) > 0.8


def test_convnet_in_pipe_mode(convnet):
    base, pairs = convnet.root / "ml", zip(convnet.images, convnet.labels, strict=True)
    framed = [
        tfrecord.frame(
            example.encode(
                {"label": [int(label)], "height": [12], "width": [12], "depth": [1]},
                {},
                {"image_raw": [image.tobytes()]},
            )
        )
        for image, label in pairs
    ]
    data, channels = base / "input/data", {"train": "Pipe", "eval": "Pipe"}
    with (
        Feeder(data, "train", [b"".join(framed[:100])] * 9),
        Feeder(data, "eval", [b"".join(framed[100:])] * 9),
    ):
        result = train(base, channels, {**CONVNET, "num_train_examples": 100}).ok()
    assert metrics(result.output)["validation:accuracy"] > 0.8 and accuracy(convnet, base) > 0.8


def test_bert_classification(classifier):
    base, root = classifier.root / "ml", classifier.root
    channels = {
        "train": root / "train.csv",
        "validation": root / "held out.csv",
        "vocab_file": classifier.vocabulary,
        "bert_config_file": classifier.config,
    }
    for name, path in channels.items():
        (base / "input/data" / name).mkdir(parents=True)
        shutil.copy(path, base / "input/data" / name)
    settings = {"do_train": True, "do_eval": True, "num_train_epochs": 4, "learning_rate": 3e-3}
    sizes = {"train_batch_size": 8, "max_seq_length": 16, "seed": 7}
    stated = {"program": "bert_classify", **settings, **sizes}
    result = train(base, dict.fromkeys(channels, "File"), stated).ok()
    assert metrics(result.output)["validation:accuracy"] > 0.8
    text, label = classifier.held_out[0]
    answer = Forked("harness.predict", f"--model={base / 'model/1'}", text).result().ok()
    assert label in answer.output


def test_the_reason_for_a_failure_is_kept(tmp_path):
    assert train(tmp_path, {}, {**CONVNET, "epochs": "many"}).status
    assert "--epochs" in (tmp_path / "output/failure").read_text()
