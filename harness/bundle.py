"""What a model hands to the harness. None of it imports TensorFlow until it is called."""

import importlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.cli.flagset import Flags, FlagSet
from harness.data.discovery import FilePatterns
from harness.data.input_fn import InputFn
from harness.data.schema import Schema
from harness.errors import InputError
from harness.reporting.style import LogStyle

if TYPE_CHECKING:  # NumPy would slow every --help.
    from harness.data.arrays import Arrays

# Begins the name that a user's model has in a manifest.
OWN_PREFIX = "own:"

# (features, labels, mode, params) -> EstimatorSpec, with a StepContext in params["context"].
ModelFn = Callable[..., Any]
# (one record's features, a seed for stateless random ops) -> features of fixed shapes.
Decoder = Callable[[Mapping[str, Any], Any], Mapping[str, Any]]
# A batch of features -> the inputs of an inference graph.
ToInputs = Callable[[Mapping[str, Any]], Mapping[str, Any]]
# (expected outputs, found outputs, whether they should be the same) -> the arrays to compare.
Aligner = Callable[
    [Mapping[str, Any], Mapping[str, Any], bool], tuple[Mapping[str, Any], Mapping[str, Any]]
]
# `Job.config` and `Job.serving`.
Description = tuple[Mapping[str, Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Scorer:
    """Results that need every example's `EstimatorSpec.predictions`, and not only sums."""

    # On each rank: a batch's predictions to JSON values.
    rows: Callable[[Mapping[str, Any]], list[Any]]
    # On the chief: all rows, in the data's order, to metrics. It may write files in the directory,
    # which is None during training and in a benchmark.
    conclude: Callable[[list[Any], Path | None], Mapping[str, float]]
    metric_names: Sequence[str] = ()
    # A PNG for (a batch's predictions, a row). TensorBoard shows the chief's first `pictures`.
    draw: Callable[[Mapping[str, Any], int], bytes] | None = None
    pictures: int = 0


@dataclass(frozen=True)
class Input:
    """Records to train or evaluate on. `batch_size` is that of one rank's micro-batch."""

    data: "FilePatterns | Arrays | InputFn"
    schema: Schema
    batch_size: int
    # It runs on several threads. A record on which it fails counts as damaged.
    decode: Decoder | None = None
    scorer: Scorer | None = None
    # Evaluation takes every n-th record.
    eval_stride: int = 1
    # For timing: training sees its first batch again and again.
    repeats_first_batch: bool = False
    # A feature whose sum is a record's work. Training then gives the ranks about equal sums.
    balanced_by: str | None = None


@dataclass(frozen=True)
class Predictor:
    """From what a user has at hand to an export's inputs, and from its outputs to words."""

    # Lines for (a function that runs a batch, the flags of `harness.predict`, its operands).
    answer: Callable[[Callable[..., Any], Flags, list[str]], Iterator[str]]
    # If each example is a file: those that a name picks, and each one as a batch.
    find: Callable[[str], list[Path]] = lambda place: []
    load: Callable[[Sequence[Path]], Iterator[Mapping[str, Any]]] = lambda paths: iter(())
    # For each of `Serving.assets`, the flag of `harness.predict` that names that file.
    asset_flags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Serving:
    """An inference graph. The first dimension of every input and output is the batch."""

    # Valid inputs for (batch size, NumPy generator). They also give names, types and shapes.
    sample: Callable[[int, Any], Mapping[str, Any]]
    # Named outputs for named input tensors. Weights come from `tf.get_variable`.
    build: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    # A SavedModel's key for each of those names that is not its own key.
    signature_keys: Mapping[str, str] = field(default_factory=dict)
    # For each input, the axes besides the batch that may have any size.
    free_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    # For outputs whose order hangs on the last bit of a score: makes two runs' comparable.
    align: Aligner | None = None
    # The output that holds a score for each class, if there is one.
    scores: str | None = None
    # What a caller must do to its data, for the export's manifest.
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    # The records at (flag, place, whether they are to be held out), without augmentation.
    records: Callable[[str, str, bool], tuple[Input, ToInputs]] | None = None
    predictor: Predictor | None = None
    # Those of `Job.assets` that travel with an export, and the file of each, if not the run's.
    assets: Mapping[str, str | None] = field(default_factory=dict)


class NoInferenceGraph(InputError):
    """The model has no `Serving`. The message is a clause that says why."""


def _no_serving(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    raise NoInferenceGraph("the bundle has no serving function")


@dataclass(frozen=True)
class Export:
    """A SavedModel to write when the job ends, in a numbered subdirectory."""

    flag: str
    directory: Path
    serving: Callable[[], Serving]
    # The subdirectory. None means the time, as in Estimator.
    version: int | None = None


@dataclass(frozen=True)
class Watch:
    """Checkpoints to evaluate that are not this job's own. Another job may be writing them."""

    flag: str
    place: str
    # None evaluates the newest, once. Otherwise each new one is, at least this far apart.
    interval_secs: float | None = None
    # How long to wait for a new one. 0 is for ever.
    timeout_secs: float = 0


@dataclass(frozen=True)
class Found:
    """The checkpoint that a job starts from."""

    prefix: str
    shapes: Mapping[str, list[int]]
    # The values of its float scalars.
    scalars: Mapping[str, float]
    # These three are empty if it has no manifest.
    model: str
    config: Mapping[str, Any]
    serving: Mapping[str, Any]
    # The step that the job resumes at. None if it only takes the weights.
    resumed_step: int | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """A model's reading of the flags."""

    # Fixed for the life of an output directory.
    config: Mapping[str, Any] = field(default_factory=dict)
    # What else `Model.serving` needs. It may change between starts.
    serving: Mapping[str, Any] = field(default_factory=dict)
    model_fn_builder: Callable[[], ModelFn]
    train: Input | None = None
    eval: Input | None = None
    # Decides whether XLA repays compiling on a CPU. None if it never does for this model.
    train_flops_per_example: float | None = None
    # Set if the `model_fn` brings its own train op, and passes it to `train_op.adopt`.
    trains_itself: bool = False
    # Set if the graph is not tuned by hand, so that Grappler is to optimise it and add the casts.
    wants_rewrites: bool = False
    # What --eval_every_steps reads, if not `eval`.
    validation: Input | None = None
    # False if the last of those would only repeat the final evaluation.
    validates_last_step: bool = True
    watch: Watch | None = None
    # What --do_predict runs the model on. It needs a scorer.
    predict: Input | None = None
    # Set if the job's length is given in epochs. A run that resumes with another number of steps
    # to an epoch then keeps its place in epochs.
    epoch_steps: int | None = None
    # Choices made from the flags, for the log and the manifest.
    facts: Mapping[str, Any] = field(default_factory=dict)
    log_style: LogStyle = field(default_factory=LogStyle)
    export: Export | None = None
    # Weights that start afresh if --init_checkpoint has them in another shape.
    replaceable: Collection[str] = ()
    # A weight's name in --init_checkpoint. None leaves it out.
    init_name: Callable[[str], str | None] = lambda name: name
    # Small files, such as a vocabulary, to keep beside the checkpoints.
    assets: Mapping[str, bytes] = field(default_factory=dict)
    # A second prefix for the best checkpoint, made after the final evaluation.
    best_name: str | None = None
    # The job once its checkpoint, or the lack of one, has settled what the flags left open.
    adapt: Callable[[Found | None], "Job"] | None = None


@dataclass(frozen=True)
class Published:
    """A model as the Hugging Face hub keeps it."""

    name: str
    # The content of config.json, and that of preprocessor_config.json if there is one.
    config: Mapping[str, Any]
    preprocessor: Mapping[str, Any]
    tensors: Mapping[str, Any]
    # The tokenizer's files, by name.
    files: Mapping[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Imported:
    """Weights under our names, with what `Job.config` and `Job.serving` would hold."""

    config: Mapping[str, Any]
    serving: Mapping[str, Any]
    tensors: Mapping[str, Any]
    assets: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class Model:
    """For our own, `name` is the module under `harness.models` that holds it as `MODEL`."""

    name: str
    # Checks the flags for a number of ranks. It may change the defaults of shared flags.
    plan: Callable[[Flags, int], Job]
    # Takes `Job.config` and `Job.serving`, as the manifest stored them.
    serving: Callable[[Mapping[str, Any], Mapping[str, Any]], Serving] = _no_serving
    # What `harness.freeze` is to build from a checkpoint, or None if it is not of this model.
    # Given no checkpoint, the model that old exporters froze with random weights answers.
    recognise: Callable[[Found | None, Flags], Description | None] = lambda found, flags: None
    define_export_flags: Callable[[FlagSet], None] = lambda flags: None
    # Converts published weights, or returns None if they are not of this model.
    convert: Callable[[Published], Imported | None] | None = None
    # The reverse: the tensors under their published names, and the other files' content.
    publish: Callable[[Imported], tuple[Mapping[str, Any], Mapping[str, bytes]]] | None = None
    # For `harness.benchmark`: sets the flags that `plan` needs to train with no data of the user's.
    # It may write files in the directory.
    stand_in: Callable[[Flags, Path], None] = lambda flags, directory: None
    # For `harness.train`: adds the model's flags to the shared ones.
    define_flags: Callable[[FlagSet], None] = lambda flags: None


def find_model(name: str) -> Model:
    if name.startswith(OWN_PREFIX):
        raise InputError(f"{name} is a user's model, and this program works only on harness's.")
    if re.fullmatch(r"[a-z]\w*(\.[a-z]\w*)*", name):
        try:
            model = getattr(importlib.import_module(f"harness.models.{name}"), "MODEL", None)
        except ModuleNotFoundError:
            model = None
        if isinstance(model, Model):
            return model
    raise InputError(f"this release has no model named {name!r}. Upgrade harness.")
