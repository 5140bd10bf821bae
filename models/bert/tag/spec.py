"""Defines BERT tagging as a `Model`, which turns flags into a training `Job`."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, set_if_unset
from harness.data import channels
from harness.data.discovery import FilePatterns
from harness.data.formats.tables import Table
from harness.data.input import Input
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint, hf_adapter, stored_head, synthetic_data
from harness.models.bert.fine_tuning import FineTuning, missing_data
from harness.models.bert.tag import nvidia, records, tag_sets
from harness.models.bert.tag.config import Head
from harness.models.bert.tag.flags import DEFAULTS, define_flags
from harness.models.bert.tag.sentences import Sentence, TaggedFile
from harness.spec import Description, Evaluation, Job, Model, ModelFn, Serving, WarmStart

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    """Validates the flags, caches the sentences as TFRecords, and returns the tagger's `Job`.

    The job holds the `model_fn` builder and the inputs. `ranks` is the number of Horovod ranks.
    """
    if task := nvidia.find_task(flags.task_name) if flags.task_name else None:
        set_if_unset(flags, dialect=dialects.NVIDIA.name)
    run = FineTuning.read(flags, ranks, MODEL.name, DEFAULTS, usual_case=not task)
    # Mark the flag as given, so that the albert dialect also counts epochs.
    flags["num_train_epochs"].parse(flags.num_train_epochs)
    files = {role: _files(flags, task, role) for role in run.roles}
    sentences = {role: _sentences(found, task, role) for role, found in files.items()}
    head, is_inherited = _head(run, task, sentences.get("train"))
    made: dict[str, FilePatterns] = {}

    def read(role: str, batch_size: int) -> Input | None:
        if role not in files:
            return None
        own = tag_sets.named(sentences[role], head.tags, must_be_known=role == "train")
        text, length, first = run.require_text(), flags.max_seq_length, files[role][0]
        paths = [each.table.path for each in files[role]]
        suffix = Path(paths[0]).suffix.lower()
        settings = [head.stated, flags.task_name, first.words_name, first.tags_name, suffix]
        made[role] = run.features(
            role,
            first.table.flag,
            paths,
            settings,
            lambda: records.records(own, head, text, length),
        )
        scorer = None if role == "train" else records.scorer(own, head, role)
        layout, work = records.schema(run.config, length, head), dialects.balanced_by(flags)
        return Input(made[role], layout, batch_size, scorer=scorer, balanced_by=work)

    train = read("train", run.batch_size) if flags.do_train else None
    optimization = run.optimization(lambda: channels.count(made["train"]))

    def model_fn_builder() -> ModelFn:
        from harness.models.bert.tag import model_fn

        return model_fn.model_fn_builder(run.config, head, optimization, flags.manual_fp16)

    new = () if is_inherited else head.weights
    job = Job(
        config=head.stated,
        model_fn_builder=model_fn_builder,
        train=train,
        eval=read("eval", flags.eval_batch_size),
        evaluation=Evaluation(predict=read("predict", flags.predict_batch_size)),
        warm_start=WarmStart(head.weights, lambda name: None if name in new else name),
    )
    return run.job(job, optimization, serving_fn)


def _files(flags: Flags, task: nvidia.Task | None, role: str) -> list[TaggedFile]:
    flag, paths = f"--{role}_file", [flags[f"{role}_file"].value or ""]
    if not paths[0] and task and flags.data_dir:
        flag, paths = "--data_dir", [Path(flags.data_dir, name) for name in task.files[role]]
    if not paths[0]:
        raise missing_data(role)
    tables = (Table(str(Path(path).expanduser()), flag) for path in paths)
    return [TaggedFile(table, flags.text_columns, flags.label_column) for table in tables]


def _sentences(files: Sequence[TaggedFile], task: nvidia.Task | None, role: str) -> list[Sentence]:
    found = [sentence for each in files for sentence in each.sentences()]
    if role != "predict":
        tag_sets.require_tags(found)
    return [piece for x in found for piece in task.pieces(x)] if task else found


def _head(
    run: FineTuning, task: nvidia.Task | None, train: Sequence[Sentence] | None
) -> tuple[Head, bool]:
    """Chooses the tagger's labels, and returns a `Head` and whether to warm-start its weights.

    The labels come from `task`, --labels, the training data or the checkpoint. The output layer is
    restored by row index, so the second result is False if the checkpoint records other tags or
    another order. A job that does not train raises `InputError` in that case.

    Args:
        run: The job's flags and the settings saved with its checkpoint.
        task: The built-in task that --task_name names, if any.
        train: The training sentences, if any.
    """
    flags, stored = run.flags, None
    if run.saved.stated("tags"):
        stored = Head.read({x: run.saved.stated(x) for x in ("tags", "labels_every_position")})
    if task and flags.labels:
        raise InputError("--task_name already sets the tags. Remove either it or --labels.")
    if task:
        head = Head(task.rows, is_nvidias=True)
    elif flags.labels:
        head = Head([tag.strip() for tag in flags.labels.split(",")])
        if not (all(head.rows) and 1 < len(set(head.rows)) == len(head.rows)):
            raise InputError(
                "--labels must list two or more different tags, such as O,B-PER,I-PER."
            )
    elif train and not (stored and run.saved.resumed()):
        head = Head(tag_sets.found_in(train))
        head = stored if stored and set(head.rows) <= set(stored.tags) else head
        log.info("The %d tags are %s.", len(head.tags), ", ".join(head.tags[:40]))
    elif stored:
        head = stored
    else:
        raise InputError(
            "the tags are unknown, because there is no training data and no checkpoint that "
            "stores them. Pass --labels, or train a model first with --do_train."
        )
    if stored and stored != head and not flags.do_train:
        raise InputError(
            f"the checkpoint's tags are {','.join(stored.tags)}, but --labels or --task_name "
            "gives other tags or another order. Remove that flag to use the checkpoint's tags."
        )
    return head, stored in (None, head)


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that describes the tagger's inference graph, for exports.

    `config` and `settings` are the dicts that were saved with the checkpoint: the architecture and
    tags, and inference settings such as `max_seq_length`.
    """
    from harness.models.bert.tag.serving import serving

    return serving(from_checkpoint.ServingConfig.read(config, settings))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Returns the two arguments of `serving_fn` if the checkpoint `found` is a BERT tagger's.

    Otherwise it returns None. Exporters call it to identify a checkpoint's model. `flags` can
    supply what was not saved with the checkpoint, such as the config file and the tags' names.
    """
    if found is None or not (found.model or stored_head.kind(found, flags) == stored_head.TAGGER):
        return None
    if described := from_checkpoint.describe(found, flags):
        stated, is_ours = described[0], "cls/tags/output_weights" in found.shapes
        stated.setdefault("labels_every_position", not is_ours)
        shape = found.shapes.get("cls/tags/output_weights" if is_ours else "output_weights", [0])
        stated["tags"] = from_checkpoint.row_names(flags, shape[0], stated.get("tags"))
    return described


MODEL: Model = Model(
    "bert.tag",
    plan,
    serving_fn,
    recognise,
    define_flags=define_flags,
    export_flags=(from_checkpoint.define_export_flags,),
    convert=hf_adapter.converter("tagger"),
    publish=hf_adapter.publish,
    use_synthetic_data=synthetic_data.for_tagging,
)
