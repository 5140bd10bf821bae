"""The SQuAD model's inference graph, and how `harness.predict` answers questions with it."""

import logging
from collections.abc import Iterator, Mapping

from harness.compat import Tensor
from harness.errors import InputError
from harness.export.input_files import texts
from harness.models.bert.encoder import Encoder
from harness.models.bert.from_checkpoint import ServingConfig
from harness.models.bert.serving import Request, encoder_outputs, tab_separated, with_head
from harness.models.bert.squad import questions
from harness.models.bert.squad import scores as squad_scores
from harness.models.bert.squad.answers import Decoder, Decoding, Peaks, word_pieces
from harness.models.bert.squad.model_fn import span_logits
from harness.models.bert.squad.questions import Context, Question
from harness.models.bert.squad.windows import Reader, Windowing
from harness.spec import Answer, Serving

log = logging.getLogger(__name__)


def serving(stored: ServingConfig) -> Serving:
    """Returns the `Serving` that builds a SQuAD model's inference graph and answers questions.

    `stored` holds the config, sequence length and decoding settings saved with the checkpoint.
    """
    stated = stored.stated

    def head(inputs: Mapping[str, Tensor], encoder: Encoder) -> dict[str, Tensor]:
        rows, mask = encoder.encode(inputs), inputs["input_mask"]
        extras = encoder_outputs(rows, encoder, stored.length)
        logits = span_logits(rows, mask, encoder, bool(stated.get("skip_padding")))
        return {**extras, **logits} if stated.get("encoder_outputs") else logits

    def answer(request: Request) -> Iterator[Answer]:
        query = stated.get("max_query_length", 64)
        query = query if query + 3 < stored.length else (stored.length - 3) // 2
        reader = Reader(
            request.text, Windowing(stored.length, stated.get("doc_stride", 128), query)
        )
        decoding = Decoding(**{key: stated.get(key, x) for key, x in vars(Decoding()).items()})
        decoder = Decoder(word_pieces(request.text), decoding)
        for operand in request.operands:
            said = []
            for reading in map(reader.read, _questions(operand, request.flags.pair, decoding)):
                outputs = request.outputs(
                    [reader.inputs(reading, window) for window in reading.windows]
                )
                peaks = [
                    Peaks.of(x["start_logits"], x["end_logits"], decoding.n_best_size)
                    for x in outputs
                ]
                found = decoder.answer(reading, peaks)
                said.append((reading.question, found.text))
                share = next(x["probability"] for x in found.candidates if x["text"] == found.text)
                question = " ".join(reading.question.text.split())
                fields = {"question": question, "answer": found.text, "probability": share}
                fields |= {"id": reading.question.id} if reading.question.id else {}
                line = tab_separated(question, found.text, f"{share:.4f}")
                whole = request.text.tokenizer.encode([reading.question.text])[0]
                yield Answer(line, fields, len(reading.windows), len(whole) - len(reading.query))
            if scores := squad_scores.score(said, decoding.version_2_with_negative):
                log.info("%s: F1 %.2f, exact match %.2f.", operand, *scores.values())

    return with_head(stored, head, answer)


def _questions(operand: str, context: str | None, decoding: Decoding) -> list[Question]:
    if operand.lower().endswith(".json"):
        return questions.read(operand, "the questions", False, decoding.version_2_with_negative)
    if not (context and context.strip()):
        raise InputError(
            "a question needs a context passage to take its answer from. Pass the passage as "
            "--pair=TEXT or --pair=FILE.txt."
        )
    passage = Context("\n".join(texts(context)))
    return [Question("", line, passage) for line in texts(operand)]
