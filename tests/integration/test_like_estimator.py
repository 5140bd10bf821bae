"""A plain model_fn gives what the plain Estimator gives: alone, on ranks, and when resumed."""

import json
import zipfile

import numpy as np
import pytest

from harness.compat import tf
from harness.legacy.tf1.api import restore_estimator
from tests.support.exports import freeze, run_export
from tests.support.jobs import Output, read_checkpoint
from tests.support.processes import Forked, forked_ranks

CODE = "tests.support.estimator_code"


@pytest.fixture
def code():
    restore_estimator()
    from tests.support import estimator_code

    return estimator_code


def flags(out, model, *extra, steps=6, input_fn="in_order", **params):
    names = [f"--model={CODE}:{model}", f"--input_fn={CODE}:{input_fn}"]
    settings = [f"--train_steps={steps}", f"--params={json.dumps(params)}", "--seed=7"]
    return [*names, *settings, f"--output_dir={out}", *extra]


def attempt(*runs, ranks=1):
    arguments = ("tests.support.several_runs", json.dumps(runs))
    return forked_ranks(ranks, *arguments) if ranks > 1 else Forked(*arguments).result()


def run(*runs, ranks=1):
    return attempt(*runs, ranks=ranks).ok()


def assert_weights(out, judge, tolerance=1e-5):
    found = Output(out).tensors()
    for name in judge.get_variable_names():
        expected = judge.get_variable_value(name)
        np.testing.assert_allclose(found[name], expected, atol=tolerance, err_msg=f"{out}: {name}")


def assert_evaluation(out, judge, code):
    """The validation at step 6, and the final evaluation."""
    expected = judge.evaluate(code.once)
    validation = Output(out).updates("eval_sum")[-1]
    assert validation["step"] == 6
    for name in ("loss", "sum", "fed"):
        assert Output(out).results()[name] == pytest.approx(expected[name], abs=1e-5)
        assert validation[f"eval_{name}"] == pytest.approx(expected[name], abs=1e-5)


EVALUATED = (f"--eval_input_fn={CODE}:once", "--eval_every_steps=3", "--keep_best=loss")


@pytest.mark.parametrize("by", ["saver", "swapping"])
def test_a_scaffolds_saver_decides_what_is_saved_evaluated_and_exported(tmp_path, code, by):
    out, export = tmp_path / "out", tmp_path / "export"
    words = flags(out, "averaged", *EVALUATED, "--save_checkpoints_steps=1", by=by)
    run([*words, "--run_steps=2", "--nodo_eval"], [*words, f"--export_dir={export}"])
    judge = code.judge(code.averaged, tmp_path / "judge", 6, by=by)
    assert_weights(out, judge)
    assert_evaluation(out, judge, code)
    results, means = Output(out).results(), judge.evaluate(code.once)["means"]
    assert [results[f"means_{n}"] for n in range(4)] == pytest.approx(means)
    assert np.isnan(results["undefined"])
    assert Output(out).steps() == ([1, 2, 3, 4, 5, 6] if by == "swapping" else [2, 3, 4, 5, 6])
    expected = [x["y"] for x in judge.predict(code.once)]
    freeze(out, tmp_path / "m.pb", cwd=tmp_path).ok()
    np.testing.assert_allclose(run_export(tmp_path / "m.pb", {"x": code.X})["y"], expected, 1e-4)
    (exported,) = export.iterdir()
    weights = read_checkpoint(exported / "variables/variables")["w"]
    np.testing.assert_allclose(code.X @ weights, expected, atol=1e-5)


@pytest.mark.parametrize("by", ["get_variable", "scope", "name_scope"])
def test_validation_sees_the_names_that_evaluation_does(tmp_path, code, by):
    run(flags(tmp_path / "out", "chosen_by_name", *EVALUATED, by=by))
    judge = code.judge(code.chosen_by_name, tmp_path / "judge", 6, by=by)
    assert_weights(tmp_path / "out", judge)
    expected, found = judge.evaluate(code.once), Output(tmp_path / "out").updates("eval_loss")[-1]
    for name in ("loss", "product"):
        assert found[f"eval_{name}"] == pytest.approx(expected[name], abs=1e-5)


def test_validation_refuses_a_variable_of_another_shape_than_in_training(tmp_path):
    words = flags(tmp_path / "out", "wider_in_evaluation", *EVALUATED)
    result = Forked("harness.train", *words).result()
    result.fails("--eval_every_steps", "variable w ", "(4, 2)", "(4, 1)")
    assert not Output(tmp_path / "out").steps()


def test_a_saver_may_list_partitioned_and_reference_variables(tmp_path, code):
    run(flags(tmp_path / "out", "in_parts", *EVALUATED))
    assert_evaluation(tmp_path / "out", code.judge(code.in_parts, tmp_path / "judge", 6), code)


def test_a_new_infinity_is_not_saved_and_a_hook_that_restores_is_refused(tmp_path):
    # A longer run may try one more save before it stops, and then names that step.
    words = flags(tmp_path / "out", "refusable", "--save_checkpoints_steps=1", steps=2)
    Forked("harness.train", *words, *EVALUATED).result().fails("--eval_every_steps", "can restore")
    Forked("harness.train", *words).result().fails("w is not finite at step 2")
    assert Output(tmp_path / "out").steps() == [1]


