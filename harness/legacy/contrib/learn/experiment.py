"""`Experiment` and `learn_runner`, over `tf.estimator.train_and_evaluate`."""

import math
import os
from typing import Any

from harness.compat import tf


class ModeKeys:
    """`tf.estimator.ModeKeys`, whose PREDICT was called INFER."""

    TRAIN, EVAL, INFER = "train", "eval", "infer"


class RunConfig(tf.estimator.RunConfig):
    """`tf.estimator.RunConfig`, which also takes a few settings of the session."""

    def __init__(
        self,
        master: Any = None,
        num_cores: int = 0,
        log_device_placement: bool = False,
        gpu_memory_fraction: float = 1,
        **options: Any,
    ) -> None:
        if options.get("session_config") is None and (num_cores or gpu_memory_fraction < 1):
            options["session_config"] = tf.ConfigProto(
                allow_soft_placement=True,
                log_device_placement=log_device_placement,
                inter_op_parallelism_threads=num_cores,
                intra_op_parallelism_threads=num_cores,
                gpu_options={"per_process_gpu_memory_fraction": gpu_memory_fraction},
            )
        if options.get("save_checkpoints_steps"):
            options["save_checkpoints_secs"] = None
        super().__init__(**options)


def make_export_strategy(
    serving_input_fn: Any,
    default_output_alternative_key: Any = None,
    assets_extra: Any = None,
    as_text: bool = False,
    exports_to_keep: int | None = 5,
    strip_default_attrs: Any = None,
) -> Any:
    return tf.estimator.LatestExporter(
        "Servo", serving_input_fn, assets_extra, as_text, exports_to_keep
    )


class Experiment:
    """A `tf.estimator.Estimator` with its inputs. Each public method is a schedule."""

    def __init__(
        self,
        estimator: Any,
        train_input_fn: Any,
        eval_input_fn: Any,
        eval_metrics: Any = None,
        train_steps: int | None = None,
        eval_steps: int | None = 100,
        train_monitors: Any = None,
        eval_hooks: Any = None,
        eval_delay_secs: float = 120,
        continuous_eval_throttle_secs: float = 60,
        min_eval_frequency: int | None = None,
        export_strategies: Any = None,
        train_steps_per_iteration: int | None = None,
        **pacing: Any,
    ) -> None:
        if eval_metrics:
            raise ValueError("Give the metrics as the model_fn's eval_metric_ops.")
        self.estimator, self.train_steps, self.eval_steps = estimator, train_steps, eval_steps
        self._train = tf.estimator.TrainSpec(train_input_fn, train_steps, train_monitors)
        self._eval = tf.estimator.EvalSpec(
            *(eval_input_fn, eval_steps, None, eval_hooks, export_strategies or None),
            start_delay_secs=eval_delay_secs,
            throttle_secs=0 if not estimator.config.cluster_spec else continuous_eval_throttle_secs,
        )
        self._stride = train_steps_per_iteration or math.ceil((train_steps or 10000) / 10)

    def train(self, delay_secs: Any = None) -> Any:
        spec = self._train
        return self.estimator.train(spec.input_fn, spec.hooks, max_steps=spec.max_steps)

    def evaluate(self, delay_secs: Any = None, name: str | None = None) -> Any:
        spec = self._eval
        return self.estimator.evaluate(spec.input_fn, spec.steps, spec.hooks, name=name)

    def train_and_evaluate(self) -> Any:
        return tf.estimator.train_and_evaluate(self.estimator, self._train, self._eval)

    def continuous_eval(self, *pacing: Any, **options: Any) -> None:
        for _ in tf.train.checkpoints_iterator(self.estimator.model_dir):
            if self.evaluate()["global_step"] >= (self.train_steps or math.inf):
                return

    def continuous_train_and_eval(self, continuous_eval_predicate_fn: Any = None) -> Any:
        estimator, spec, step = self.estimator, self._train, 0
        result: Any = None
        while step < (self.train_steps or math.inf):
            if continuous_eval_predicate_fn and not continuous_eval_predicate_fn(result):
                break
            step = min(step + self._stride, self.train_steps or step + self._stride)
            estimator.train(spec.input_fn, spec.hooks, max_steps=step)
            step = max(step, (result := self.evaluate())["global_step"])
        checkpoint, folder = (
            estimator.latest_checkpoint(),
            os.path.join(estimator.model_dir, "export"),
        )
        return result, [
            x.export(estimator, os.path.join(folder, x.name), checkpoint, result, True)
            for x in self._eval.exporters
        ]


def run(
    experiment_fn: Any,
    output_dir: str | None = None,
    schedule: str | None = None,
    run_config: Any = None,
    hparams: Any = None,
) -> Any:
    made = experiment_fn(output_dir) if run_config is None else experiment_fn(run_config, hparams)
    return getattr(made, schedule or "train_and_evaluate")()
