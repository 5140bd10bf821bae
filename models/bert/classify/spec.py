"""Defines BERT classification as a `Model`, which turns flags into a training `Job`."""

import dataclasses
import logging
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, set_if_unset
from harness.data import channels
from harness.data.discovery import FilePatterns
from harness.data.formats import tables
from harness.data.input import Input, Scorer
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint, hf_adapter, stored_head, synthetic_data
from harness.models.bert.classify import glue, labelled
from harness.models.bert.classify.flags import DEFAULTS, define_flags
from harness.models.bert.classify.labelled import Columns, LabelledFile
from harness.models.bert.config import BertConfig
from harness.models.bert.dialects import ALBERT, NVIDIA, Dialect
from harness.models.bert.fine_tuning import FineTuning, missing_data
from harness.models.bert.text import token_features
from harness.spec import Description, Evaluation, Job, Model, ModelFn, Serving, WarmStart
from harness.storage import atomic

log = logging.getLogger(__name__)

Data = LabelledFile | FilePatterns


def plan(flags: Flags, ranks: int) -> Job:
    """Validates the flags, caches the data as TFRecords, and returns the classifier's `Job`.

    The job holds the `model_fn` builder and the inputs. `ranks` is the number of Horovod ranks.
    """
    if flags.albert_hub_module_handle:
        raise InputError(
            "--albert_hub_module_handle is not supported, because TF Hub modules cannot be read. "
            "Pass the same release's checkpoint as --init_checkpoint, with --albert_config_file."
        )
    task = _task(flags)
    run = FineTuning.read(flags, ranks, MODEL.name, DEFAULTS)
    _resolve_multi_label(run, task)
    data = {role: _data(flags, task, role) for role in run.roles}
    labels = _in_the_heads_order(_labels(run, task, data.get("train")), run, data)
    records = {role: _records(run, role, found, labels) for role, found in data.items()}
    optimization = run.optimization(lambda: channels.count(records["train"]))
    metrics = _metrics((flags.task_name or "").lower(), labels, run.dialect)
    multi_label = bool(flags.multi_label)
    metrics = ["eval_accuracy", "eval_f1", "eval_loss"] if multi_label else metrics
    work = dialects.balanced_by(flags)

    def read(role: str, batch_size: int) -> Input | None:
        if role not in records:
            return None
        layout = _schema(run.config, flags.max_seq_length, labels, role, multi_label)
        scorer = _results_writer(labels, multi_label) if role == "predict" else None
        return Input(records[role], layout, batch_size, scorer=scorer, balanced_by=work)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert.classify import model_fn

        return model_fn.model_fn_builder(
            run.config, labels, multi_label, metrics, optimization, flags.manual_fp16
        )

    own_columns = {"columns": _columns(flags, True).names}
    job = Job(
        config={"labels": labels, "multi_label": multi_label},
        serving={"task": flags.task_name.lower()} if task else own_columns,
        model_fn_builder=model_fn_builder,
        train=read("train", run.batch_size) if flags.do_train else None,
        eval=read("eval", flags.eval_batch_size),
        evaluation=Evaluation(predict=read("predict", flags.predict_batch_size)),
        warm_start=WarmStart(replaceable=("output_weights", "output_bias")),
    )
    return run.job(job, optimization, serving_fn)


def _task(flags: Flags) -> glue.Task | None:
    own = [x for x in ("text_columns", "label_column", "labels", "regression") if flags[x].value]
    if flags.task_name and own:
        raise InputError(
            f"--task_name already sets the columns and labels, so it conflicts with --{own[0]}. "
            "Remove one of the two flags."
        )
    return glue.find_task(flags.task_name) if flags.task_name else None


def _resolve_multi_label(run: FineTuning, task: glue.Task | None) -> None:
    """Sets --multi_label in `run.flags` if it is unset and the checkpoint was trained with it.

    That applies when the job resumes a run or does not train, but not to a new training run from
    --init_checkpoint. Raises `InputError` if the flag differs from the resumed run's, or is
    combined with regression or with `task`, the GLUE task that --task_name names.
    """
    flags, resumed = run.flags, run.saved.resumed()
    was = bool(resumed.config.get("multi_label") if resumed else run.saved.stated("multi_label"))
    if was and (resumed or not flags.do_train):
        set_if_unset(flags, multi_label=True)
    if resumed and bool(flags.multi_label) != was:
        raise InputError(
            "--multi_label differs from the setting of the run in --output_dir. Keep that run's "
            "setting to resume it, or pass a new --output_dir."
        )
    if flags.multi_label and (task or flags.regression or flags.num_labels == 1):
        raise InputError(
            "--multi_label cannot be combined with --task_name, --regression or --num_labels=1. "
            "Remove --multi_label or the other flag."
        )


