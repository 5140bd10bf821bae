"""The pretraining bundle: from flags to a job."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from harness.bundle import Description, Found, Input, Job, Model, ModelFn, Serving
from harness.cli.flagset import Flags, FlagSet, require
from harness.cli.run_flags import needs_eval_data
from harness.data.discovery import FilePatterns
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import logs
from harness.models.bert.config import BertConfig
from harness.models.bert.pretrain_flags import Dialect, settle_dialect

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Optimization:
    optimizer: str
    peak_rate: float
    decay_from: float
    power: float
    warmup_steps: int
    total_steps: int


def plan(flags: Flags, ranks: int) -> Job:
    require(flags, "bert_config_file")
    dialect = settle_dialect(flags)
    config = BertConfig.read(flags.bert_config_file)
    length, predictions = flags.max_seq_length, flags.max_predictions_per_seq
    if length > config.max_position_embeddings:
        raise InputError(
            f"--max_seq_length={length} exceeds max_position_embeddings, which is "
            f"{config.max_position_embeddings} in {flags.bert_config_file}. Lower the flag."
        )
    optimization = _optimization(flags, dialect, ranks)
    layout = schema(config, length, predictions)
    train = evaluation = None
    facts: dict[str, Any] = {"dialect": dialect.name}
    if flags.do_train:
        patterns = _patterns(flags, "--do_train", "input_files_dir", "input_file")
        train = Input(patterns, layout, _batch_per_rank(flags, dialect, ranks))
        facts.update(
            optimizer=optimization.optimizer, effective_learning_rate=optimization.peak_rate
        )
    if needs_eval_data(flags):
        patterns = _patterns(flags, "evaluation", "eval_files_dir", "input_file")
        evaluation = Input(patterns, layout, flags.eval_batch_size)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert import pretrain_model

        return pretrain_model.model_fn_builder(config, optimization, flags.manual_fp16)

    return Job(
        config=dataclasses.asdict(config),
        serving={"max_seq_length": length},
        model_fn_builder=model_fn_builder,
        train=train,
        eval=evaluation,
        train_flops_per_example=training_flops(config, length, predictions),
        facts=facts,
        log_style=logs.BertLog(),
    )


def frozen(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.bert.serving import serving

    length = settings.get("max_seq_length")
    checked = BertConfig.checked(config, "the checkpoint's manifest")
    if not isinstance(length, int) or not 0 < length <= checked.max_position_embeddings:
        raise InputError("the checkpoint's manifest has no valid max_seq_length. Restore it.")
    return serving(checked, length, heads=bool(settings.get("heads", True)))


def define_export_flags(flags: FlagSet) -> None:
    flags.group("BERT")
    flags.input_file("bert_config_file", "Default: the run's, or bert_config.json beside it.")
    flags.integer("max_seq_length", None, "Tokens in an input. Default: the run's, or 128.")


def recognise(found: Found | None, flags: Flags) -> Description | None:
    if found is None or "bert/embeddings/word_embeddings" not in found.shapes:
        return None
    beside = Path(found.prefix).with_name("bert_config.json")
    if found.config and not flags.bert_config_file:
        config = BertConfig.checked(found.config, "the checkpoint's manifest")
    elif flags.bert_config_file or beside.exists():
        config = BertConfig.read(flags.bert_config_file or str(beside))
    else:
        raise InputError(
            f"--checkpoint: {found.prefix} is a BERT, but shapes cannot tell its attention heads "
            "or its activation. Give --bert_config_file."
        )
    most = config.max_position_embeddings
    if (flags.max_seq_length or 0) > most:
        raise InputError(f"--max_seq_length exceeds the model's {most} positions. Lower it.")
    length = flags.max_seq_length or found.serving.get("max_seq_length", min(128, most))
    heads = {"cls/predictions/output_bias", "cls/seq_relationship/output_bias"} <= set(found.shapes)
    if not heads:
        log.warning("the checkpoint lacks the pretraining heads, so only its encoder is frozen.")
    return dataclasses.asdict(config), {"max_seq_length": length, "heads": heads}


def training_flops(config: BertConfig, length: int, predictions: int) -> float:
    """Of one sequence's matrix products, forward and backward, with no work left out."""
    hidden = config.hidden_size
    per_token = hidden * (4 * hidden + 2 * config.intermediate_size + 2 * length)
    head = predictions * hidden * (hidden + config.vocab_size)
    return 6.0 * (config.num_hidden_layers * length * per_token + head)


def _patterns(flags: Flags, purpose: str, *names: str) -> FilePatterns:
    for name in names:
        if value := flags[name].value:
            return FilePatterns(f"--{name}", value)
    raise InputError(f"{purpose} needs records. Give --{names[0]} or --{names[1]}.")


def _batch_per_rank(flags: Flags, dialect: Dialect, ranks: int) -> int:
    batch: int = flags.train_batch_size
    if dialect.batch_is_per_rank:
        return batch
    if batch % ranks:
        raise InputError(
            f"--train_batch_size={batch} is the batch of all ranks in the google dialect, and "
            f"cannot be split between {ranks}. Give a multiple of {ranks}."
        )
    return batch // ranks


def _optimization(flags: Flags, dialect: Dialect, ranks: int) -> Optimization:
    warmup, total = flags.num_warmup_steps, flags.num_train_steps
    peak = decay_from = flags.learning_rate * (ranks if dialect.rate_scales_with_ranks else 1)
    if flags.optimizer_type == "adam" and dialect.continuous_decay and flags.do_train:
        if warmup == total:
            raise InputError(
                f"--num_warmup_steps={warmup} equals --num_train_steps, which leaves NVIDIA's "
                "Adam schedule undefined. Shorten the warm-up."
            )
        decay_from = peak / (1 - warmup / total)
    power = 0.5 if flags.optimizer_type == "lamb" else 1.0
    return Optimization(flags.optimizer_type, peak, decay_from, power, warmup, total)


def schema(config: BertConfig, length: int, predictions: int) -> Schema:
    tokens = Bound(length, "--max_seq_length")
    slots = Bound(predictions, "--max_predictions_per_seq")
    words = Bound(config.vocab_size, "vocab_size in --bert_config_file")
    types = Bound(config.type_vocab_size, "type_vocab_size in --bert_config_file")
    return Schema(
        (
            Feature("input_ids", "int64", tokens, words),
            Feature("input_mask", "int64", tokens, Bound(2)),
            Feature("segment_ids", "int64", tokens, types),
            Feature("masked_lm_positions", "int64", slots, tokens),
            Feature("masked_lm_ids", "int64", slots, words),
            Feature("masked_lm_weights", "float", slots),
            Feature("next_sentence_labels", "int64", Bound(1), Bound(2)),
        )
    )


MODEL = Model("bert.pretrain", plan, frozen, recognise, define_export_flags)
