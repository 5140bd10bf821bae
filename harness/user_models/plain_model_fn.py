"""Wraps ordinary Estimator code as a harness `Model`, so that `harness.train` can run it.

The code is an Estimator, or a "plain" `model_fn`, which builds its own train op, with `input_fn`s.
"""

import copy
import dataclasses
import functools
import inspect
import logging
import os
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints import loading, stored_names
from harness.checkpoints.info import CheckpointInfo
from harness.cli import objects
from harness.cli.flagset import MAX_INTEGER, Flags
from harness.compat import (
    estimator,
    is_canned,
    side_graph,
    tf,
    warm_start_settings,
    with_params,
)
from harness.data.input import Input
from harness.data.input_fn import InputFn
from harness.data.input_fn_datasets import as_dataset
from harness.data.input_fn_feed import FEATURES, LABELS, first_batch
from harness.data.python_random import PythonRandom
from harness.data.schema import Schema
from harness.errors import InputError, first_line
from harness.nn.dependencies import ancestors, variables_written_by
from harness.spec import GraphTraits, Job, Model, Serving, WarmStart
from harness.storage import files
from harness.training import run_config, user_savers
from harness.user_models import plain_serving
from harness.user_models.rank_scaling import RankScaling
from harness.user_models.script_hooks import ScriptHooks
from harness.user_models.serving_input import ServingInput

log = logging.getLogger(__name__)

# The key of the job's config that says whether its checkpoints use the names of the model's Saver.
_FOLLOWS_SAVER = "follows_saver"
# The size of the largest metric that is reported, number by number.
_MAX_METRIC_SIZE = 1024
# For each mode, the flag that names a script's hooks. `EstimatorSpec` has a field of the same name.
_HOOKS = {estimator.ModeKeys.TRAIN: "training_hooks", estimator.ModeKeys.EVAL: "evaluation_hooks"}


def as_model(thing: Any, flags: Flags) -> Model:
    """Returns a `Model` that runs `thing`: an Estimator, or a `model_fn` with its own train op.

    `flags` name the user's `input_fn`s, params and serving input function.
    """
    code = _Code(thing, flags)
    return Model("model_fn", code.plan, lambda config, settings: code.serving())


