"""Makes a `Model` of a plain `model_fn` that has its own `train_op`, and its `input_fn`s."""

import copy
import dataclasses
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli import objects
from harness.cli.flagset import Flags
from harness.compat import estimator, side_graph, tf, warm_start_checkpoint
from harness.data.input import Input
from harness.data.input_fn import InputFn
from harness.data.input_fn_feed import FEATURES, LABELS, first_batch
from harness.data.schema import Schema
from harness.errors import InputError
from harness.spec import GraphTraits, Job, Model, Serving
from harness.storage import files
from harness.training import run_config
from harness.user_models import plain_serving

log = logging.getLogger(__name__)

_NEEDS_OUR_TRAIN_OP = (
    "manual_fp16",
    "pre_allreduce_callbacks",
    "post_allreduce_callbacks",
    "allreduce_post_accumulation",
    "clip_after_accumulation",
)


def as_model(thing: Any, flags: Flags) -> Model:
    code = _Code(thing, flags)
    return Model("model_fn", code.plan, lambda config, settings: code.serving())


class _Code:
    def __init__(self, thing: Any, flags: Flags) -> None:
        self._thing, self._flags = thing, flags
        self._model_fn = getattr(thing, "model_fn", thing)
        self._input_fns = {
            f"--{name}": objects.load_function(getattr(flags, name), f"--{name}")
            for name in ("input_fn", "eval_input_fn")
            if flags[name].value
        }
        self._horovod = _users_horovod()

    def plan(self, flags: Flags, ranks: int) -> Job:
        _refuse_what_needs_our_train_op(flags)
        _refuse_own_warm_start(self._thing, flags)
        self._params = _params(self._thing, flags)
        job = Job(
            model_fn_builder=lambda: self._harness_model_fn,
            train=self._input("--input_fn"),
            eval=self._input("--eval_input_fn"),
            graph=GraphTraits(has_own_train_op=True),
        )

        def with_checkpoint(found: CheckpointInfo | None) -> Job:
            if self._horovod:
                self._horovod.init()  # The script's main() did that.
            if not (job.train and flags.do_train):
                return job
            _say_what_it_lacks(flags)
            with side_graph().as_default():
                leading = tf.nest.flatten(self._first_batch()[FEATURES])[0].shape[:1]
            size = (leading.is_fully_defined() and leading.num_elements()) or flags.batch_size
            train = dataclasses.replace(job.train, batch_size=size or 0)
            return dataclasses.replace(job, train=train)

        return dataclasses.replace(job, with_checkpoint=with_checkpoint)

    def serving(self) -> Serving:
        def predict(features: Any) -> Any:
            return self._spec(features, None, estimator.ModeKeys.PREDICT).predictions

        return plain_serving.serving(lambda: self._first_batch()[FEATURES], predict)

    def _first_batch(self) -> dict[str, Any]:
        flag = next(iter(self._input_fns))
        return first_batch(self._call_input_fn(flag, None), flag)

    def _input(self, flag: str) -> Input | None:
        if flag not in self._input_fns:
            return None
        asks_for_rank = "input_context" in inspect.signature(self._input_fns[flag]).parameters
        call = functools.partial(self._call_input_fn, flag)
        data = InputFn(flag, call, asks_for_rank or bool(self._horovod), self._flags.replay_input)
        return Input(data, Schema(()), self._flags.batch_size or 0)

    def _call_input_fn(self, flag: str, context: Any) -> Any:
        mode = estimator.ModeKeys.TRAIN if flag == "--input_fn" else estimator.ModeKeys.EVAL
        context = context or tf.distribute.InputContext()
        return self._call(self._input_fns[flag], flag, mode=mode, input_context=context)

    def _harness_model_fn(self, batch: Any, labels: None, mode: str, params: Any) -> Any:
        build = functools.partial(self._spec, batch[FEATURES], batch.get(LABELS), mode)
        if mode == estimator.ModeKeys.TRAIN:
            return params["context"].train_op.adopt(build)
        known = {variable.op.name for variable in tf.local_variables()}
        spec = build()
        listed = {variable.op.name for variable in tf.get_collection(tf.GraphKeys.METRIC_VARIABLES)}
        for variable in tf.local_variables():
            if variable.op.name not in known | listed:  # Keras's metrics are not listed there.
                tf.add_to_collection(tf.GraphKeys.METRIC_VARIABLES, variable)
        return spec._replace(eval_metric_ops=_scalar_metrics(spec.eval_metric_ops))

    def _spec(self, features: Any, labels: Any, mode: str) -> Any:
        offered = {"features": features, "labels": labels, "mode": mode}
        spec = self._call(self._model_fn, "--model", **offered)
        spec = spec.as_estimator_spec() if hasattr(spec, "as_estimator_spec") else spec
        if not isinstance(spec, estimator.EstimatorSpec):
            raise InputError(f"--model={self._flags.model} must return an EstimatorSpec.")
        return spec

    def _call(self, function: Callable[..., Any], flag: str, **offered: Any) -> Any:
        """As Estimator does, it passes the arguments that the function has names for."""
        offered["params"] = copy.deepcopy(self._params)
        offered["config"] = run_config.for_users_code(Path(self._flags.output_dir).expanduser())
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not (name in offered or is_variadic or parameter.default is not parameter.empty):
                raise InputError(
                    f"{flag}: the function needs '{name}', but is given only {', '.join(offered)}. "
                    "If it builds the real function, name a variable that holds its result."
                )
        return function(**{name: value for name, value in offered.items() if name in parameters})


