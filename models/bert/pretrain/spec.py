"""Defines BERT pretraining as a `Model`, which turns flags into a training `Job`."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.checkpoints.saved_config import SavedConfig
from harness.cli.flagset import Flags
from harness.data.discovery import FilePatterns
from harness.data.input import Input
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint, hf_adapter, logs, synthetic_data
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain.flags import define_flags, resolve_dialect
from harness.models.bert.text import Text, token_features
from harness.spec import (
    Description,
    Evaluation,
    GraphTraits,
    Job,
    Model,
    ModelFn,
    Serving,
    WarmStart,
)
from harness.training.run_flags import needs_eval_data

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    """Validates the flags, and returns the pretraining job for `ranks` Horovod ranks."""
    saved = SavedConfig(flags)
    config = from_checkpoint.read_config(flags, saved)
    dialect = resolve_dialect(flags, config)
    length, predictions = flags.max_seq_length, flags.max_predictions_per_seq
    from_checkpoint.require_positions(config, length)
    optimization = dialects.optimization(flags, dialect, ranks, flags.num_warmup_steps)
    optimization = dataclasses.replace(
        optimization,
        power=optimization.power if flags.poly_power is None else flags.poly_power,
        first_step=flags.start_warmup_step,
    )
    layout = schema(config, length, predictions)
    train = evaluation = None
    logged: dict[str, Any] = {"dialect": dialect.name}
    if flags.do_train:
        patterns = _patterns(flags, "--do_train", "input_files_dir", "input_file")
        batch = dialects.batch_per_rank(flags, dialect, ranks)
        train = Input(patterns, layout, batch, balanced_by=dialects.balanced_by(flags))
        logged.update(optimization.logged)
    if needs_eval_data(flags):
        patterns = _patterns(flags, "evaluation", "eval_files_dir", "input_file")
        evaluation = Input(patterns, layout, flags.eval_batch_size)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert.pretrain import model_fn

        return model_fn.model_fn_builder(config, optimization, flags.manual_fp16)

    def with_checkpoint(found: CheckpointInfo | None) -> Job:
        step = (found and found.resumed_step) or 0
        if flags.do_train and step < flags.start_warmup_step:
            raise InputError(
                f"--start_warmup_step={flags.start_warmup_step} is after step {step}, where this "
                "run begins, so the learning rate would be negative. Set --start_warmup_step to "
                f"at most {step}."
            )
        return dataclasses.replace(
            job, warm_start=WarmStart(init_name=from_checkpoint.init_name(flags, found))
        )

    # Pretraining reads token ids. The vocabulary is saved only for later jobs that start from this
    # run.
    text = Text.inherited(saved)
    job = Job(
        config={**dataclasses.asdict(config), **(text.stated if text else {})},
        serving={"max_seq_length": length},
        model_fn_builder=model_fn_builder,
        train=train,
        eval=evaluation,
        logged_settings=logged,
        log_style=logs.BertLog(),
        assets=text.assets if text else {},
        with_checkpoint=with_checkpoint,
        graph=GraphTraits(
            training_flops(config, length, predictions), original_used_tf32=dialect.used_tf32
        ),
        evaluation=Evaluation(best_name=dialect.best_name),
    )
    return job


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that describes a pretrained BERT's inference graph, for exports.

    `config` and `settings` are the dicts that were saved with the checkpoint: the architecture, and
    inference settings such as `max_seq_length`.
    """
    from harness.models.bert.pretrain.serving import serving

    return serving(from_checkpoint.ServingConfig.read(config, settings))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Returns the two arguments of `serving_fn` if the checkpoint `found` is of a BERT, else None.

    Exporters call it to identify a checkpoint's model. If the checkpoint lacks the pretraining
    heads, the result describes only the encoder. `flags` can supply what was not saved with the
    checkpoint, such as the config file.
    """
    if found is None or not (described := from_checkpoint.describe(found, flags)):
        return None
    heads = {"cls/predictions/output_bias", "cls/seq_relationship/output_bias"} <= set(found.shapes)
    if not (heads or described[1].get("pooling")):
        log.info("The checkpoint lacks the pretraining heads, so only its encoder is exported.")
    return described[0], {**described[1], "heads": heads}


def training_flops(config: BertConfig, length: int, predictions: int) -> float:
    """Returns the matmul FLOPs of one sequence's forward and backward pass, padding included.

    The sequence has `length` tokens, of which `predictions` are masked and predicted.
    """
    head = predictions * config.embedding_width * (config.hidden_size + config.vocab_size)
    return 3 * (config.forward_flops(length) + 2.0 * head)


def _patterns(flags: Flags, purpose: str, *names: str) -> FilePatterns:
    for name in names:
        if value := flags[name].value:
            return FilePatterns(f"--{name}", value)
    raise InputError(
        f"{purpose} needs TFRecord files, but none were given. Pass --{names[0]} or --{names[1]}."
    )


def schema(config: BertConfig, length: int, predictions: int) -> Schema:
    """Returns the `Schema` of a pretraining TFRecord: its features, their lengths and their limits.

    `length` is --max_seq_length, and `predictions` is --max_predictions_per_seq.
    """
    ids, *others = token_features(config, length)
    slots = Bound(predictions, "--max_predictions_per_seq")
    return Schema(
        (
            ids,
            *others,
            Feature("masked_lm_positions", "int64", slots, ids.length),
            Feature("masked_lm_ids", "int64", slots, ids.below),
            Feature("masked_lm_weights", "float", slots),
            Feature("next_sentence_labels", "int64", Bound(1), Bound(2)),
        )
    )


MODEL: Model = Model(
    "bert.pretrain",
    plan,
    serving_fn,
    recognise,
    define_flags=define_flags,
    export_flags=(from_checkpoint.define_export_flags,),
    convert=hf_adapter.converter("pretraining"),
    publish=hf_adapter.publish,
    use_synthetic_data=synthetic_data.for_pretraining,
)