class _Code:
    """Holds a user's Estimator code, and builds from it the `Job` that the harness trains.

    Args:
        thing: The Estimator or `model_fn` that --model names.
        flags: The parsed command line, which names the `input_fn`s and params.
    """

    def __init__(self, thing: Any, flags: Flags) -> None:
        self._thing, self._flags = thing, flags
        self._model_fn = getattr(thing, "model_fn", thing)
        self._input_fns = {
            f"--{name}": objects.load_function(getattr(flags, name), f"--{name}")
            for name in ("input_fn", "eval_input_fn")
            if flags[name].value
        }
        self._hooks = {
            mode: ScriptHooks(flags[name].value, f"--{name}") for mode, name in _HOOKS.items()
        }
        self._seed = getattr(getattr(thing, "config", None), "tf_random_seed", None)
        self._horovod, self._serving_input = _users_horovod(), None
        if flags.serving_input_fn:
            flag = "--serving_input_fn"
            receive = objects.load_function(flags.serving_input_fn, flag)
            self._serving_input = ServingInput(lambda: self._call(receive, flag), self._predict)
        # What the checkpoint holds, in a run that was begun without the names of the model's Saver.
        self._own_names: Collection[str] | None = None
        self._python_random = PythonRandom(flags.model)
        if is_canned(thing) and not hasattr(tf.keras.layers, "DenseFeatures"):
            raise InputError(
                f"--model={flags.model} is a canned estimator, which needs Keras 2, but tf.keras "
                "is Keras 3. Install the extra 'legacy', and have TF_USE_LEGACY_KERAS=1 set when "
                "TensorFlow is imported."
            )

    def plan(self, flags: Flags, ranks: int) -> Job:
        """Returns the `Job` that trains and evaluates the user's `model_fn` on its `input_fn`s.

        It serves as `Model.plan`, and `ranks` is the number of ranks.
        """
        settings, served = warm_start_settings(self._thing), self._serving_input
        self._scaling = RankScaling(flags.scale_by_ranks, ranks)
        if not self._horovod:  # Otherwise a function that makes the params may call `hvd.size()`.
            self._take_params()
        job = Job(
            model_fn_builder=lambda: self._harness_model_fn,
            train=self._input("--input_fn"),
            eval=self._input("--eval_input_fn"),
            graph=GraphTraits(has_own_train_op=True),
            warm_start=WarmStart(otherwise=settings and functools.partial(_warm_start, settings)),
            write_saved_model=served.write if served else None,
            # TensorFlow reduces a seed in the same way.
            seed=None if self._seed is None else int(self._seed) % MAX_INTEGER,
        )

        def with_checkpoint(found: CheckpointInfo | None) -> Job:
            if self._horovod:
                self._horovod.init()  # The user's own main(), which is not run, would do that.
                self._take_params()
            is_resumed = found and found.resumed_step is not None and found.model
            if found and is_resumed and not found.config.get(_FOLLOWS_SAVER):
                self._own_names = found.shapes.keys()
            config = {_FOLLOWS_SAVER: self._own_names is None}
            whole = dataclasses.replace(
                job,
                config=config,
                assets=served.rehearse() if served else {},
                logged_settings={f"scaled_{x}": float(y) for x, y in self._scaling.values.items()},
            )
            if not (job.train and flags.do_train):
                return whole
            with side_graph().as_default():
                leading = tf.nest.flatten(self._first_batch()[FEATURES])[0].shape[:1]
            size = (leading.is_fully_defined() and leading.num_elements()) or flags.batch_size
            train = dataclasses.replace(job.train, batch_size=size or 0)
            return dataclasses.replace(whole, train=train)

        return dataclasses.replace(job, with_checkpoint=with_checkpoint)

    def serving(self) -> Serving:
        """Returns the `Serving` that describes the user's `model_fn` in PREDICT mode, for exports.

        Its inputs have the names, dtypes and shapes of the `input_fn`'s features.
        """
        return plain_serving.serving(lambda: self._first_batch()[FEATURES], self._predict)

    def _take_params(self) -> None:
        with self._scaling.in_flags():
            given, is_from_function = _params(self._thing, self._flags)
        self._params = self._scaling.scaled(given, is_from_function)
        if self._params is not given and hasattr(self._thing, "model_fn"):
            self._model_fn = with_params(self._thing, self._params).model_fn

    def _predict(self, features: Any) -> Any:
        return self._spec(features, None, estimator.ModeKeys.PREDICT)

    def _first_batch(self) -> dict[str, Any]:
        flag = next(iter(self._input_fns))
        return first_batch(self._call_input_fn(flag, None), flag)

    def _input(self, flag: str) -> Input | None:
        if flag not in self._input_fns:
            return None
        call, flags = functools.partial(self._call_input_fn, flag), self._flags
        data = InputFn(
            flag,
            call,
            takes_turns=flags.split_input,
            replays=flags.replay_input,
            is_saved=flags.save_input,
            is_split=flags.split_eval,
            python_random=self._python_random,
        )
        return Input(data, Schema(()), self._flags.batch_size or 0)

    def _call_input_fn(self, flag: str, context: Any) -> Any:
        mode = estimator.ModeKeys.TRAIN if flag == "--input_fn" else estimator.ModeKeys.EVAL
        context = context or tf.distribute.InputContext()
        function = self._input_fns[flag]
        return as_dataset(lambda: self._call(function, flag, mode=mode, input_context=context))

    def _harness_model_fn(self, batch: Any, labels: None, mode: str, params: Any) -> Any:
        if mode == estimator.ModeKeys.TRAIN:
            return params["adopt"](lambda: self._spec(batch[FEATURES], batch.get(LABELS), mode))
        spec = self._evaluation_spec(batch)
        return spec._replace(eval_metric_ops=_scalar_metrics(spec.eval_metric_ops))

    def _evaluation_spec(self, batch: Any) -> Any:
        known = len(tf.local_variables())
        spec = self._spec(batch[FEATURES], batch.get(LABELS), estimator.ModeKeys.EVAL)
        pairs = {
            name: x if isinstance(x, tuple) else (x.result(), x.updates)
            for name, x in spec.eval_metric_ops.items()
        }
        updates = ancestors([tf.group([update for _, update in pairs.values()])])
        listed = {variable.op for variable in tf.get_collection(tf.GraphKeys.METRIC_VARIABLES)}
        for variable in variables_written_by(updates, tf.local_variables()[known:]):
            if variable.op not in listed:  # Keras's metrics are not listed there.
                tf.add_to_collection(tf.GraphKeys.METRIC_VARIABLES, variable)
        return spec._replace(eval_metric_ops=pairs)

    def _spec(self, features: Any, labels: Any, mode: str) -> Any:
        offered = {"features": features, "labels": labels, "mode": mode}
        spec = self._call(self._model_fn, "--model", **offered)
        spec = spec.as_estimator_spec() if hasattr(spec, "as_estimator_spec") else spec
        if not isinstance(spec, estimator.EstimatorSpec):
            raise InputError(
                f"--model={self._flags.model} must return an EstimatorSpec, but returned a "
                f"{type(spec).__name__}."
            )
        if mode in _HOOKS:
            # As in Estimator, the script's hooks come before those of the model.
            given = self._hooks[mode].build(functools.partial(self._call, mode=mode))
            spec = spec._replace(**{_HOOKS[mode]: (*given, *getattr(spec, _HOOKS[mode]))})
        self._follow_saver(spec)
        return spec

    def _follow_saver(self, spec: Any) -> None:
        names = user_savers.names_chosen_by(spec, Path(self._flags.output_dir).expanduser())
        if names is None:
            return
        if self._own_names is None:
            stored_names.choose(names)
        elif spec.mode != estimator.ModeKeys.TRAIN:
            stored_names.choose({key: x for key, x in names.items() if x in self._own_names})

    def _call(self, function: Callable[..., Any], flag: str, **offered: Any) -> Any:
        """Calls a user's `function` with only the arguments that it names, as Estimator does.

        It may name those in `offered`, `params` and `config`. If it requires another, this raises
        `InputError`, whose message names `flag`, the flag by which the user gave the function.
        """
        offered["params"] = copy.deepcopy(self._params)
        # An Estimator's seed gives way to the graph's, which follows --seed and a resumed run.
        seed = tf.get_default_graph().seed
        seed = self._seed if self._seed is None or seed is None else seed
        output_dir = Path(self._flags.output_dir).expanduser()
        offered["config"] = run_config.for_users_code(output_dir, seed)
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not (name in offered or is_variadic or parameter.default is not parameter.empty):
                raise InputError(
                    f"{flag}: the function needs '{name}', but is given only "
                    f"{', '.join(offered)}. Give that argument a default. If the function is a "
                    "builder that returns the real one, store its result in a variable of the "
                    f"module, and name that variable in {flag}."
                )
        with self._scaling.in_flags():
            return function(**{name: x for name, x in offered.items() if name in parameters})


