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
    """What defines a training program's flags, and what gives its `Model` for their values."""
    if name not in registry.TRAINING_PROGRAMS:
        names = ", ".join(registry.TRAINING_PROGRAMS)
        raise InputError(f"{name!r} is not a training program. Give one of {names}.")
    if name == "train":
        return define_flags, model_of
    return registry.load(name).define_flags, lambda flags: registry.load(name)


def define_flags(flags: FlagSet) -> None:
    flags.group("Model")
    flags.text(
        "model",
        None,
        "MODULE:NAME of a Model, a model_fn or an Estimator, or the name of an installed model.",
    )
    flags.switch("tf1", False, "Make 'import tensorflow' the TF1 API, as harness.legacy does.")
    flags.define_rest = _define_rest


def model_of(flags: Flags) -> Model:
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
    flags.integer("save_summary_steps", 100, "How often the model's own summaries run.", low=0)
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
        raise InputError(f"--model={name}: {taken} is one of harness's. Rename it.") from None
    if name:
        module_flags.adopt(flags)


def _define_plain(flags: FlagSet) -> None:
    flags.group("A plain model_fn")
    flags.text("input_fn", None, "MODULE:NAME of the input_fn for training.")
    flags.text("eval_input_fn", None, "MODULE:NAME of the input_fn for evaluation.")
    flags.text("params", None, "The Estimator's params: a JSON object, or MODULE:NAME.")
    flags.integer("batch_size", None, "Sets params['batch_size'], the batch of one rank.")
    flags.text(
        "serving_input_fn", None, "MODULE:NAME of the serving_input_receiver_fn for exports."
    )
    flags.switch(
        "save_input", True, "Save the input's iterator, and its buffers, with checkpoints."
    )
    flags.switch(
        "replay_input",
        None,
        "On resuming, read the input again up to where training stopped. Default: if its iterator "
        "could not be saved.",
    )
    flags.switch(
        "split_input",
        None,
        "Have the ranks take turns at the training batches. Default: those do that read the same "
        "data.",
    )
    flags.switch(
        "split_eval",
        None,
        "Share out the evaluation's batches among the ranks. Default: if that is sure to give the "
        "same results.",
    )


def _load(flags: Flags) -> Any:
    name = flags.model
    if ":" not in name:
        registered = importlib.metadata.entry_points(group=ENTRY_POINTS, name=name)
        if not registered:
            raise InputError(f"--model: no model named {name!r} is installed. {_choices()}")
        targets = sorted({f"{point.module}:{point.attr}" for point in registered})
        if len(targets) > 1:
            raise InputError(f"--model: {name} may be {' or '.join(targets)}. Give one of those.")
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
            f"--model: {name} is a {type(thing).__name__}. Name a harness.modeling.Model, a "
            "model_fn or an Estimator."
        )
    return thing


def _import_tensorflow(as_tf1: bool) -> None:
    """Before the user's module does, which may need `tf.estimator` as it is imported."""
    process.prepare()
    # Estimator left TensorFlow before Keras 3 came, so its users wrote for Keras 2.
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
    if as_tf1:
        from harness.legacy import activation

        activation.activate()
    from harness.compat import _tf1

    _tf1.restore_estimator()
    module_flags.note_those_of_libraries()


def _choices() -> str:
    installed = importlib.metadata.entry_points(group=ENTRY_POINTS).names
    names = [*sorted(registry.MODELS), *sorted(installed)]
    return f"Give MODULE:NAME, or one of {', '.join(names)}."
