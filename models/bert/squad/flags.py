"""The flags of Google's and NVIDIA's `run_squad.py`."""

import logging
from typing import Any

from harness.cli.flagset import EVALUATION_CHANNELS, TRAINING_CHANNELS, Flags, FlagSet, set_if_unset
from harness.errors import InputError
from harness.models.bert import fine_tuning
from harness.models.bert.dialects import GOOGLE, NVIDIA, Dialect

log = logging.getLogger(__name__)

DEFAULTS: dict[Dialect, dict[str, Any]] = {
    GOOGLE: {},
    NVIDIA: {
        "train_batch_size": 8,
        "learning_rate": 5e-6,
        "save_checkpoints_steps": 5000,
        "keep_checkpoint_max": 1,
    },
}
_TRITON_FLAGS = (
    "model_name",
    "model_version",
    "server_url",
    "model_overwrite",
    "max_batch_size",
    "dyn_batching_delay",
    "engine_count",
)


def define_flags(flags: FlagSet) -> None:
    """Defines the flags of `harness.bert_squad`."""
    flags.group("Questions")
    flags.input_file("train_file", "SQuAD JSON to train on.")
    flags.input_file("predict_file", "SQuAD JSON to answer. It is scored if it has answers.")
    flags.switch("version_2_with_negative", False, "SQuAD 2.0: some questions have no answer.")
    flags.switch(
        "skip_misplaced_answers",
        False,
        "Skip training questions whose answer text is not at its answer_start, as the original "
        "programs do. Otherwise the answer is searched for in the context.",
    )
    flags.integer("doc_stride", 128, "Tokens from one window of a long context to the next.")
    flags.integer("max_query_length", 64, "Longer questions are truncated to this many tokens.")
    flags.switch(
        "skip_padding",
        None,
        "Exclude padded positions from the loss and the answers. This is faster, but the results "
        "differ from the original programs'. Default: as the checkpoint was trained, or else "
        "false.",
    )
    flags.group("Answers")
    flags.integer("n_best_size", 20, "Candidate answers to keep for each question.", high=1000)
    flags.integer("max_answer_length", 30, "The maximum number of tokens in an answer.")
    flags.number(
        "null_score_diff_threshold",
        0.0,
        "SQuAD 2.0: predict no answer if its score exceeds the best answer's by more than this.",
        low=-1e30,
    )
    flags.integer("num_eval_iterations", None, "Answer only this many batches of questions.", low=0)
    fine_tuning.define_flags(flags, DEFAULTS)
    flags.channel(TRAINING_CHANNELS, "train_file")
    flags.channel(EVALUATION_CHANNELS, "predict_file")
    flags.default(max_seq_length=384)
    flags.text("eval_script", None, "Ignored. The scores are computed without a script.")
    flags.switch("export_triton", False, "Ignored. For Triton, export the model as ONNX.")
    flags.ignored(
        [f"triton_{name}" for name in _TRITON_FLAGS], f"for Triton, {fine_tuning.ONNX_REMEDY}"
    )


def resolve_flags(flags: Flags) -> None:
    """Replaces --do_eval with --do_predict in `flags`, since SQuAD is scored from its predictions.

    Raises `InputError` if a needed --train_file or --predict_file is missing, or if the job asks
    only for --export_triton, which is not supported.
    """
    if flags.do_eval:  # Scores come with the answers.
        set_if_unset(flags, do_predict=True)
        flags["do_eval"].value = False
    if flags.export_triton:
        message = f"--export_triton writes nothing. For Triton, {fine_tuning.ONNX_REMEDY}"
        if not (flags.do_train or flags.do_predict):
            raise InputError(message)
        log.warning("%s", message)
    for mode in ("train", "predict"):
        needed = flags[f"do_{mode}"].value or (mode == "predict" and flags.eval_every_steps)
        if needed and not flags[f"{mode}_file"].value:
            raise InputError(f"--{mode}_file is required. Pass a JSON file in the SQuAD format.")