def _users_horovod() -> Any:
    """Returns the module `horovod.tensorflow` if the user's code imported it, else None."""
    hvd = sys.modules.get("horovod.tensorflow")
    if hvd is None or "harness.cluster.horovod_backend" not in sys.modules:
        return hvd
    # An earlier job in this process has imported it too.
    for name, module in list(sys.modules.items()):
        is_ours = name.partition(".")[0] in ("harness", "horovod")
        if not is_ours and any(x is hvd for x in getattr(module, "__dict__", {}).values()):
            return hvd
    return None


def _params(thing: Any, flags: Flags) -> tuple[Any, bool]:
    """Returns the model's `params`, and whether a function of the user's has just made them."""
    text, is_from_function = (flags.params or "").strip(), False
    if hasattr(thing, "model_fn"):
        if text or flags["batch_size"].present:
            raise InputError(
                "--model names an Estimator, which has its own params. Remove --params and "
                "--batch_size, and set those values where the Estimator is created."
            )
        return thing.params, False
    if text.startswith(("{", "[")):
        params: Any = files.parse_json_object(text, "--params")
    else:
        params = objects.load(text, "--params") if text else {}
        is_from_function = inspect.isfunction(params)
        params = params() if is_from_function else params
    if not flags.batch_size:
        return params, is_from_function
    if not isinstance(params, Mapping):
        raise InputError(
            "--batch_size needs --params to be a dictionary, but it is a "
            f"{type(params).__name__}. Remove --batch_size, and set the batch size in that object."
        )
    return {**params, "batch_size": flags.batch_size}, is_from_function


def _warm_start(settings: Any) -> None:
    """Calls `tf.train.warm_start` with an Estimator's `WarmStartSettings`.

    That changes the initializers of the default graph's variables. The checkpoint is verified
    first, and a damaged or unfitting one raises `InputError`.
    """
    flag = "the Estimator's warm_start_from"
    prefix = loading.locate(os.fsdecode(settings.ckpt_to_initialize_from), flag).prefix
    try:
        tf.train.warm_start(str(prefix), *settings[1:])
    except (ValueError, tf.errors.OpError) as error:
        raise InputError(
            f"{flag}: {first_line(error)}. Use a checkpoint of this model, or list fewer "
            "variables in vars_to_warm_start."
        ) from None
    log.info("Warm-starting from %s.", prefix)


def _scalar_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `metrics`, an `eval_metric_ops` dict, in which every value is a scalar.

    An array, such as a confusion matrix, gives one metric for each element, named like `name_0_1`.
    Strings, and arrays that are very large or of unknown shape, are left out with a warning.
    """
    kept = {}
    for name, (value, update) in metrics.items():
        value = tf.convert_to_tensor(value)
        if value.dtype == tf.string:
            log.warning(
                "the metric %s is a string and not a number, so it is left out of the results.",
                name,
            )
        elif value.shape.is_compatible_with([]):
            kept[name] = (value, update)
        elif value.shape.is_fully_defined() and value.shape.num_elements() <= _MAX_METRIC_SIZE:
            places = np.ndindex(*value.shape.as_list())
            for place, number in zip(places, tf.unstack(tf.reshape(value, [-1])), strict=True):
                kept["_".join([name, *map(str, place)])] = (number, update)
        else:
            log.warning(
                "the metric %s has too many elements to report, or an unknown shape, so it is "
                "left out of the results.",
                name,
            )
    return kept