def test_a_run_that_began_without_its_savers_names_keeps_its_own(tmp_path, code):
    out = tmp_path / "out"
    run(flags(out, "averaged", steps=3, by="saver"))
    state = Output(out).json("model.ckpt-3.json")
    state["manifest"]["config"] = {}
    (out / "model.ckpt-3.json").write_text(json.dumps(state))
    run(flags(out, "averaged", by="swapping"))
    assert_weights(out, code.judge(code.averaged, tmp_path / "judge", 6, by="saver"))


@pytest.mark.parametrize("by", ["assigning", "local"])
def test_exports_run_the_scaffolds_local_init_op(tmp_path, code, by):
    run(flags(tmp_path / "out", "averaged", f"--export_dir={tmp_path / 'export'}", by=by))
    judge = code.judge(code.averaged, tmp_path / "judge", 6, by=by)
    expected = [x["y"] for x in judge.predict(code.once)]
    freeze(tmp_path / "out", tmp_path / "m.pb", cwd=tmp_path).ok()
    np.testing.assert_allclose(run_export(tmp_path / "m.pb", {"x": code.X})["y"], expected, 1e-4)
    with tf.Graph().as_default(), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(next((tmp_path / "export").iterdir())))
        np.testing.assert_allclose(session.run("y:0", {"x:0": code.X}), expected, 1e-4)


@pytest.mark.parametrize("positions", [4, 30])
def test_a_model_that_takes_only_short_sequences_is_exported(tmp_path, code, positions):
    out, export = tmp_path / "out", f"--export_dir={tmp_path / 'export'}"
    run(flags(out, "with_positions", export, input_fn="sequences", positions=positions))
    freeze(out, tmp_path / "m.pb", cwd=tmp_path).ok()
    with tf.Graph().as_default(), tf.Session() as session:
        tf.saved_model.load(session, ["serve"], str(next((tmp_path / "export").iterdir())))
        for length in (2, positions):
            x = np.resize(code.X, (3, length))
            expected = np.tanh(x + Output(out).tensors()["w"][:length]).sum(1)
            for y in session.run("y:0", {"x:0": x}), run_export(tmp_path / "m.pb", {"x": x})["y"]:
                np.testing.assert_allclose(y, expected, atol=1e-5)


def test_a_checkpoint_without_the_averages_that_evaluation_needs_is_refused(tmp_path):
    run(flags(tmp_path / "b", "penalized", steps=1))
    words = flags(tmp_path / "b", "averaged", EVALUATED[0], "--do_eval", by="saver")
    Forked("harness.train", *words).result().fails("evaluates with", "w/ExponentialMovingAverage")


@pytest.mark.ranks
def test_two_ranks_equal_an_estimator_with_twice_the_batch(tmp_path, code):
    cases = [("averaged", "assigning"), ("averaged", "local"), ("fed", ""), ("penalized", "")]
    cases += [("meta", by) for by in ("gradients", "tape", "loop")]
    runs = [
        flags(tmp_path / f"{model}{by}", model, *EVALUATED * (model == "averaged"), by=by)
        for model, by in cases
    ]
    run(*runs, flags(tmp_path / "tables", "with_tables", steps=3), ranks=2)
    for model, by in cases:
        place = tmp_path / f"judge-{model}{by}"
        judge = code.judge(getattr(code, model), place, 6, by=by, batch_size=16)
        assert_weights(tmp_path / f"{model}{by}", judge)
        if model == "averaged":
            assert_evaluation(tmp_path / f"{model}{by}", judge, code)

    judge = code.judge(code.with_tables, tmp_path / "judge-tables", 3, batch_size=16)
    both = Output(tmp_path / "tables").tensors(), read_checkpoint(judge.latest_checkpoint())
    for name in ("counts", "ids", "last"):
        found, expected = (
            dict(zip(x[f"{name}-keys"], x[f"{name}-values"], strict=True)) for x in both
        )
        assert found == expected and len(found) > 16
    words = flags(tmp_path / "total", "with_tables", total=True)
    forked_ranks(2, "harness.train", *words).fails("cannot share", "table write", "one rank")


def test_micro_batches_get_the_hooks_feeds_and_their_own_inner_gradients(tmp_path, code):
    cases = [("fed", ""), ("meta", "gradients"), ("meta", "loop")]
    twice = "--num_accumulation_steps=2"
    run(*(flags(tmp_path / f"{model}{by}", model, twice, by=by) for model, by in cases))
    for model, by in cases:
        place = tmp_path / f"judge-{model}{by}"
        judge = code.judge(getattr(code, model), place, 6, by=by, batch_size=16)
        assert_weights(tmp_path / f"{model}{by}", judge)


def test_micro_batches_that_a_hook_would_make_alike_are_refused(tmp_path):
    words = flags(tmp_path, "fed_its_input", "--num_accumulation_steps=2")
    Forked("harness.train", *words).result().fails("hook feeds", "--num_accumulation_steps")


