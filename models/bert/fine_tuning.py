"""The flags, step counts and cached TFRecords that BERT's fine-tuning programs share."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoints import hub
from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import (
    EVALUATION_CHANNELS,
    MAX_INTEGER,
    TRAINING_CHANNELS,
    Flags,
    FlagSet,
    copy_flag,
    require,
    set_if_unset,
)
from harness.data import record_cache
from harness.data.discovery import FilePatterns
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint, hf_tokenizer, logs, text
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import GOOGLE, NVIDIA, Dialect, Optimization
from harness.models.bert.text import Text
from harness.spec import Export, GraphTraits, Job, Serving, WarmStart
from harness.storage import files
from harness.training import options, run_flags

log = logging.getLogger(__name__)

ONNX_REMEDY = (
    "run 'python -m harness.freeze --checkpoint=DIRECTORY --format=onnx --output_file=model.onnx'."
)
# Increase this when the same inputs give different features, so that cached files are rebuilt.
_FEATURES_VERSION = 2
# Flags that imply the nvidia dialect, because Google's programs lack them. So does passing both
# --amp and --use_xla, which NVIDIA's scripts always do.
_NVIDIAS_FLAGS = (
    "horovod",
    "herring",
    "use_fp16",
    "use_trt",
    "optimizer_type",
    "eval_script",
    "export_triton",
)


def define_task_flags(flags: FlagSet) -> None:
    """Defines the data and export flags that the classifier and the tagger share."""
    flags.text("data_dir", None, "The directory that holds the data files of --task_name.")
    flags.integer("eval_batch_size", 8, "Sequences in an evaluation batch.")
    flags.output("export_dir", None, "Write a SavedModel to a numbered subdirectory of this path.")
    flags.channel(TRAINING_CHANNELS, "train_file", "data_dir")
    flags.channel(EVALUATION_CHANNELS, "eval_file")
    flags.channel(("test",), "predict_file")


def missing_data(role: str) -> InputError:
    """Returns the error for a job with no data file for `role`: train, eval or predict."""
    return InputError(
        f"there is no {role} data. Pass --{role}_file, or both --task_name and --data_dir."
    )


def define_flags(flags: FlagSet, supported: Iterable[Dialect]) -> None:
    """Defines the flags that all of BERT's fine-tuning programs share.

    `supported` are the values of --dialect, which selects the original program (Google's, NVIDIA's
    or ALBERT's) whose flag meanings and defaults apply.
    """
    flags.group("Model")
    flags.text(
        "model_name",
        None,
        "A Hugging Face model name or folder to start from, in place of --init_checkpoint.",
    )
    from_checkpoint.define_flags(flags)
    text.define_flags(flags)
    flags.integer("max_seq_length", 128, "Tokens in an input, with [CLS] and [SEP].", low=5)
    flags.output("cached_dir", None, "Where tokenized data is kept. Default: OUTPUT_DIR/features.")
    flags.group("Fine-tuning")
    flags.choice(
        "dialect",
        None,
        [dialect.name for dialect in supported],
        "Which original program's flag meanings and defaults apply. Default: albert for an ALBERT "
        "config; nvidia with --horovod, --optimizer_type, --use_fp16, --use_trt, or both "
        "--[no]amp and --[no]use_xla; otherwise google.",
    )
    dialects.define_flags(flags)
    flags.number(
        "num_train_epochs", 3.0, "Passes over the examples, unless --num_train_steps is given."
    )
    flags.number(
        "warmup_proportion",
        0.1,
        "The fraction of training steps used for learning rate warm-up.",
        high=1,
    )
    flags.integer(
        "num_warmup_steps",
        None,
        "The number of warm-up steps. It overrides --warmup_proportion.",
        low=0,
    )
    flags.switch("do_predict", False, "Write the model's predictions for the prediction data.")
    flags.integer("predict_batch_size", 8, "Sequences in a prediction batch.")
    run_flags.define(flags)
    flags.default(max_eval_steps=0, display_loss_steps=10, num_train_steps=None)
    dialects.define_old_spellings(flags)
    flags.alias("epochs", "num_train_epochs")
    flags.switch("use_trt", False, "Ignored. For TensorRT, export the model as ONNX.")


@dataclass(frozen=True)
class FineTuning:
    """The setup that BERT's fine-tuning tasks share. Create it from the flags with `read`.

    Its methods compute batch sizes and step counts, cache tokenized data, and complete the `Job`.

    Attributes:
        flags: The parsed flags, with defaults filled in.
        ranks: The number of Horovod ranks.
        saved: Looks up what was saved with the checkpoints in --output_dir and --init_checkpoint.
        config: The model's architecture.
        dialect: Whose flag conventions apply: those of Google's, NVIDIA's or ALBERT's program.
        text: The vocabulary and tokenizer, or None if the job has none.
    """

    flags: Flags
    ranks: int
    saved: SavedConfig
    config: BertConfig
    dialect: Dialect
    text: Text | None

    @classmethod
    def read(
        cls,
        flags: Flags,
        ranks: int,
        model: str,
        defaults: dict[Dialect, dict[str, Any]],
        usual_case: bool = True,
    ) -> "FineTuning":
        """Validates the flags, finds the model's config and vocabulary, and returns a `FineTuning`.

        Args:
            flags: The parsed flags. Unset ones are changed in place, to values from `defaults` or
                from the checkpoint.
            ranks: The number of Horovod ranks.
            model: The task's name, such as "bert.classify". Flag values are inherited only from a
                checkpoint of the same task.
            defaults: The default flag values for each `Dialect`, which stands for the original
                program (Google's, NVIDIA's or ALBERT's) that the job imitates.
            usual_case: The value of --do_lower_case if no flag, checkpoint or vocabulary implies
                one.
        """
        _forward_model_name(flags)
        if flags.use_trt:
            log.warning("--use_trt is ignored. For TensorRT, %s", ONNX_REMEDY)
        set_if_unset(flags, num_train_steps=1)
        require(flags, "output_dir")
        if not options.is_read_only(flags):
            files.require_local_directory(Path(flags.output_dir).expanduser(), "--output_dir")
        saved = SavedConfig(flags)
        config = from_checkpoint.read_config(flags, saved)
        dialect = dialects.resolve_flags(flags, config, _likely_dialect(flags), defaults)
        options.read(flags)  # Report bad flags before the slow tokenization.
        earlier = next((x for x in saved.manifests() if x.model == model), None)
        # Evaluation and prediction reuse the settings that the model was fine-tuned with. Further
        # training inherits only --skip_padding.
        stored = earlier.serving if earlier else {}
        kept = (x for x in stored if x in flags and (not flags.do_train or x == "skip_padding"))
        set_if_unset(flags, **{name: stored[name] for name in kept})
        from_checkpoint.require_positions(config, flags.max_seq_length)
        if found := Text.resolve(flags, saved, dialect is NVIDIA, usual_case):
            found.require_fit(config)
        return cls(flags, ranks, saved, config, dialect, found)

    def require_text(self) -> Text:
        """Returns the job's vocabulary and tokenizer, or raises `InputError` if it has none."""
        if self.text is None:
            raise text.missing_vocabulary(self.saved.stated(hf_tokenizer.KEY))
        return self.text

    @property
    def roles(self) -> list[str]:
        """The datasets that the job needs, out of "train", "eval" and "predict"."""
        flags = self.flags
        evaluates = run_flags.needs_eval_data(flags)
        wanted = {"train": flags.do_train, "eval": evaluates, "predict": flags.do_predict}
        return [role for role, needed in wanted.items() if needed]

    @property
    def features_version(self) -> int:
        """The format version of the cached training features.

        A resumed run keeps the version it began with, because its saved data position refers to
        that file.
        """
        resumed = self.saved.resumed()
        return int(resumed.serving.get("features_version", 1)) if resumed else _FEATURES_VERSION

    @property
    def batch_size(self) -> int:
        """The training batch size of one rank."""
        return dialects.batch_per_rank(self.flags, self.dialect, self.ranks)

    @property
    def global_batch(self) -> int:
        """The examples in one optimizer step, over all ranks and accumulation steps."""
        return self.batch_size * self.ranks * int(self.flags.num_accumulation_steps)

    def optimization(self, count_examples: Callable[[], int]) -> Optimization:
        """Returns the settings of the optimizer and the learning rate schedule.

        If the job trains and --num_train_steps was not given, this also sets that flag from
        --num_train_epochs. With ALBERT's defaults it does so only if the epochs were given.
        `count_examples` returns the size of the training set, and is called only for that purpose.
        """
        flags = self.flags
        counts_epochs = self.dialect is not dialects.ALBERT or flags["num_train_epochs"].present
        if flags.do_train and not flags["num_train_steps"].present and counts_epochs:
            count, epochs = flags.num_train_examples or count_examples(), flags.num_train_epochs
            steps = count / self.global_batch * epochs
            if not 1 <= steps <= MAX_INTEGER:
                raise InputError(
                    f"--num_train_epochs={epochs:g} over {count} example(s) with a global batch "
                    f"of {self.global_batch} gives {steps:.2g} training steps, but there must be "
                    f"from 1 to {MAX_INTEGER:,}. Change --num_train_epochs or --train_batch_size, "
                    "or pass --num_train_steps."
                )
            flags["num_train_steps"].value = int(steps)
        warmup = flags.num_warmup_steps
        only_proportion = (
            flags["warmup_proportion"].present and not flags["num_warmup_steps"].present
        )
        if warmup is None or only_proportion:
            warmup = int(flags.num_train_steps * flags.warmup_proportion)
        return dialects.optimization(flags, self.dialect, self.ranks, warmup)

    def features(
        self,
        name: str,
        flag: str,
        paths: Sequence[str],
        settings: Any,
        make: Callable[[], Iterable[bytes]],
    ) -> FilePatterns:
        """Converts data files to a cached TFRecord file, unless it exists, and returns that file.

        If --output_dir is writable, the file is also linked as `OUTPUT_DIR/NAME.tf_record`, where
        the original programs wrote it.

        Args:
            name: "train", "eval" or "predict".
            flag: The flag that named the data files, for error messages.
            paths: The data files. Their content is part of the cache key.
            settings: Any other values that affect the records, for the cache key.
            make: Yields the serialized records. It is called only on a cache miss.
        """
        flags, vocabulary = self.flags, self.require_text()
        output_dir = Path(flags.output_dir).expanduser()
        is_read_only = options.is_read_only(flags)
        home = files.cache_directory() if is_read_only else output_dir
        directory = Path(flags.cached_dir or home / "features").expanduser()
        tokens = [vocabulary.stated, vocabulary.nvidia, flags.max_seq_length]
        version = self.features_version if name == "train" else _FEATURES_VERSION
        inputs = [version, *(files.digest(x, flag) for x in paths), tokens, settings]
        where = "--cached_dir" if flags.cached_dir else "--output_dir"
        made = record_cache.cached(directory, where, name, inputs, make)
        if not is_read_only:
            record_cache.show(made, output_dir / f"{name}.tf_record")
        return FilePatterns(flag, str(made))

    def job(
        self, job: Job, optimization: Optimization, served: Callable[..., Serving] | None = None
    ) -> Job:
        """Returns a copy of a task's `job`, completed with what all fine-tuning tasks share.

        That includes the BERT config and vocabulary to save with checkpoints, the log format, any
        SavedModel export, and a check that the starting checkpoint has every encoder layer.

        Args:
            job: The task's own inputs, `model_fn` and settings.
            optimization: The optimizer and schedule, which are only logged here.
            served: Returns the inference graph for --export_dir, given `Job.config` and
                `Job.serving`. It is None if the task lacks that flag.
        """
        if served and self.flags.export_dir:
            directory = Path(self.flags.export_dir).expanduser()
            export = Export("--export_dir", directory, lambda: served(whole.config, whole.serving))
            job = dataclasses.replace(job, export=export)
        logged: dict[str, Any] = {"dialect": self.dialect.name}
        if self.flags.do_train:
            steps = {"steps": optimization.total_steps, "warmup_steps": optimization.warmup_steps}
            logged.update(**optimization.logged, **steps)

        def with_checkpoint(found: CheckpointInfo | None) -> Job:
            from_checkpoint.require_encoder(self.config, self.flags, found)
            own, stored = job.warm_start, from_checkpoint.init_name(self.flags, found)
            names = WarmStart(own.replaceable, lambda name: own.init_name(name) and stored(name))
            return dataclasses.replace(whole, warm_start=names)

        serving = {"max_seq_length": self.flags.max_seq_length, **job.serving}
        serving["features_version"] = self.features_version
        whole = dataclasses.replace(
            job,
            config={
                **dataclasses.asdict(self.config),
                **(self.text.stated if self.text else {}),
                **job.config,
            },
            serving={**serving, "tokenizer": "nvidia"} if self.dialect is NVIDIA else serving,
            logged_settings={**logged, **job.logged_settings},
            log_style=logs.FineTuningLog(),
            assets=self.text.assets if self.text else {},
            with_checkpoint=with_checkpoint,
            graph=GraphTraits(
                3 * self.config.forward_flops(self.flags.max_seq_length),
                original_used_tf32=self.dialect.used_tf32,
            ),
            evaluation=dataclasses.replace(job.evaluation, best_name=self.dialect.best_name),
        )
        return whole


def _forward_model_name(flags: Flags) -> None:
    """Sets --init_checkpoint from --model_name, which is a folder or a Hugging Face name.

    It does nothing without --model_name, and raises `InputError` if both flags are given.
    """
    if not (name := flags.model_name):
        return
    if flags.init_checkpoint:
        raise InputError("--model_name and --init_checkpoint both name the model. Pass only one.")
    if not Path(name).expanduser().exists() and not name.startswith(hub.SCHEME):
        # Old scripts name Google's models without their owner, as in bert-base-uncased.
        flags["model_name"].value = hub.SCHEME + (name if "/" in name else f"google-bert/{name}")
    copy_flag(flags, "model_name", "init_checkpoint")


def _likely_dialect(flags: Flags) -> Dialect:
    is_nvidias = any(name in flags and flags[name].present for name in _NVIDIAS_FLAGS)
    return NVIDIA if is_nvidias or (flags["amp"].present and flags["use_xla"].present) else GOOGLE
