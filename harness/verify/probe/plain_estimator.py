"""Trains with a plain Estimator what a command line of `harness.train` names.

It is the reference for that program: the `main()` that the user's script would have had. It shares
no code with `harness.train`, so that a fault there cannot be on both sides. Its arguments have the
form `--name=value` or `--name`, and it ignores those that only harness has.
"""

import functools
import importlib
import inspect
import json
import os
import sys
from typing import Any, Callable, Dict, List

# The flags of `harness.train` that have two names.
_ALIASES = (("output_dir", "model_dir"), ("num_train_steps", "train_steps"))
_USUAL_STEPS = 100000


def main(arguments: List[str]) -> None:
    """Builds the Estimator that `arguments` describe, and trains it."""
    import tensorflow.compat.v1 as tf
    from absl import flags as absl_flags

    given = dict(x[2:].partition("=")[::2] for x in arguments)
    for names in _ALIASES:
        for value in [x for name, x in given.items() if name in names][-1:]:
            given.update(dict.fromkeys(names, value))
    of_libraries = set(absl_flags.FLAGS)
    thing = _load(given["model"])
    own = set(absl_flags.FLAGS) - of_libraries - {"model"}
    words = arguments + [f"--{x}={given[x]}" for names in _ALIASES for x in names if x in given]
    absl_flags.FLAGS(["plain_estimator"] + [x for x in words if _is_among(x, own)])
    # The default of a module's flag also serves for harness's flag of that name.
    flags: Dict[str, Any] = {name: absl_flags.FLAGS[name].value for name in own}
    flags.update(given)

    input_fn = _load(flags["input_fn"])
    hooks = [_load(x.strip()) for x in flags.get("training_hooks", "").split(",") if x.strip()]
    if "horovod.tensorflow" in sys.modules:
        sys.modules["horovod.tensorflow"].init()
    directory = os.path.expanduser(flags.get("output_dir") or flags.get("model_dir") or "")
    if not directory:
        sys.exit("--output_dir is required.")
    if hasattr(thing, "model_fn"):
        estimator, params = thing, thing.params
    else:
        params = _params(flags)
        takes_params = "params" in inspect.signature(thing).parameters
        estimator = tf.estimator.Estimator(
            thing, directory, params=params if takes_params else None
        )
    config = estimator.config.replace(model_dir=directory)
    if flags.get("seed") is not None:
        config = config.replace(tf_random_seed=int(flags["seed"]))
    # An Estimator that exists already has no public way to change these.
    estimator._model_dir, estimator._config = directory, config
    if flags.get("init_checkpoint"):
        estimator._warm_start_settings = None
    offered = {"params": params, "config": config, "mode": tf.estimator.ModeKeys.TRAIN}
    build = estimator._call_model_fn

    def call_model_fn(*arguments: Any, **keywords: Any) -> Any:
        spec = build(*arguments, **keywords)
        if flags.get("init_checkpoint") and not estimator.latest_checkpoint():
            _warm_start(tf, flags["init_checkpoint"])
        made = [_call(x, offered) if callable(x) else x for x in hooks]
        return spec._replace(training_hooks=tf.nest.flatten(made) + list(spec.training_hooks))

    estimator._call_model_fn = call_model_fn
    for_input = dict(offered, input_context=tf.distribute.InputContext())
    steps = flags.get("num_train_steps") or flags.get("train_steps") or _USUAL_STEPS
    estimator.train(lambda: _call(input_fn, for_input), max_steps=int(steps))


def _load(name: str) -> Any:
    module, _, path = name.partition(":")
    return functools.reduce(getattr, path.split("."), importlib.import_module(module))


def _is_among(word: str, names: Any) -> bool:
    name = word[2:].partition("=")[0]
    return name in names or (name.startswith("no") and name[2:] in names)


def _call(function: Callable[..., Any], offered: Dict[str, Any]) -> Any:
    """Calls `function` with those of the `offered` arguments that it names."""
    named = inspect.signature(function).parameters
    return function(**{name: value for name, value in offered.items() if name in named})


def _params(flags: Dict[str, Any]) -> Any:
    text = (flags.get("params") or "{}").strip()
    params = json.loads(text) if text.startswith("{") else _load(text)
    params = params() if inspect.isfunction(params) else params
    if flags.get("batch_size"):
        return dict(params, batch_size=int(flags["batch_size"]))
    return params


def _warm_start(tf: Any, checkpoint: str) -> None:
    """Initializes the weights and the moving statistics that the checkpoint has."""
    stored = dict(tf.train.list_variables(checkpoint))
    trainable = {x.op.name for x in tf.trainable_variables()}
    by_name: Dict[str, Any] = {}
    for variable in tf.global_variables():
        part = variable._save_slice_info
        name = part.full_name if part else variable.op.name
        is_slot = variable.op.name.rpartition("/")[0] in trainable
        is_weight = variable.op.name in trainable or (variable.shape.ndims and not is_slot)
        if is_weight and name in stored:
            by_name[name] = [*by_name.get(name, ()), variable] if part else variable
    tf.train.init_from_checkpoint(checkpoint, by_name)


if __name__ == "__main__":
    sys.path[0] = os.getcwd()  # As for `python -m harness.train`.
    main(sys.argv[1:])
