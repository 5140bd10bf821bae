"""Loads the model that --model names, and defines the flags that come with it."""

import importlib.metadata
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from absl import flags as absl_flags

from harness import registry
from harness.cli import objects
from harness.cli.flagset import EVALUATION_CHANNELS, TRAINING_CHANNELS, Flags, FlagSet
from harness.errors import InputError
from harness.host import launchers, process
from harness.spec import Model
from harness.training import run_flags
from harness.user_models import module_flags, user_errors

ENTRY_POINTS = "harness.models"


def training_program(name: str) -> tuple[Callable[[FlagSet], None], Callable[[Flags], Model]]:
    """Returns two functions for the training program `name`, such as "bert_pretrain" or "train".

    The first defines the program's flags in a `FlagSet`, and the second returns its `Model`, given
    the parsed flags. An unknown name raises `InputError`.
    """
    if name not in registry.TRAINING_PROGRAMS:
        names = ", ".join(registry.TRAINING_PROGRAMS)
        raise InputError(f"{name!r} is not a training program. Give one of {names}.")
    if name == "train":
        return define_flags, model_of
    return registry.load(name).define_flags, lambda flags: registry.load(name)


def define_flags(flags: FlagSet) -> None:
    """Defines --model and --tf1, the first flags of `harness.train`.

    The other flags depend on the model, so it registers a function that defines them once these two
    are parsed.
    """
    flags.group("Model")
    flags.text(
        "model",
        None,
        "What to train: MODULE:NAME of a Model, a model_fn or an Estimator, or the name of an "
        "installed model.",
    )
    flags.switch(
        "tf1",
        False,
        "Make 'import tensorflow' give the TF1 API in the model's code, as harness.legacy does.",
    )
    flags.define_rest = _define_rest


def model_of(flags: Flags) -> Model:
    """Returns the `Model` that --model names. A `model_fn` or an Estimator is wrapped as one."""
    if not flags.model:
        raise InputError(f"--model is required. {_choices()}")
    if flags.model in registry.MODELS:
        return registry.load(flags.model)
    thing = _load(flags)
    from harness.user_models import completion, plain_model_fn

    return completion.completed(
        thing if isinstance(thing, Model) else plain_model_fn.as_model(thing, flags)
    )


def _define_rest(flags: FlagSet) -> None:
    if (name := flags.values.model) in registry.MODELS:
        registry.load(name).define_flags(flags)
        return
    thing = _load(flags.values) if name else None
    run_flags.define(flags)
    flags.alias("model_dir", "output_dir")
    flags.alias("train_steps", "num_train_steps")
    flags.alias("eval_steps", "max_eval_steps")
    flags.default(max_eval_steps=0)
    flags.group("Exports and summaries")
    flags.output("export_dir", None, "Write a SavedModel here when the job ends.")
    flags.integer(
        "save_summary_steps",
        100,
        "Write the model's own TensorBoard summaries every this many steps.",
        low=0,
    )
    try:
        if isinstance(thing, Model):
            flags.group(f"Flags of {name}")
            with user_errors.explained(flags.values):
                thing.define_flags(flags)
            for channels, flag in (
                (TRAINING_CHANNELS, "train_files"),
                (EVALUATION_CHANNELS, "eval_files"),
            ):
                if flag in flags.values:
                    flags.channel(channels, flag)
        else:
            _define_plain(flags)
    except absl_flags.DuplicateFlagError as error:
        taken = str(error).partition(" is defined twice")[0]
        raise InputError(
            f"--model={name}: {taken} is already one of harness's flags. Give the model's flag "
            "another name."
        ) from None
    if name:
        module_flags.adopt(flags)


def _define_plain(flags: FlagSet) -> None:
    flags.group("A plain model_fn")
    flags.text("input_fn", None, "MODULE:NAME of the input_fn for training.")
    flags.text("eval_input_fn", None, "MODULE:NAME of the input_fn for evaluation.")
    flags.text("params", None, "The Estimator's params: a JSON object, or MODULE:NAME.")
    flags.integer(
        "batch_size",
        None,
        "The batch size of one rank. It is passed to the model as params['batch_size'].",
    )
    flags.text(
        "serving_input_fn", None, "MODULE:NAME of the serving_input_receiver_fn for exports."
    )
    for name, method in (("training", "train"), ("evaluation", "evaluate")):
        flags.text(
            f"{name}_hooks",
            None,
            f"The SessionRunHooks that the script passes to Estimator.{method}: comma-separated "
            "MODULE:NAME of hooks, lists of hooks, or functions that return either.",
        )
    flags.text(
        "scale_by_ranks",
        None,
        "Comma-separated names of params, or of the module's flags, to multiply by the number of "
        "ranks, as a Horovod script does with its learning rate.",
    )
    flags.switch(
        "save_input",
        True,
        "Save the state of the input_fn's iterator, including its buffers, with each checkpoint, "
        "so that a resumed run continues with the same batches.",
    )
    flags.switch(
        "replay_input",
        None,
        "When resuming, read and discard the batches that were already trained on. Default: only "
        "if the input's iterator could not be saved.",
    )
    flags.switch(
        "split_input",
        None,
        "Divide the input_fn's batches among the ranks, which take them in turn. Default: only "
        "among ranks whose input_fn reads the same data.",
    )
    flags.switch(
        "split_eval",
        None,
        "Divide the evaluation batches among the ranks. Default: only if that is sure to give the "
        "same results as evaluating on one rank.",
    )


def _load(flags: Flags) -> Any:
    """Imports and returns the `Model`, `model_fn` or Estimator that --model names."""
    name = flags.model
    if ":" not in name:
        registered = importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)
        if not registered:
            raise InputError(f"--model: no model named {name!r} is installed. {_choices()}")
        targets = sorted({f"{point.module}:{point.attr}" for point in registered})
        if len(targets) > 1:
            raise InputError(
                f"--model: several installed packages register the name {name}, so it may be "
                f"{' or '.join(targets)}. Pass one of those to --model."
            )
        name = targets[0]
    _import_tensorflow(flags.tf1)
    user_errors.count_as_users(name.partition(":")[0])
    if name.partition(":")[0] not in sys.modules:
        from harness.data import python_random

        python_random.note_states_before_import(flags.model)
    with user_errors.explained(flags), launchers.tf_config_hidden():
        thing = objects.load(name, "--model")
    if not (isinstance(thing, Model) or callable(getattr(thing, "model_fn", thing))):
        raise InputError(
            f"--model: {name} is a {type(thing).__name__}, which cannot be trained. Name a "
            "harness.modeling.Model, a model_fn or an Estimator."
        )
    return thing


def _import_tensorflow(as_tf1: bool) -> None:
    """Imports TensorFlow and restores `tf.estimator`, before the user's module is imported.

    Later TensorFlow releases have removed `tf.estimator`, which that module may use as it loads. If
    `as_tf1` is true, `import tensorflow` gives the TF1 API from now on.
    """
    process.prepare()
    # Estimator left TensorFlow before Keras 3 came, so its users wrote for Keras 2.
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    if as_tf1:
        from harness.legacy import activation

        activation.activate()
    from harness.legacy.tf1 import api

    api.restore_estimator()
    module_flags.note_those_of_libraries()


def _choices() -> str:
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    names = [*sorted(registry.MODELS), *sorted(installed)]
    return f"Give MODULE:NAME, or one of {', '.join(names)}."
