"""Joins Estimator to TensorFlow's distribute coordinator, which spreads a strategy over hosts.

Estimator calls these functions by their names in a module that later releases dropped.
"""

import copy
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.distribute import distribute_coordinator as coordinator
from tensorflow.python.distribute import distribute_coordinator_context

from harness.compat import tf

_INDEPENDENT = coordinator.CoordinatorMode.INDEPENDENT_WORKER


def install() -> None:
    module = sys.modules["tensorflow.python.distribute.estimator_training"]
    if not hasattr(module, "init_run_config"):
        for function in (
            init_run_config,
            should_run_distribute_coordinator,
            train_and_evaluate,
            estimator_train,
            estimator_evaluate,
        ):
            setattr(module, function.__name__, function)


def init_run_config(config: Any, tf_config: dict[str, Any]) -> None:
    if extra := config._experimental_distribute:
        if extra.remote_cluster:
            raise NotImplementedError(
                "remote_cluster is not supported. Start the script on each host, with TF_CONFIG."
            )
        config._train_distribute = extra.train_distribute or config._train_distribute
        config._eval_distribute = extra.eval_distribute or config._eval_distribute
    cluster = tf_config.get("cluster", {})
    is_spread = config.train_distribute and cluster and "master" not in cluster
    config._distribute_coordinator_mode = _INDEPENDENT if is_spread else None
    # Under the coordinator, a task takes its place only once it starts to work.
    config._init_distributed_setting_from_environment_var({} if is_spread else tf_config)
    if not is_spread:
        config._maybe_overwrite_session_config_for_distributed_training()


def should_run_distribute_coordinator(config: Any) -> bool:
    return bool(getattr(config, "_distribute_coordinator_mode", None))


def train_and_evaluate(estimator: Any, train_spec: Any, eval_spec: Any, executor: Any) -> Any:
    def train(strategy: Any) -> None:
        own = _for_this_task(estimator, _train_distribute=strategy)
        own.train(train_spec.input_fn, hooks=list(train_spec.hooks), max_steps=train_spec.max_steps)

    def evaluate(strategy: Any) -> None:
        own = _for_this_task(estimator, _eval_distribute=strategy)
        executor(own, train_spec, eval_spec)._start_continuous_evaluation()

    return _coordinate(estimator.config, train, evaluate)


def estimator_train(estimator: Any, train: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    def work(strategy: Any) -> Any:
        return train(_for_this_task(estimator, _train_distribute=strategy), strategy, hooks)

    return _coordinate(estimator.config, work, lambda strategy: None)


def estimator_evaluate(estimator: Any, evaluate: Callable[..., Any], hooks: Sequence[Any]) -> Any:
    raise ValueError("In a cluster, give eval_distribute to tf.estimator.train_and_evaluate.")


def _coordinate(config: Any, train: Callable[[Any], Any], evaluate: Callable[[Any], Any]) -> Any:
    return coordinator.run_distribute_coordinator(
        train,
        config.train_distribute,
        evaluate,
        config.eval_distribute,
        mode=_INDEPENDENT,
        session_config=config.session_config,
    )


def _for_this_task(estimator: Any, **strategies: Any) -> Any:
    """A copy of the Estimator whose RunConfig describes the task that the coordinator started."""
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
