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
    """The result that `harness.predict` prints for one input.

    Attributes:
        line: The result as a line of text.
        fields: The same result for JSON output. It is empty for a summary line.
        rows: How many rows of the model's outputs it was made from, as when a long text is read in
            windows.
        truncated: How many of the input's tokens did not fit into the model, and were left out.
    """

    line: str
    fields: Mapping[str, Any]
    rows: int = 1
    truncated: int = 0


@dataclass(frozen=True)
class Predictor:
    """Tells `harness.predict` how to run an export on images or text, and to describe its outputs.

    Attributes:
        answer: Yields an `Answer` for each input, given a function that runs the exported model on
            one batch, the flags of `harness.predict`, and that program's positional arguments.
        find: If each example is a file, returns the files that a path or pattern names.
        load: Yields each of those files as a batch of inputs.
        asset_flags: For each of `Serving.assets`, the flag of `harness.predict` that names that
            file.
        takes_text: Whether the positional arguments are text, and not the names of files.
    """

    answer: Callable[[Callable[..., Any], Flags, list[str]], Iterator[Answer]]
    find: Callable[[str], list[Path]] = lambda place: []
    load: Callable[[Sequence[Path]], Iterator[Mapping[str, Any]]] = lambda paths: iter(())
    asset_flags: Mapping[str, str] = field(default_factory=dict)
    takes_text: bool = False


@dataclass(frozen=True)
class Serving:
    """Describes a model's inference graph, for `harness.freeze` and for SavedModel exports.

    The first dimension of every input and output is the batch.

    Attributes:
        sample: Returns valid inputs as named NumPy arrays, given a batch size and a NumPy random
            generator. They also define the inputs' names, dtypes and shapes.
        build: Returns the named output tensors, given the named input tensors. It must get its
            weights from `tf.get_variable`.
        signature_keys: Maps an input's or output's name to its key in a SavedModel's signature,
            where the two differ.
        free_axes: For each input, the axes besides the batch that may have any size.
        align: Makes the outputs of two runs comparable, if rounding can change their order, as with
            detections that are sorted by score.
        scores: The name of the output that holds a score for each class, if there is one.
        preprocessing: What a caller must do to its data, to be recorded in the export's manifest.
        records: Opens real examples, without augmentation, on which to calibrate or check an
            export. It takes a data flag's name, its value, and whether the held-out records are
            wanted. It returns the `Input`, and a function that turns that input's features into
            this graph's inputs.
        predictor: Lets `harness.predict` run the export on images or text.
        assets: The `Job.assets` to copy into an export. Each maps to the file to use, or to None
            for the run's own copy.
    """

    sample: Callable[[int, Any], Mapping[str, Any]]
    build: Callable[[Mapping[str, Any]], Mapping[str, Any]]
    signature_keys: Mapping[str, str] = field(default_factory=dict)
    free_axes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    align: Aligner | None = None
    scores: str | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    records: Callable[[str, str, bool], tuple[Input, ToInputs]] | None = None
    predictor: Predictor | None = None
    assets: Mapping[str, str | None] = field(default_factory=dict)


class NoInferenceGraph(InputError):
    """Raised when no inference graph can be built for a model, so that it cannot be exported.

    The message is a clause that gives the reason, and can follow "because".
    """


