"""Jobs for harness.train."""

import functools
import json
import shutil
import sys

from examples import make_spirals
from tests.support.jobs import Job


def _extend_path(directory):
    sys.path.append(str(directory))


class ModelJob(Job):
    program, watched = "train", None
    model = "--model=examples.spirals:MODEL"

    def __init__(self, root):
        self.root, self.data = root, root / "my spirals"
        self.out = self.output("out")
        make_spirals.write(self.data)

    def inputs(self):
        return f"--train_files={self.data / 'train'}", f"--eval_files={self.data / 'test'}"

    def flags(self, *extra, out="out", seed=7):
        place = f"--output_dir={self.root / out}"
        return [self.model, *self.inputs(), place, f"--seed={seed}", *extra]

    def copy_run(self, name, new_name, last_step):
        """As it stood at that step."""
        shutil.copytree(self.root / name, self.root / new_name)
        for step in self.output(name).steps():
            for path in (self.root / new_name).glob(f"model.ckpt-{step}.*"):
                if step > last_step:
                    path.unlink()

    @staticmethod
    def with_path(directory):
        return functools.partial(_extend_path, directory)


class PlainJob(ModelJob):
    model = "--model=examples.plain_spirals:model_fn"
    evaluation = "--eval_input_fn=examples.plain_spirals:eval_input"

    def inputs(self):
        params = json.dumps({"data": str(self.data)})
        return "--input_fn=examples.plain_spirals:train_input", f"--params={params}"


def keras_job(directory):
    """Writes a model_fn with unnamed Keras layers into `directory`, and returns its flags."""
    (directory / "job.py").write_text(
        "import tensorflow as tf\n"
        "def data(): return tf.data.Dataset.from_tensors(([[-1.], [1.]], [0, 1])).repeat()\n"
        "def model_fn(features, labels, mode):\n"
        "    v1, logits = tf.compat.v1, tf.keras.layers.Dense(2)(features)\n"
        "    if mode == 'infer': return tf.estimator.EstimatorSpec(mode, logits)\n"
        "    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)\n"
        "    op = v1.train.AdamOptimizer(0.5).minimize(loss, v1.train.get_global_step())\n"
        "    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=op)\n"
    )
    return "--model=job:model_fn", "--input_fn=job:data", "--seed=1", "--output_dir=out"