def _columns(flags: Flags, is_labelled: bool) -> Columns:
    names = [name.strip() for name in (flags.text_columns or "text").split(",")]
    label = (flags.label_column or "label").strip()
    if len(names) > 2 or not all(names) or label in names:
        raise InputError(
            "--text_columns must be one column name or two comma-separated names, and must not "
            "include --label_column. For example: --text_columns=question,answer."
        )
    return Columns((*names, label) if is_labelled else tuple(names), is_labelled)


def _data(flags: Flags, task: glue.Task | None, role: str) -> Data:
    flag, path = f"--{role}_file", flags[f"{role}_file"].value
    if path and not tables.is_table(path):
        return FilePatterns(flag, path)
    layout = getattr(task, role) if task else _columns(flags, role != "predict")
    if layout is None:
        raise InputError(f"the task {flags.task_name} has no test file. Remove --do_predict.")
    if not path and task and isinstance(layout, glue.Layout) and flags.data_dir:
        flag, path = "--data_dir", task.path(flags.data_dir, layout)
    if not path:
        raise missing_data(role)
    table = tables.Table(str(Path(path).expanduser()), flag, keeps_empty_rows=role == "predict")
    return LabelledFile(table, layout, bool(flags.multi_label))


def _labels(run: FineTuning, task: glue.Task | None, train: Data | None) -> list[str]:
    flags = run.flags
    if sum(bool(flags[name].value) for name in ("labels", "num_labels", "regression")) > 1:
        raise InputError("--labels, --num_labels and --regression conflict. Pass only one of them.")
    if task:
        return list(task.labels)
    if flags.regression or flags.num_labels == 1:
        return []
    if flags.labels:
        listed = [label.strip() for label in flags.labels.split(",")]
        labelled.require_distinct(listed)
        return listed
    if flags.num_labels:
        return list(map(str, range(flags.num_labels)))
    if isinstance(train, LabelledFile) and not run.saved.resumed():
        found = train.labels(may_be_lists=flags.multi_label is None)
        log.info("The %d classes are %s.", len(found), textwrap.shorten(", ".join(found), 200))
        return found
    if not isinstance(stated := run.saved.stated("labels"), list):
        raise InputError(
            "the classes are unknown, because neither a training table nor a checkpoint supplies "
            "them. Pass --labels, --num_labels or --task_name."
        )
    return list(map(str, stated))


def _in_the_heads_order(labels: list[str], run: FineTuning, data: Mapping[str, Data]) -> list[str]:
    """Returns the class names `labels` in the checkpoint's order, if it has the same classes.

    The rows of the output layer are restored by index, so each class must keep its index. If the
    order must change but --labels or ready-made TFRecords have fixed it, this raises `InputError`.

    Args:
        labels: The job's class names.
        run: The job's flags and the settings saved with its checkpoint.
        data: The job's text files or TFRecords, under "train", "eval" and "predict".
    """
    stated = run.saved.stated("labels")
    ordered = labelled.reordered(labels, stated) if isinstance(stated, list) else labels
    if ordered == labels:
        return labels
    if run.flags.labels or any(isinstance(found, FilePatterns) for found in data.values()):
        raise InputError(
            f"the checkpoint's classes are in the order {','.join(ordered)}, but this job has "
            "them in another order. Pass --labels in the checkpoint's order. Any TFRecords must "
            "number the classes in that order too."
        )
    log.warning(
        "the classes are reordered to match the checkpoint's output layer: %s.",
        ", ".join(ordered[:20]),
    )
    return ordered


def _records(run: FineTuning, role: str, data: Data, labels: Sequence[str]) -> FilePatterns:
    if isinstance(data, FilePatterns):
        return data
    text, table = run.require_text(), data.table
    settings = [dataclasses.asdict(data.layout), Path(table.path).suffix.lower(), labels]
    settings += ["multi_label"] * data.multi_label
    length = run.flags.max_seq_length
    return run.features(
        role, table.flag, [table.path], settings, lambda: data.records(labels, text, length)
    )


