"""Reads SQuAD's JSON files."""

import bisect
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass

from harness.data.formats.json_nodes import Node
from harness.errors import InputError

log = logging.getLogger(__name__)

MAX_BYTES = 512 << 20
_WORD = re.compile("[^ \t\r\n\u202f]+")


class Context:
    """The paragraph that a SQuAD question is about, split into words at whitespace."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.words: list[str] = _WORD.findall(text)

    def words_at(self, first_character: int, answer: str) -> tuple[int, int] | None:
        """Returns the indices in `self.words` of the first and last word of the text `answer`.

        `first_character` is the answer's character offset in the paragraph, SQuAD's `answer_start`.
        Returns None if the words at that offset do not contain `answer`.
        """
        last_character = first_character + len(answer) - 1
        if not (answer.strip() and first_character >= 0 and last_character < len(self.text)):
            return None
        starts = [word.start() for word in _WORD.finditer(self.text)]
        first, last = (bisect.bisect(starts, x) - 1 for x in (first_character, last_character))
        found = " ".join(self.words[max(first, 0) : last + 1])
        return (max(first, 0), last) if " ".join(answer.split()) in found else None


@dataclass(frozen=True)
class Question:
    """One SQuAD question, with its context paragraph and any reference answers."""

    id: str
    text: str
    context: Context
    # None if the file has none to score against. Empty if the context holds no answer.
    answers: list[str] | None = None
    # For training: the indices of the answer's first and last word.
    span: tuple[int, int] | None = None


def read(
    path: str, flag: str, for_training: bool, allows_none: bool, skips_misplaced: bool = False
) -> list[Question]:
    """Reads and validates a SQuAD JSON file, and returns its questions.

    Args:
        path: The file.
        flag: The flag that named the file, for error messages.
        for_training: Whether each answerable question needs exactly one answer, located in its
            context.
        allows_none: Whether questions may be unanswerable, as in SQuAD 2.0.
        skips_misplaced: Whether to drop a question whose answer is not at its `answer_start`,
            instead of searching the context for it.
    """
    questions: dict[str, Question] = {}
    misplaced, moved = [], 0
    for entry, context in _entries(Node.read(path, flag, MAX_BYTES)):
        key = str(entry.get("id", str, int))
        if key in questions:
            raise entry.error(f"the id {key[:60]!r} is used twice. Give each question a unique id.")
        text, answers = entry.get("question", str), entry.children("answers", optional=True)
        is_impossible = entry.get("is_impossible", bool, optional=True)
        if is_impossible and not allows_none:
            raise entry.error(
                'the question is marked "is_impossible", which only SQuAD 2.0 allows. Add '
                "--version_2_with_negative."
            )
        texts = [] if is_impossible else [answer.get("text", str) for answer in answers]
        span = None
        if for_training and not is_impossible:
            if len(answers) != 1:
                raise entry.error(
                    f"a training question needs one answer, but {key[:60]!r} has {len(answers)}. "
                    'Give it exactly one, or mark it "is_impossible".'
                )
            span = context.words_at(answers[0].get("answer_start", int), texts[0])
            if not span and not skips_misplaced:
                span = _only_place(entry, context, texts[0])
                moved += 1
            if not span:
                misplaced.append(key)
        is_scored = texts or is_impossible or (allows_none and "answers" in entry.content)
        questions[key] = Question(key, text, context, texts if is_scored else None, span)
    for key in misplaced:
        del questions[key]
    lost = f"{len(misplaced)} answer(s) do not match the context at their answer_start"
    if not any(question.context.words for question in questions.values()):
        cause = lost if misplaced else "no question has a context"
        raise InputError(f"{flag}: {path} holds no usable question: {cause}. Correct the file.")
    if misplaced:
        log.warning(
            "%s: %s, so their questions are skipped. The first has the id %s.",
            path,
            lost,
            misplaced[0],
        )
    if moved:
        log.info(
            "%s: %d answer(s) had a wrong answer_start, and were located by searching the context.",
            path,
            moved,
        )
    return list(questions.values())


def _only_place(entry: Node, context: Context, answer: str) -> tuple[int, int]:
    """Searches `context` for an `answer` whose `answer_start` is wrong, and returns its word span.

    The span is the indices of the first and last word. Unless the answer occurs exactly once, this
    raises an `InputError` that points at `entry`, the question's JSON object.
    """
    start = context.text.find(answer)
    if start != context.text.rfind(answer) or not (span := context.words_at(start, answer)):
        raise entry.error(
            f"the answer {answer[:40]!r} is not at its answer_start, and does not occur exactly "
            "once in the context. Correct answer_start, or pass --skip_misplaced_answers to skip "
            "such questions."
        )
    return span


def _entries(root: Node) -> Iterator[tuple[Node, Context]]:
    for article in root.children("data"):
        for paragraph in article.children("paragraphs"):
            context = Context(paragraph.get("context", str))
            for entry in paragraph.children("qas"):
                yield entry, context
