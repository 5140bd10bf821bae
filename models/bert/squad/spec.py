"""Defines BERT question answering as a `Model`, which turns flags into a training `Job`."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.checkpoints.info import CheckpointInfo
from harness.cli.flagset import Flags, fill, set_if_unset
from harness.data import channels
from harness.data.discovery import FilePatterns
from harness.data.input import Input, Scorer
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import dialects, from_checkpoint, hf_adapter, synthetic_data
from harness.models.bert.config import AlbertConfig
from harness.models.bert.fine_tuning import FineTuning
from harness.models.bert.squad import flags as squad_flags
from harness.models.bert.squad import questions, scores
from harness.models.bert.squad.answers import Answer, Decoder, Decoding, Peaks, word_pieces
from harness.models.bert.squad.questions import Question
from harness.models.bert.squad.windows import FIRST_ID, Reader, Windowing
from harness.models.bert.text import token_features
from harness.spec import Description, Evaluation, Job, Model, ModelFn, Serving
from harness.storage import atomic

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    """Validates the flags, converts the questions to cached TFRecords, and returns the SQuAD `Job`.

    The job holds the `model_fn` builder and the inputs. `ranks` is the number of Horovod ranks.
    """
    squad_flags.resolve_flags(flags)
    run = FineTuning.read(flags, ranks, MODEL.name, squad_flags.DEFAULTS)
    if isinstance(run.config, AlbertConfig):
        raise InputError(
            "harness.bert_squad supports only BERT, and the model is an ALBERT. Pass a BERT "
            "config and checkpoint."
        )
    if flags.max_seq_length <= flags.max_query_length + 3:
        raise InputError(
            f"--max_seq_length={flags.max_seq_length} leaves no room for the context after "
            f"--max_query_length={flags.max_query_length} and 3 special tokens. Raise "
            "--max_seq_length, or lower --max_query_length."
        )
    set_if_unset(flags, skip_padding=bool(flags.skip_padding))
    # A resumed run keeps its setting. One whose manifest lacks it skipped misplaced answers.
    if resumed := run.saved.resumed():
        skips = resumed.serving.get("skip_misplaced_answers", True)
        set_if_unset(flags, skip_misplaced_answers=skips)
    windowing, decoding = fill(Windowing, flags), fill(Decoding, flags)
    reader = Reader(run.require_text(), windowing)
    decoder = Decoder(word_pieces(reader.text), decoding)
    # Both files are checked before either is converted.
    training = _questions(flags, "train_file") if flags.do_train else []
    asked = _questions(flags, "predict_file") if flags.do_predict or flags.eval_every_steps else []
    if flags.num_eval_iterations:
        asked = asked[: flags.num_eval_iterations * flags.predict_batch_size]
    optimization = run.optimization(lambda: len(training))
    train = predict = None
    tokens = token_features(run.config, flags.max_seq_length)
    if training:
        records = _records(run, reader, training, "train", "train_file")
        ends = (
            Feature(f"{x}_positions", "int64", Bound(1), tokens[0].length) for x in ("start", "end")
        )
        work = dialects.balanced_by(flags)
        train = Input(records, Schema((*tokens, *ends)), run.batch_size, balanced_by=work)
        windows = channels.count(records)
        passes = optimization.total_steps * run.global_batch / windows
        log.info(
            "The %d questions give %d context windows. Training sees each window %.2f times.",
            len(training),
            windows,
            passes,
        )
    if asked:
        records = _records(run, reader, asked, "eval", "predict_file")
        scorer = _scorer(asked, reader, decoder, decoding)
        layout = Schema((*tokens, Feature("unique_ids", "int64", Bound(1))))
        predict = Input(records, layout, flags.predict_batch_size, scorer=scorer)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert.squad import model_fn

        return model_fn.model_fn_builder(
            run.config, optimization, flags.skip_padding, flags.manual_fp16
        )

    job = Job(
        serving={
            **vars(windowing),
            **vars(decoding),
            "skip_padding": flags.skip_padding,
            "skip_misplaced_answers": flags.skip_misplaced_answers,
        },
        model_fn_builder=model_fn_builder,
        train=train,
        evaluation=Evaluation(validation=predict, predict=predict),
    )
    return run.job(job, optimization)


def _questions(flags: Flags, name: str) -> list[Question]:
    path = str(Path(getattr(flags, name)).expanduser())
    return questions.read(
        path,
        f"--{name}",
        name == "train_file",
        flags.version_2_with_negative,
        flags.skip_misplaced_answers,
    )


def _records(
    run: FineTuning, reader: Reader, questions: Sequence[Question], name: str, flag: str
) -> FilePatterns:
    settings = [run.flags.doc_stride, run.flags.max_query_length, len(questions)]
    path = str(Path(getattr(run.flags, flag)).expanduser())
    return run.features(
        name, f"--{flag}", [path], settings, lambda: reader.records(questions, name == "train")
    )


def _scorer(
    asked: Sequence[Question], reader: Reader, decoder: Decoder, decoding: Decoding
) -> Scorer:
    """Returns the `Scorer` that turns logits into answers, and computes F1 and exact match.

    If the scorer is given a directory, it also writes `predictions.json` and its companions there.

    Args:
        asked: The questions, in the order of their records.
        reader: Tokenizes each question again, to find the context windows of its records.
        decoder: Chooses a question's answer from the logits of its windows.
        decoding: The flags that control that choice.
    """

    def rows(predictions: Mapping[str, Any]) -> list[Any]:
        columns = (predictions[key] for key in ("unique_ids", "start_logits", "end_logits"))
        return [
            [int(key), Peaks.of(starts, ends, decoding.n_best_size)]
            for key, starts, ends in zip(*columns, strict=True)
        ]

    def conclude(found: list[Any], directory: Path | None) -> dict[str, float]:
        peaks, next_id = {key: Peaks(*row) for key, row in found}, FIRST_ID
        answered: list[tuple[Question, Answer]] = []
        for reading in map(reader.read, asked):
            ids = range(next_id, next_id := next_id + len(reading.windows))
            if all(key in peaks for key in ids):  # --max_eval_steps may have cut the pass short.
                answered.append(
                    (reading.question, decoder.answer(reading, [peaks[x] for x in ids]))
                )
        if directory:
            _write(directory, {question.id: answer for question, answer in answered}, decoding)
        said = [(question, answer.text) for question, answer in answered]
        return scores.score(said, decoding.version_2_with_negative)

    is_scored = any(question.answers is not None for question in asked)
    return Scorer(rows, conclude, scores.NAMES if is_scored else ())


def _write(directory: Path, answers: Mapping[str, Answer], decoding: Decoding) -> None:
    fields = {"predictions": "text", "nbest_predictions": "candidates"}
    if decoding.version_2_with_negative:
        fields["null_odds"] = "null_odds"
    for name, field in fields.items():
        content = {key: getattr(answer, field) for key, answer in answers.items()}
        atomic.write_text(directory / f"{name}.json", json.dumps(content, indent=4) + "\n")
    log.info(
        "Wrote the answers to %d questions in %s.", len(answers), directory / "predictions.json"
    )


def serving_fn(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    """Returns the `Serving` that describes the SQuAD model's inference graph, for exports.

    `config` and `settings` are the dicts that were saved with the checkpoint: the architecture, and
    inference settings such as `max_seq_length` and `doc_stride`.
    """
    from harness.models.bert.squad.serving import serving

    return serving(from_checkpoint.ServingConfig.read(config, settings))


def recognise(found: CheckpointInfo | None, flags: Flags) -> Description | None:
    """Returns the two arguments of `serving_fn` if the checkpoint `found` has a SQuAD output layer.

    Otherwise it returns None. Exporters call it to identify a checkpoint's model. `flags` can
    supply what was not saved with the checkpoint, such as the config file.
    """
    is_ours = found and "cls/squad/output_weights" in found.shapes
    return from_checkpoint.describe(found, flags) if found and is_ours else None


MODEL: Model = Model(
    "bert.squad",
    plan,
    serving_fn,
    recognise,
    define_flags=squad_flags.define_flags,
    export_flags=(from_checkpoint.define_export_flags,),
    convert=hf_adapter.converter("squad"),
    publish=hf_adapter.publish,
    use_synthetic_data=synthetic_data.for_answering,
)