def _schema(
    config: BertConfig, length: int, labels: Sequence[str], role: str, multi_label: bool
) -> Schema:
    one = Bound(1)
    # Records made for a TPU end with padding examples, whose is_real_example is 0.
    features = [
        *token_features(config, length),
        Feature("is_real_example", "int64", one, Bound(2), default=1),
    ]
    if role != "predict" and multi_label:
        features.append(Feature("label_ids", "int64", Bound(len(labels)), Bound(2)))
    elif role != "predict":
        classes = Bound(len(labels), "the number of labels") if labels else None
        features.append(Feature("label_ids", "int64" if labels else "float", one, classes))
    return Schema(tuple(features))


def _metrics(task: str, labels: Sequence[str], dialect: Dialect) -> list[str]:
    if not labels:
        return ["eval_loss", "MSE", "pearson"]
    names = ["eval_accuracy", "eval_loss"]
    is_own_and_binary = not task and len(labels) == 2
    if is_own_and_binary or task == "qqp" or (task == "mrpc" and dialect is NVIDIA):
        names.append("eval_f1")
    if is_own_and_binary or task == "cola":
        names.append("matthew_corr" if dialect is ALBERT else "MCC")
    return names


def _results_writer(labels: Sequence[str], multi_label: bool) -> Scorer:
    """Returns a `Scorer` that computes no metrics, and only writes the results of --do_predict.

    `test_results.tsv` gets each example's probabilities, and `submit_results.tsv` its predicted
    class, or classes if `multi_label`. `labels` are the class names. If there are none, the task is
    regression and both files get the score.
    """

    def answer(row: Sequence[float]) -> Any:
        if multi_label:
            return ",".join(label for label, share in zip(labels, row, strict=True) if share > 0.5)
        return labels[int(np.argmax(row))] if labels else np.float32(row[0])

    def rows(predictions: Mapping[str, Any]) -> list[Any]:
        return list(predictions["scores"][predictions["is_real"] > 0].tolist())

    def conclude(found: list[Any], directory: Path | None) -> dict[str, float]:
        if directory:
            texts = [[str(np.float32(x)) for x in row] for row in found]
            atomic.write_text(
                directory / "test_results.tsv", "".join("\t".join(x) + "\n" for x in texts)
            )
            answers = map(answer, found)
            lines = "".join(f"{n}\t{' '.join(str(x).split())}\n" for n, x in enumerate(answers))
            atomic.write_text(directory / "submit_results.tsv", f"index\tprediction\n{lines}")
        return {}

    return Scorer(rows, conclude)


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that describes the classifier's inference graph, for exports.

    `config` and `settings` are the dicts that were saved with the checkpoint: the architecture and
    class names, and inference settings such as `max_seq_length`.
    """
    from harness.models.bert.classify.serving import serving

    return serving(from_checkpoint.ServingConfig.read(config, settings))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Returns the two arguments of `serving_fn` if the checkpoint `found` is a BERT classifier's.

    Otherwise it returns None. Exporters call it to identify a checkpoint's model. `flags` can
    supply what was not saved with the checkpoint, such as the config file and the class names.
    """
    if found is None or len(found.shapes.get("output_weights", ())) != 2:
        return None
    head = None if found.model else stored_head.kind(found, flags)
    if not (found.model or head in (stored_head.CLASSIFIER, stored_head.MULTI_LABEL)):
        return None
    if described := from_checkpoint.describe(found, flags):
        stated, count = described[0], found.shapes["output_weights"][0]
        stated.setdefault("multi_label", head == stored_head.MULTI_LABEL)
        is_regression = count == 1 and not stated["multi_label"]
        names = from_checkpoint.row_names(flags, count, stated.get("labels"))
        stated["labels"] = [] if is_regression else names
    return described


MODEL: Model = Model(
    "bert.classify",
    plan,
    serving_fn,
    recognise,
    define_flags=define_flags,
    export_flags=(from_checkpoint.define_export_flags,),
    convert=hf_adapter.converter("classifier"),
    publish=hf_adapter.publish,
    use_synthetic_data=synthetic_data.for_classifying,
)
