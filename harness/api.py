"""Runs a training program from Python."""

from collections.abc import Callable, Sequence
from typing import Any


def run(
    program: str,
    arguments: Sequence[str],
    *,
    hooks: Sequence[Any] = (),
    log_backends: Sequence[Any] = (),
    pre_allreduce_callbacks: Sequence[Callable[..., Any]] = (),
    post_allreduce_callbacks: Sequence[Callable[..., Any]] = (),
) -> dict[str, float]:
    """Does what `python -m harness.<program> <arguments>` does, but raises where that exits.

    Args:
        program: The name of a training program, such as "bert_pretrain".
        arguments: Its command line, without the program's name.
        hooks: `SessionRunHook`s for `Estimator.train`. They see every micro-batch.
        log_backends: DLLogger backends. On rank 0 they receive every record.
        pre_allreduce_callbacks: Each maps (gradient, variable) pairs to such pairs. They see this
            rank's gradients, still multiplied by the loss scale.
        post_allreduce_callbacks: The same for the averaged and unscaled gradients.

    Returns:
        The results of the final evaluation, or an empty dictionary if none ran.
    """
    # Every program imports this package, and few of them need these.
    from harness import app, platforms
    from harness.training import runner
    from harness.training.callbacks import Callbacks
    from harness.user_models import loader

    define_flags, model_of = loader.training_program(program)
    app.start_logging()
    flags = app.parse(define_flags, arguments, platforms.current())
    callbacks = Callbacks(tuple(pre_allreduce_callbacks), tuple(post_allreduce_callbacks))
    with app.staged(flags):
        return runner.run(model_of(flags), flags, hooks, log_backends, callbacks)