def _no_serving(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    raise NoInferenceGraph("the Model has no serving function")


@dataclass(frozen=True)
class Export:
    """Describes a SavedModel to write when the job ends, in a numbered subdirectory.

    Attributes:
        flag: The flag that asked for it, for messages.
        directory: The directory that holds the numbered versions.
        serving: Returns the inference graph to export.
        version: The number of the subdirectory. None means the current time, as in Estimator.
    """

    flag: str
    directory: Path
    serving: Callable[[], Serving]
    version: int | None = None


@dataclass(frozen=True)
class Watch:
    """Describes a directory of another job's checkpoints, to be evaluated as they appear.

    Attributes:
        flag: The flag that names the directory, for messages.
        place: The directory's path.
        interval_secs: The least time between two evaluations. With None, only the newest checkpoint
            is evaluated, once.
        timeout_secs: How long to wait for a new checkpoint. 0 means without limit.
    """

    flag: str
    place: str
    interval_secs: float | None = None
    timeout_secs: float = 0


@dataclass(frozen=True)
class GraphTraits:
    """What a model declares about its graph, so that training can be set up before that is built.

    Attributes:
        flops_per_example: The FLOPs of training on one example, which decide whether XLA is worth
            its compile time on a CPU. With 0 it never is.
        wants_rewrites: Whether Grappler is to optimize the graph and insert mixed-precision casts,
            because the model is not tuned by hand.
        has_own_train_op: Whether the `model_fn` is ordinary Estimator code that makes its own train
            op, and does not call `TrainOp.minimize`. In training, a function that builds that model
            must be passed to `params["adopt"]`, which adds gradient accumulation and the
            all-reduce.
        original_used_tf32: Whether the program that the model was ported from ran in one of
            NVIDIA's containers, where TensorFloat-32 was the default. If so, it is the default here
            too.
    """

    flops_per_example: float = 0
    wants_rewrites: bool = False
    has_own_train_op: bool = False
    original_used_tf32: bool = False


@dataclass(frozen=True)
class WarmStart:
    """How a model takes its weights from --init_checkpoint.

    Attributes:
        replaceable: The names of the weights that are initialized anew if the checkpoint has them
            in another shape.
        init_name: Maps a weight's name to its name in the checkpoint, or to None not to load it.
        otherwise: Called on the chief if the run has no checkpoint at all. It may change the
            variables' initializers.
    """

    replaceable: Collection[str] = ()
    init_name: Callable[[str], str | None] = lambda name: name
    otherwise: Callable[[], None] | None = None


@dataclass(frozen=True)
class Evaluation:
    """A job's evaluations and predictions, besides the final evaluation on `Job.eval`.

    Attributes:
        validation: The input that --eval_every_steps reads, if not `Job.eval`.
        validates_last_step: Whether --eval_every_steps also evaluates the last step. Set it to
            False if that would only repeat the final evaluation.
        predict: The input that --do_predict runs the model on. It needs an `Input.scorer`, which
            receives the predictions.
        watch: Another job's checkpoints, to evaluate in place of this job's own.
        best_name: A second checkpoint prefix, given to the best checkpoint after the final
            evaluation.
    """

    validation: Input | None = None
    validates_last_step: bool = True
    predict: Input | None = None
    watch: Watch | None = None
    best_name: str | None = None


@dataclass(frozen=True, kw_only=True)
class Job:
    """One run of a model: its `model_fn` and its data.

    `Model.plan` makes it from the flags.

    Attributes:
        model_fn_builder: Returns the `model_fn`. That takes (features, labels, mode, params), finds
            a `StepContext` in `params["context"]`, and returns an `EstimatorSpec`.
        train: The training data, if any.
        eval: The evaluation data, if any.
        config: A JSON object that describes the architecture, for `Model.serving`. A run cannot be
            resumed with a different one.
        serving: A JSON object with whatever else `Model.serving` needs. Unlike `config`, it may
            change when a run is resumed.
        graph: What the runner must know of the graph before it is built.
        warm_start: How weights are taken from --init_checkpoint.
        evaluation: Evaluations and predictions besides the final one on `eval`.
        log_style: The format of the model's log lines.
        logged_settings: Values derived from the flags, to record in the log and the manifest.
        epoch_steps: The steps in an epoch, if the job's length is given in epochs. A run that
            resumes with another value then keeps its position in epochs.
        seed: The seed of a new run without --seed. With None, it is chosen at random.
        export: A SavedModel to write when the job ends.
        write_saved_model: Writes that SavedModel in place of `Export.serving`, given a checkpoint's
            prefix and a new directory.
        assets: The contents of small files to keep beside the checkpoints, such as a vocabulary, by
            file name.
        with_checkpoint: Returns the job to run in place of this one, once the run's starting
            checkpoint is known. Its argument describes that checkpoint, and is None if there is
            none.
    """

    model_fn_builder: Callable[[], ModelFn]
    train: Input | None = None
    eval: Input | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    serving: Mapping[str, Any] = field(default_factory=dict)

    graph: GraphTraits = GraphTraits()
    warm_start: WarmStart = WarmStart()
    evaluation: Evaluation = Evaluation()
    log_style: LogStyle = field(default_factory=LogStyle)
    logged_settings: Mapping[str, Any] = field(default_factory=dict)
    epoch_steps: int | None = None
    seed: int | None = None
    export: Export | None = None
    write_saved_model: Callable[[Path, Path], None] | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)
    with_checkpoint: Callable[[CheckpointInfo | None], "Job"] | None = None


@dataclass(frozen=True)
class Model:
    """Describes a model to the harness: its flags, how it trains, and how it is exported.

    A user's model needs only `name`, `plan`, and optionally `serving` and `define_flags`.

    Attributes:
        name: The model's name. Manifests store it, so it must not change.
        plan: Checks the flags and returns the `Job`, given the flags and the number of ranks. It
            may change the defaults of shared flags.
        serving: Returns the inference graph, given `Job.config` and `Job.serving` as the manifest
            stored them.
        recognise: Tells `harness.freeze` whether a checkpoint is of this model, given the
            checkpoint and the flags. It returns the two arguments for `serving`, or None for
            another model's checkpoint. For --random_weights the checkpoint is None. Only the model
            that the original export scripts froze with random weights then returns the arguments.
        export_flags: Functions that each define a group of the flags that `recognise` reads. Models
            may share a group.
        convert: Converts a Hugging Face checkpoint to this model's weights, or returns None if it
            is of another model.
        publish: The reverse of `convert`. It returns the tensors under their Hugging Face names,
            and the contents of the other files.
        use_synthetic_data: Sets the flags with which `plan` trains on generated data, for
            `harness.benchmark`. It may write files in the directory that it is given.
        define_flags: Defines the model's training flags. For a user's model, `harness.train` adds
            the shared flags, while built-in models define those here too.
    """

    name: str
    plan: Callable[[Flags, int], Job]
    serving: Callable[[Mapping[str, Any], Mapping[str, Any]], Serving] = _no_serving
    recognise: Callable[[CheckpointInfo | None, Flags], Description | None] = lambda found, flags: (
        None
    )
    export_flags: Sequence[Callable[[FlagSet], None]] = ()
    convert: Callable[[HfCheckpoint], ConvertedWeights | None] | None = None
    publish: Callable[[ConvertedWeights], tuple[Mapping[str, Any], Mapping[str, bytes]]] | None = (
        None
    )
    use_synthetic_data: Callable[[Flags, Path], None] = lambda flags, directory: None
    define_flags: Callable[[FlagSet], None] = lambda flags: None
