"""The question-answering bundle: from flags to a job."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness import files
from harness.bundle import Description, Found, Input, Job, Model, ModelFn, Scorer, Serving
from harness.cli.flagset import Flags, fill, suggest
from harness.data import tfrecord
from harness.data.discovery import FilePatterns
from harness.data.schema import Bound, Feature, Schema
from harness.errors import InputError
from harness.models.bert import (
    dialects,
    logs,
    published,
    recognising,
    squad_flags,
    squad_questions,
    squad_scores,
    stand_ins,
)
from harness.models.bert.config import AlbertConfig
from harness.models.bert.fine_tuning import FineTuning
from harness.models.bert.squad_answers import Answer, Decoder, Decoding, Peaks
from harness.models.bert.squad_questions import Question
from harness.models.bert.squad_windows import FIRST_ID, Reader, Windowing
from harness.models.bert.text import Text, token_features
from harness.models.bert.tokenization import Tokenizer

log = logging.getLogger(__name__)


def plan(flags: Flags, ranks: int) -> Job:
    squad_flags.settle(flags)
    run = FineTuning.read(flags, ranks, MODEL.name, squad_flags.DEFAULTS)
    if isinstance(run.config, AlbertConfig):
        raise InputError("ALBERT's own SQuAD programs are not supported. Give a BERT.")
    if flags.max_seq_length <= flags.max_query_length + 3:
        raise InputError(
            f"--max_seq_length={flags.max_seq_length} leaves no room for a context after "
            f"--max_query_length={flags.max_query_length} and 3 marks. Change one of them."
        )
    suggest(flags, skip_padding=bool(flags.skip_padding))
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
        windows = tfrecord.count_records(records.value)
        passes = optimization.total_steps * run.global_batch / windows
        log.info(
            "%d questions make %d windows, seen %.2f times each.", len(training), windows, passes
        )
    if asked:
        records = _records(run, reader, asked, "eval", "predict_file")
        scorer = _scorer(asked, reader, decoder, decoding)
        layout = Schema((*tokens, Feature("unique_ids", "int64", Bound(1))))
        predict = Input(records, layout, flags.predict_batch_size, scorer=scorer)

    def model_fn_builder() -> ModelFn:
        from harness.models.bert import squad_model

        return squad_model.model_fn_builder(
            run.config, optimization, flags.skip_padding, flags.manual_fp16
        )

    job = Job(
        config={},
        serving={**vars(windowing), **vars(decoding), "skip_padding": flags.skip_padding},
        model_fn_builder=model_fn_builder,
        train=train,
        eval=None,
        validation=predict,
        predict=predict,
        train_flops_per_example=None,
        log_style=logs.FineTuningLog(),
    )
    return run.job(job, optimization)


def word_pieces(text: Text) -> Tokenizer:
    if not isinstance(text.tokenizer, Tokenizer):
        raise InputError("answers can be traced only through WordPiece tokens. Give --vocab_file.")
    return text.tokenizer


def _questions(flags: Flags, name: str) -> list[Question]:
    path = str(Path(getattr(flags, name)).expanduser())
    return squad_questions.read(
        path, f"--{name}", name == "train_file", flags.version_2_with_negative
    )


def _records(
    run: FineTuning, reader: Reader, questions: Sequence[Question], name: str, flag: str
) -> FilePatterns:
    flags = run.flags
    settings = [flags.doc_stride, flags.max_query_length, len(questions)]
    path = str(Path(getattr(flags, flag)).expanduser())
    return run.features(
        name, f"--{flag}", path, settings, lambda: reader.records(questions, name == "train")
    )


def _scorer(
    asked: Sequence[Question], reader: Reader, decoder: Decoder, decoding: Decoding
) -> Scorer:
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
        return squad_scores.score(said, decoding.version_2_with_negative)

    is_scored = any(question.answers is not None for question in asked)
    return Scorer(rows, conclude, squad_scores.NAMES if is_scored else ())


def _write(directory: Path, answers: Mapping[str, Answer], decoding: Decoding) -> None:
    fields = {"predictions": "text", "nbest_predictions": "candidates"}
    if decoding.version_2_with_negative:
        fields["null_odds"] = "null_odds"
    for name, field in fields.items():
        content = {key: getattr(answer, field) for key, answer in answers.items()}
        files.write_text(directory / f"{name}.json", json.dumps(content, indent=4) + "\n")
    log.info(
        "Wrote the answers to %d questions in %s.", len(answers), directory / "predictions.json"
    )


def frozen(config: Mapping[str, Any], settings: Mapping[str, Any]) -> Serving:
    from harness.models.bert.squad_serving import serving

    return serving(recognising.Stored.read(config, settings))


def recognise(found: Found | None, flags: Flags) -> Description | None:
    is_ours = found and "cls/squad/output_weights" in found.shapes
    return recognising.describe(found, flags) if found and is_ours else None


MODEL: Model = Model(
    "bert.squad",
    plan,
    frozen,
    recognise,
    convert=published.converter("squad"),
    publish=published.publish,
    stand_in=stand_ins.for_answering,
)
