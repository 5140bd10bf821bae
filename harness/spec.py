"""`Model`, `Job` and `Serving`: what a model gives the harness.

A `Model` turns flags into a `Job`, which the runner trains, and a checkpoint into a `Serving`,
which `freeze` exports. None of it imports TensorFlow until it is called.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from harness.checkpoints.info import CheckpointInfo, ConvertedWeights, HfCheckpoint
from harness.cli.flagset import Flags, FlagSet
from harness.data.input import Input
from harness.errors import InputError
from harness.logs.style import LogStyle

# (features, labels, mode, params) -> EstimatorSpec, with a StepContext in params["context"].
ModelFn = Callable[..., Any]
# A batch of features -> the inputs of an inference graph.
ToInputs = Callable[[Mapping[str, Any]], Mapping[str, Any]]
# (expected outputs, found outputs, whether they should be the same) -> the arrays to compare.
Aligner = Callable[
    [Mapping[str, Any], Mapping[str, Any], bool], tuple[Mapping[str, Any], Mapping[str, Any]]
]
# (`Job.config`, `Job.serving`): what `Model.serving` rebuilds an inference graph from.
Description = tuple[Mapping[str, Any], Mapping[str, Any]]


class Answer(NamedTuple):
    """What `harness.predict` says of one input."""

    line: str
    # The same, for a line of JSON. A summary has none.
    fields: Mapping[str, Any]
    # How many rows of the model's outputs it was made from, as when a text is read in windows.
    rows: int = 1
    # How many of the input's tokens did not fit into the model, and were left out.
    truncated: int = 0


@dataclass(frozen=True)
class Predictor:
    """What lets `harness.predict` run an export on images or text, and put its outputs in words."""

    # Answers for (a function that runs a batch, the flags of `harness.predict`, its operands).
    answer: Callable[[Callable[..., Any], Flags, list[str]], Iterator[Answer]]
    # If each example is a file: those that a name picks, and each one as a batch.
    find: Callable[[str], list[Path]] = lambda place: []
    load: Callable[[Sequence[Path]], Iterator[Mapping[str, Any]]] = lambda paths: iter(())
    # For each of `Serving.assets`, the flag of `harness.predict` that names that file.
    asset_flags: Mapping[str, str] = field(default_factory=dict)
    # Otherwise its operands are the names of files.
    takes_text: bool = False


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
    raise NoInferenceGraph("the Model has no serving function")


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
    """A directory of another job's checkpoints, to be evaluated as they appear."""

    flag: str
    place: str
    # None evaluates the newest, once. Otherwise each new one is, at least this far apart.
    interval_secs: float | None = None
    # How long to wait for a new one. 0 is for ever.
    timeout_secs: float = 0


@dataclass(frozen=True)
class GraphTraits:
    """What the runner must know of a model's graph before it is built."""

    # Of training. It decides whether XLA repays compiling on a CPU; with 0 it never does.
    flops_per_example: float = 0
    # Set if the graph is not tuned by hand, so that Grappler is to optimise it and add the casts.
    wants_rewrites: bool = False
    # Set if the `model_fn` brings its own train op, and builds it through `params["adopt"]`.
    has_own_train_op: bool = False
    # Set if the original ran in one of NVIDIA's containers, where TensorFloat-32 was the default.
    original_used_tf32: bool = False


@dataclass(frozen=True)
class WarmStart:
    """How a model takes its weights from --init_checkpoint."""

    # Weights that start afresh if the checkpoint has them in another shape.
    replaceable: Collection[str] = ()
    # A weight's name in the checkpoint. None leaves it out.
    init_name: Callable[[str], str | None] = lambda name: name
    # For a run with no checkpoint at all. The chief calls it, to change variables' initializers.
    otherwise: Callable[[], None] | None = None


@dataclass(frozen=True)
class Evaluation:
    """A job's evaluations and predictions, besides the final evaluation on `Job.eval`."""

    # What --eval_every_steps reads, if not `Job.eval`.
    validation: Input | None = None
    # False if the last of those would only repeat the final evaluation.
    validates_last_step: bool = True
    # What --do_predict runs the model on. It needs a scorer.
    predict: Input | None = None
    watch: Watch | None = None
    # A second prefix for the best checkpoint, made after the final evaluation.
    best_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of a model, as `Model.plan` makes it from the flags: its `model_fn` and its data."""

    model_fn_builder: Callable[[], ModelFn]
    train: Input | None = None
    eval: Input | None = None
    # Fixed for the life of an output directory.
    config: Mapping[str, Any] = field(default_factory=dict)
    # What else `Model.serving` needs. It may change between starts.
    serving: Mapping[str, Any] = field(default_factory=dict)

    graph: GraphTraits = GraphTraits()
    warm_start: WarmStart = WarmStart()
    evaluation: Evaluation = Evaluation()
    log_style: LogStyle = field(default_factory=LogStyle)
    # Choices made from the flags, for the log and the manifest.
    logged_settings: Mapping[str, Any] = field(default_factory=dict)
    # Set if the job's length is given in epochs. A run that resumes with another number of steps
    # to an epoch then keeps its place in epochs.
    epoch_steps: int | None = None
    export: Export | None = None
    # Writes the SavedModel of a checkpoint's prefix into a new directory, in place of `Serving`'s.
    write_saved_model: Callable[[Path, Path], None] | None = None
    # Small files, such as a vocabulary, to keep beside the checkpoints.
    assets: Mapping[str, bytes] = field(default_factory=dict)
    # Returns the job again once the checkpoint that it starts from is known, or that it has none.
    with_checkpoint: Callable[[CheckpointInfo | None], "Job"] | None = None


@dataclass(frozen=True)
class Model:
    """Everything that the harness knows of one model: its flags, its jobs and its exports."""

    # Manifests store it, so it never changes.
    name: str
    # Checks the flags for a number of ranks. It may change the defaults of shared flags.
    plan: Callable[[Flags, int], Job]
    # Takes `Job.config` and `Job.serving`, as the manifest stored them.
    serving: Callable[[Mapping[str, Any], Mapping[str, Any]], Serving] = _no_serving
    # What `harness.freeze` is to build from a checkpoint, or None if it is not of this model.
    # Given no checkpoint, the model that old exporters froze with random weights answers.
    recognise: Callable[[CheckpointInfo | None, Flags], Description | None] = lambda found, flags: (
        None
    )
    # Each defines a group of the flags that `recognise` reads. Models may share a group.
    export_flags: Sequence[Callable[[FlagSet], None]] = ()
    # Converts published weights, or returns None if they are not of this model.
    convert: Callable[[HfCheckpoint], ConvertedWeights | None] | None = None
    # The reverse: the tensors under their published names, and the other files' content.
    publish: Callable[[ConvertedWeights], tuple[Mapping[str, Any], Mapping[str, bytes]]] | None = (
        None
    )
    # For `harness.benchmark`: sets the flags that `plan` needs to train with no data of the user's.
    # It may write files in the directory.
    use_synthetic_data: Callable[[Flags, Path], None] = lambda flags, directory: None
    # Defines its training flags. Ours define the shared ones too, and `harness.train` adds those.
    define_flags: Callable[[FlagSet], None] = lambda flags: None
