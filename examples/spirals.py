"""An example `Model` that classifies the points of two spirals. See docs/guide/own-models.md."""

from typing import Any

import numpy as np

from harness import modeling as hm
from harness.modeling import estimator, tf

POINT, ARM = hm.Feature("point", "float", hm.Bound(2)), hm.Feature("arm", "int64", hm.Bound(1))


def define_flags(flags: hm.FlagSet) -> None:
    flags.text("train_files", None, "TFRecords to train on.")
    flags.text("eval_files", None, "TFRecords to evaluate on.")
    flags.integer("batch_size", 64, "Examples in one rank's micro-batch.")
    flags.integer("width", 64, "Units in each hidden layer.")
    flags.default(num_train_steps=600, display_loss_steps=100)


def network(x: Any, width: int) -> Any:
    for layer, units in enumerate((width, width, 2)):
        kernel = tf.get_variable(f"layer_{layer}/kernel", [x.shape[-1], units])
        bias = tf.get_variable(f"layer_{layer}/bias", [units], initializer=tf.zeros_initializer())
        x = tf.matmul(tf.nn.relu(x) if layer else x, kernel) + bias
    return x


def plan(flags: hm.Flags, ranks: int) -> hm.Job:
    """Returns the job that the flags describe: the `model_fn` and its inputs."""

    def model_fn(features: Any, labels: None, mode: str, params: Any) -> Any:
        logits, arms = network(features["point"], flags.width), features["arm"][:, 0]
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels=arms, logits=logits)
        loss = tf.reduce_mean(losses)
        if mode == estimator.ModeKeys.EVAL:
            metrics = {"accuracy": tf.metrics.accuracy(arms, tf.argmax(logits, 1))}
            return estimator.EstimatorSpec(mode, loss=loss, eval_metric_ops=metrics)
        recipe = hm.Recipe(hm.Adam(), hm.WarmUpThenCosine(0.01, 20, flags.num_train_steps), None)
        train_op = params["context"].train_op.minimize(loss, recipe)
        return estimator.EstimatorSpec(mode, loss=loss, train_op=train_op)

    def records(flag: str) -> hm.Input | None:
        files = hm.FilePatterns(f"--{flag}", flags[flag].value or "")
        return hm.Input(files, hm.Schema((POINT, ARM)), flags.batch_size) if files.value else None

    train, test, config = records("train_files"), records("eval_files"), {"width": flags.width}
    return hm.Job(config=config, model_fn_builder=lambda: model_fn, train=train, eval=test)


def serving(config: Any, settings: Any) -> hm.Serving:
    """Returns the inference graph, which maps points to the probability of each spiral."""
    return hm.Serving(
        sample=lambda batch, random: {"point": random.normal(size=(batch, 2)).astype(np.float32)},
        build=lambda inputs: {"scores": tf.nn.softmax(network(inputs["point"], config["width"]))},
    )


MODEL = hm.Model("spirals", plan, serving, define_flags=define_flags)