@pytest.mark.parametrize("parts", [1, 2])
def test_a_dynamic_loss_scale_loses_no_batch_and_leaves_no_trace(tmp_path, parts):
    def words(name, *extra):
        accumulation = f"--num_accumulation_steps={parts}"
        return flags(tmp_path / name, "fed", accumulation, *extra, noisy=True)

    run(words("wide"), words("half", "--manual_fp16"))
    wide, half = (Output(tmp_path / name).tensors() for name in ("wide", "half"))
    assert half["loss_scale"] < 2**20
    for name, expected in wide.items():
        np.testing.assert_allclose(half[name], expected, atol=5e-3, err_msg=name)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.ranks)])
def test_state_infinities_and_a_saver_hook_survive_a_resume(tmp_path, ranks):
    whole, out = Output(tmp_path / "whole"), Output(tmp_path / "out")
    resumed = flags(out, "stateful", "--save_checkpoints_steps=2", *EVALUATED[:2])
    run(flags(whole, "stateful"), [*resumed, "--run_steps=3"], resumed, ranks=ranks)
    assert out.bits() == whole.bits()
    assert out.steps() == [2, 3, 4, 6] and Output(out / "model").steps()[-1] == 6
    assert np.isinf(out.tensors()["mixing"]).sum() == 6
    assert not out.json("model.ckpt-6.json")["health"]["diverged"]


def rows_by_rank(out):
    return [json.loads(path.read_text()) for path in out.glob("rows-*.json")]


@pytest.mark.ranks
def test_two_ranks_train_on_each_row_once_however_the_input_is_ordered_or_divided(tmp_path, code):
    sources = [
        *("unused_horovod", "random", "own_entropy", "seeded_by_rank", "py_func"),
        *("generator", "generator_own_entropy", "generator_by_rank", "py_func_by_rank"),
        *("environment", "shuffled_then_sliced", "shuffled_then_sharded"),
        *("own_entropy_then_sharded", "sloppy"),
    ]

    def words(name, by, *extra):
        return flags(tmp_path / name, "noting", *extra, input_fn="one_pass", steps=99, by=by)

    evaluated = words("evaluated", "environment", f"--eval_input_fn={CODE}:one_pass")
    unsplit = words("unsplit", "random", "--nosplit_input")
    run(*(words(by, by) for by in sources), evaluated, unsplit, ranks=2)
    for by in sources:
        first, second = rows_by_rank(tmp_path / by)
        assert sorted(first + second) == list(range(code.ROWS)) and len(first) == len(second), by
    first, second = rows_by_rank(tmp_path / "unsplit")
    assert first != second and sorted(first) == sorted(second) == list(range(code.ROWS))
    results = Output(tmp_path / "evaluated").results()
    assert (results["rows"], results["mean"]) == (code.ROWS, (code.ROWS - 1) / 2)


@pytest.mark.ranks
def test_ranks_whose_labels_alone_are_alike_keep_their_own_rows_and_labels(tmp_path, code):
    sources = ("arrays", "places", "zipped", "loaded", "augmented")
    runs = (flags(tmp_path / by, "noting", input_fn="own_rows", steps=99, by=by) for by in sources)
    run(*runs, ranks=2)
    found = {
        by: sorted(int(x) for part in rows_by_rank(tmp_path / by) for x in part) for by in sources
    }
    assert [by for by in sources if found[by] != list(range(code.ROWS))] == []


@pytest.mark.parametrize("by", ["random", "generator"])
def test_an_input_that_is_shuffled_in_python_resumes_at_its_place(tmp_path, code, by):
    out = tmp_path / "out"
    words = flags(out, "noting", input_fn="one_pass", steps=99, by=by)
    run([*words, "--run_steps=7"], [*words, "--run_steps=13"])
    first, second = rows_by_rank(out)
    assert sorted(first + second) == list(range(code.ROWS))
    run(words, words).says("had ended", "ended at step 40", "ended at step 60")


@pytest.mark.ranks
def test_ranks_that_began_with_a_stream_each_keep_their_places(tmp_path, code):
    """In version 1 of the ranks' file, an import of Horovod gave each rank its own stream."""
    out = tmp_path / "out"
    words = flags(out, "noting", input_fn="one_pass", steps=99, by="unused_horovod")
    run([*words, "--run_steps=7", "--nosplit_input"], ranks=2)
    with zipfile.ZipFile(out / "model.ckpt-7.ranks") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    fields = ("random", "input_seed", "batches", "fingerprint")
    ranks = [{x: rank[x] for x in fields} for rank in json.loads(members["ranks.json"])["ranks"]]
    members["ranks.json"] = json.dumps({"version": 1, "ranks": ranks})
    with zipfile.ZipFile(out / "model.ckpt-7.ranks", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert "begins again" not in run(words, ranks=2).output
    rows = [row for part in rows_by_rank(out) for row in part]
    assert sorted(rows) == sorted(2 * list(range(code.ROWS)))