def _users_horovod() -> Any:
    """Horovod, if it was the user's code that imported it."""
    hvd = sys.modules.get("horovod.tensorflow")
    if hvd is None or "harness.cluster.horovod_backend" not in sys.modules:
        return hvd
    # An earlier job in this process has imported it too.
    for name, module in list(sys.modules.items()):
        is_ours = name.partition(".")[0] in ("harness", "horovod")
        if not is_ours and any(x is hvd for x in getattr(module, "__dict__", {}).values()):
            return hvd
    return None


def _params(thing: Any, flags: Flags) -> Any:
    text = (flags.params or "").strip()
    if hasattr(thing, "model_fn"):
        if text or flags["batch_size"].present:
            raise InputError("an Estimator has its own params. Drop --params and --batch_size.")
        return thing.params
    if text.startswith(("{", "[")):
        params = files.parse_json_object(text, "--params")
    else:
        params = objects.load(text, "--params") if text else {}
        params = params() if inspect.isfunction(params) else params
    if not flags.batch_size:
        return params
    if not isinstance(params, Mapping):
        raise InputError("--batch_size needs --params to be a dictionary. Set it in those.")
    return {**params, "batch_size": flags.batch_size}


def _refuse_what_needs_our_train_op(flags: Flags) -> None:
    given = [name for name in _NEEDS_OUR_TRAIN_OP if flags[name].value]
    given += ["num_accumulation_steps"] * (flags.num_accumulation_steps > 1)
    given += ["amp_dtype=float16"] * (flags.amp_dtype == "float16")
    if given:
        raise InputError(
            f"--{given[0]} changes the train op, and a plain model_fn has its own. Drop the flag, "
            "or make the model a Model (docs/guide/own-models.md)."
        )


def _refuse_own_warm_start(thing: Any, flags: Flags) -> None:
    if (checkpoint := warm_start_checkpoint(thing)) and not flags.init_checkpoint:
        raise InputError(
            f"--model={flags.model} has warm_start_from, which only Estimator's own training "
            f"obeys. Add --init_checkpoint={checkpoint}."
        )


def _say_what_it_lacks(flags: Flags) -> None:
    order = "" if flags.replay_input else "its input begins again (see --replay_input), and "
    log.info(
        "A plain model_fn has its own train op, so it lacks accumulation, float16 loss scaling, "
        "gradient callbacks and checks of its records. When it resumes, %sits random ops draw "
        "anew. A Model has all of those.",
        order,
    )


def _scalar_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    kept = {}
    for name, metric in metrics.items():
        value, update = metric if isinstance(metric, tuple) else (metric.result(), metric.updates)
        value = tf.convert_to_tensor(value)
        if value.dtype != tf.string and value.shape.is_compatible_with([]):
            kept[name] = (value, update)
        else:
            log.warning("the metric %s is not a number, so it is left out.", name)
    return kept
