"""harness.train takes a script's hooks, seed and scaled rate, and trains as its Estimator does."""

import json

import numpy as np
import pytest

from harness.legacy.tf1.api import restore_estimator
from tests.support.jobs import Output, read_checkpoint
from tests.support.processes import Forked, forked_ranks

CODE, ON_HOROVOD = "tests.support.script_parts", "tests.support.script_on_horovod"


@pytest.fixture
def code():
    restore_estimator()
    from tests.support import script_parts

    return script_parts


def flags(out, model, *extra, input_fn="in_order"):
    names = [f"--model={model}", f"--input_fn={CODE}:{input_fn}"]
    return [*names, "--train_steps=6", f"--output_dir={out}", *extra]


def run(*runs, ranks=1):
    arguments = ("tests.support.several_runs", json.dumps(runs))
    return (forked_ranks(ranks, *arguments) if ranks > 1 else Forked(*arguments).result()).ok()


def assert_weights(out, judge):
    found = Output(out).tensors()
    for name in judge.get_variable_names():
        expected = judge.get_variable_value(name)
        np.testing.assert_allclose(found[name], expected, atol=1e-5, err_msg=f"{out}: {name}")


def test_an_estimators_seed_gives_its_weights_batches_and_dropout(tmp_path, code):
    own, other = (flags(tmp_path / x, f"{CODE}:NOISY", input_fn="shuffled") for x in "ab")
    # A resumed run keeps the seed that it began with.
    result = run(own, [*other, "--seed=5", "--run_steps=3"], other)
    result.says("Seed 42.")
    for name, seed in (("a", 42), ("b", 5)):
        judge = code.estimator(tmp_path / f"judge_{name}", seed, dropout=True)
        assert_weights(tmp_path / name, judge.train(code.shuffled, steps=6))


def test_a_scripts_hooks_feed_stop_and_save(tmp_path, code):
    out, hooks = tmp_path / "out", f"--training_hooks={CODE}:HALVE,{CODE}:hooks"
    evaluation = f"--eval_input_fn={CODE}:in_order", "--eval_steps=2"
    run(flags(out, f"{CODE}:PLAIN", hooks, *evaluation, f"--evaluation_hooks={CODE}:HALVE"))
    judge = code.estimator(tmp_path / "judge")
    judge.train(code.in_order, [code.HALVE, *code.hooks(judge.config)], steps=6)
    assert_weights(out, judge)
    assert Output(out).steps() == [5]
    np.testing.assert_allclose(
        read_checkpoint(out / "model/model.ckpt-4")["first"],
        read_checkpoint(tmp_path / "judge/model.ckpt-4")["first"],
        atol=1e-5,
    )
    expected = judge.evaluate(code.in_order, 2, [code.HALVE])["loss"]
    assert Output(out).results()["loss"] == pytest.approx(expected, abs=1e-5)


def test_two_ranks_train_at_twice_the_rate_with_horovods_hook(tmp_path, code):
    hooks, scale = (
        f"--training_hooks={ON_HOROVOD}:hooks,{CODE}:hooks",
        "--scale_by_ranks=learning_rate",
    )
    function = f"{ON_HOROVOD}:model_fn", "--seed=42", hooks
    runs = {
        "estimator": (f"{ON_HOROVOD}:PLAIN", hooks, scale),
        "flag": (*function, f"--params={ON_HOROVOD}:params_of_flags", scale),
        "own": (*function, f"--params={ON_HOROVOD}:scaled_params"),
    }
    words = [flags(tmp_path / name, *given) for name, given in runs.items()]
    run([*words[0], "--run_steps=2"], *words, ranks=2).says("scaled learning rate 0.04")
    judge = code.estimator(tmp_path / "judge", learning_rate=0.04, batch_size=16)
    judge.train(code.in_order, steps=5)
    for name in runs:
        assert_weights(tmp_path / name, judge)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        (f"--training_hooks={CODE}:X", "ndarray.*not a SessionRunHook"),
        (f"--training_hooks={CODE}:LISTENER", "CheckpointSaverHook"),
        (f"--training_hooks={CODE}:no_hooks", "NoneType.*not a SessionRunHook"),
        (f"--evaluation_hooks={CODE}:absent", "cannot load"),
        ("--scale_by_ranks=lr", "lr is neither.*learning_rate"),
        ("--scale_by_ranks=dropout", "not a number"),
    ],
)
def test_a_wrong_hook_or_name_is_refused(tmp_path, flag, words):
    result = Forked("harness.train", *flags(tmp_path, f"{CODE}:NOISY", flag)).result()
    result.fails(flag.partition("=")[0], *words.split(".*"))
    assert not Output(tmp_path).steps()
