"""The pretraining bundle: from flags to a job."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from harness.bundle import Description, Found, Input, Job, Model, ModelFn, Serving
from harness.checkpoints.heritage import Heritage
from harness.cli.flagset import Flags
from harness.cli.run_flags import needs_eval_data
from harness.data.discovery import FilePatterns
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import dialects, logs, published, recognising, stand_ins, starting
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain_flags import settle_dialect
from harness.models.bert.text import Text, token_features

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    heritage = Heritage(flags)
    config = starting.read_config(flags, heritage)
    dialect = settle_dialect(flags, config)
    length, predictions = flags.max_seq_length, flags.max_predictions_per_seq
    starting.require_positions(config, length)
    optimization = dialects.optimization(flags, dialect, ranks, flags.num_warmup_steps)
    optimization = dataclasses.replace(
        optimization,
        power=optimization.power if flags.poly_power is None else flags.poly_power,
        first_step=flags.start_warmup_step,
    )
    layout = schema(config, length, predictions)
    train = evaluation = None
    facts: dict[str, Any] = {"dialect": dialect.name}
    if flags.do_train:
        patterns = _patterns(flags, "--do_train", "input_files_dir", "input_file")
        batch = dialects.batch_per_rank(flags, dialect, ranks)
        train = Input(patterns, layout, batch, balanced_by=dialects.balanced_by(flags))
        facts.update(optimization.facts)
    if needs_eval_data(flags):
        patterns = _patterns(flags, "evaluation", "eval_files_dir", "input_file")
        evaluation = Input(patterns, layout, flags.eval_batch_size)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert import pretrain_model

        return pretrain_model.model_fn_builder(config, optimization, flags.manual_fp16)

    def adapt(found: Found | None) -> Job:
        step = (found and found.resumed_step) or 0
        if flags.do_train and step < flags.start_warmup_step:
            raise InputError(
                f"--start_warmup_step={flags.start_warmup_step} lies after step {step}, where this "
                "run starts, so the rate would be negative. Lower it."
            )
        return dataclasses.replace(job, init_name=starting.init_name(flags, found))

    # Records hold ids, so a vocabulary is only passed on to whatever starts from this run.
    text = Text.inherited(heritage)
    job = Job(
        config={**dataclasses.asdict(config), **(text.stated if text else {})},
        serving={"max_seq_length": length},
        model_fn_builder=model_fn_builder,
        train=train,
        eval=evaluation,
        train_flops_per_example=training_flops(config, length, predictions),
        facts=facts,
        log_style=logs.BertLog(),
        assets=text.assets if text else {},
        best_name=dialect.best_name,
        adapt=adapt,
    )
    return job


def frozen(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.bert.pretrain_serving import serving

    return serving(recognising.Stored.read(config, settings))


def recognise(found: Found | None, flags: Flags) -> Description | None:
    if found is None or not (described := recognising.describe(found, flags)):
        return None
    heads = {"cls/predictions/output_bias", "cls/seq_relationship/output_bias"} <= set(found.shapes)
    if not heads:
        log.warning("the checkpoint lacks the pretraining heads, so only its encoder is exported.")
    return described[0], {**described[1], "heads": heads}


def training_flops(config: BertConfig, length: int, predictions: int) -> float:
    """Of one sequence's matrix products, forward and backward, with no work left out."""
    head = predictions * config.embedding_width * (config.hidden_size + config.vocab_size)
    return 3 * (config.forward_flops(length) + 2.0 * head)


def _patterns(flags: Flags, purpose: str, *names: str) -> FilePatterns:
    for name in names:
        if value := flags[name].value:
            return FilePatterns(f"--{name}", value)
    raise InputError(f"{purpose} needs records. Give --{names[0]} or --{names[1]}.")


def schema(config: BertConfig, length: int, predictions: int) -> Schema:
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


MODEL = Model(
    "bert.pretrain",
    plan,
    frozen,
    recognise,
    recognising.define_flags,
    published.converter("pretraining"),
    published.publish,
    stand_in=stand_ins.for_pretraining,
)
