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
    """Runs a training program in this process, as `harness <program> <arguments>` would.

    Args:
        program: The name of a training program, such as "bert_pretrain".
        arguments: The program's command line, without the program's name.
        hooks: `SessionRunHook`s for `Estimator.train`. They run for every micro-batch of gradient
            accumulation, or once for every update if the `model_fn` builds its own train op. Pass
            hooks on all ranks or on none.
        log_backends: DLLogger backends. On rank 0 they receive every record.
        pre_allreduce_callbacks: Functions that take a list of (gradient, variable) pairs and return
            such a list. They get this rank's gradients, still multiplied by the loss scale.
        post_allreduce_callbacks: Functions of the same kind, which get the gradients after they
            have been averaged over the ranks and unscaled.

    Returns:
        The results of the final evaluation, or an empty dictionary if none ran.

    Raises:
        InputError: A flag, a file or the installation is wrong.
        Stopped: A signal ended training before its last step.
        HarnessError: The run failed for another known reason.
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
