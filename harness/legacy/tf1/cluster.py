"""Connects Estimator to TensorFlow's distribute coordinator, which runs a strategy across hosts.

Estimator calls these functions by name in a module that TensorFlow removed after 2.15.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from harness.compat import tf
from harness.compat.internals import distribute_coordinator, distribute_coordinator_context
from harness.patching import Patch, When, within

_INDEPENDENT = distribute_coordinator.CoordinatorMode.INDEPENDENT_WORKER

_COORDINATION = Patch(
    When.USER_CODE,
    within(
        "tensorflow.python.distribute.estimator_training",
        "init_run_config train_and_evaluate estimator_train estimator_evaluate",
    ),
    "Restores the functions through which Estimator runs a distribution strategy across hosts.",
    is_new=True,
)


def install() -> None:
    """Restores the functions through which Estimator runs a distribution strategy across hosts.

    It adds them to `tensorflow.python.distribute.estimator_training`, and keeps any that exist.
    """
    functions = (init_run_config, train_and_evaluate, estimator_train, estimator_evaluate)
    _COORDINATION.set(*functions, keep_existing=True)


def init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    """Fills in, in place, the cluster settings of a `RunConfig` that has a distribution strategy.

    `RunConfig.__init__` calls it, with the parsed TF_CONFIG. It decides whether the distribute
    coordinator will run the training. Raises `NotImplementedError` for a `remote_cluster`.
    """
    if extra := config._experimental_distribute:
        if extra.remote_cluster:
            raise NotImplementedError(
                "DistributeConfig(remote_cluster=...) is not supported. Remove remote_cluster, and "
                "start the script on each host with that task's TF_CONFIG."
            )
        config._train_distribute = extra.train_distribute or config._train_distribute
        config._eval_distribute = extra.eval_distribute or config._eval_distribute
    cluster = tf_config.get("cluster", {})
    is_spread = config.train_distribute and cluster and "master" not in cluster
    config._distribute_coordinator_mode = _INDEPENDENT if is_spread else None
    # Under the coordinator, `_for_this_task` fills in the task's role when it starts.
    config._init_distributed_setting_from_environment_var({} if is_spread else tf_config)
    if not is_spread:
        config._maybe_overwrite_session_config_for_distributed_training()


def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any, executor: Any) -> Any:
    """Runs this task's part of `tf.estimator.train_and_evaluate` under a distribution strategy.

    Estimator calls it in a TF_CONFIG cluster. Workers train, and the evaluator task evaluates each
    new checkpoint. `executor` is Estimator's private class `_TrainingExecutor`.
    """

    def train(strategy: Any) -> None:
        own = _for_this_task(estimator, _train_distribute=strategy)
        own.train(train_spec.input_fn, hooks=list(train_spec.hooks), max_steps=train_spec.max_steps)

    def evaluate(strategy: Any) -> None:
        own = _for_this_task(estimator, _eval_distribute=strategy)
        executor(own, train_spec, eval_spec)._start_continuous_evaluation()

    return _coordinate(estimator.config, train, evaluate)


def estimator_train(estimator: Any, train: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    """Runs this task's part of `Estimator.train` under a distribution strategy.

    Estimator calls it in a TF_CONFIG cluster. It calls `train(estimator, strategy, hooks)` through
    the distribute coordinator, with a copy of the Estimator that is configured for this task.
    """

    def work(strategy: Any) -> Any:
        return train(_for_this_task(estimator, _train_distribute=strategy), strategy, hooks)

    return _coordinate(estimator.config, work, lambda strategy: None)


def estimator_evaluate(estimator: Any, evaluate: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    """Always raises `ValueError`, because `Estimator.evaluate` cannot run a strategy across hosts.

    Estimator calls it if `eval_distribute` is set in a TF_CONFIG cluster.
    """
    raise ValueError(
        "Estimator.evaluate cannot use eval_distribute in a TF_CONFIG cluster. Call "
        "tf.estimator.train_and_evaluate instead."
    )


def _coordinate(config: Any, train: Callable[[Any], Any], evaluate: Callable[[Any], Any]) -> Any:
    return distribute_coordinator.run_distribute_coordinator(
        train,
        config.train_distribute,
        evaluate,
        config.eval_distribute,
        mode=_INDEPENDENT,
        session_config=config.session_config,
    )


def _for_this_task(estimator: Any, **strategies: Any) -> Any:
    """Returns a copy of an Estimator whose `RunConfig` describes the coordinator's current task.

    Call it inside a function that the distribute coordinator runs. `strategies` is
    `_train_distribute` or `_eval_distribute`, the attribute to set on the copy and on its config.
    """
    task = distribute_coordinator_context.get_current_worker_context()
    own, cluster = copy.copy(estimator), task.cluster_spec.as_dict()
    own._config = config = copy.copy(estimator.config)
    vars(own).update(strategies)
    vars(config).update(strategies, _distribute_coordinator_mode=None)
    is_evaluator = task.task_type == "evaluator"
    cluster.pop("evaluator", None)
    config._service, config._task_type, config._task_id = None, task.task_type, task.task_id
    config._master = config._evaluation_master = task.master_target
    config._is_chief = task.is_chief
    config._cluster_spec = tf.train.ClusterSpec({} if is_evaluator else cluster)
    chiefs, workers, servers = (len(cluster.get(job, ())) for job in ("chief", "worker", "ps"))
    config._num_ps_replicas = 0 if is_evaluator else servers
    config._num_worker_replicas = 0 if is_evaluator else chiefs + workers
    config._global_id_in_cluster = (task.task_id or 0) + chiefs * (task.task_type == "worker")
    return own
