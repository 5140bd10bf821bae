"""Saving, keeping and falling back."""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import time

import numpy as np
import pytest

from harness.checkpoints import loading
from harness.checkpoints.directory import CheckpointDir
from harness.checkpoints.manifest import Unreadable
from harness.compat import tf
from tests.support.jobs import Output, flip_byte, write_checkpoint
from tests.support.processes import Forked


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


def poison(out):
    tensors = out.tensors(12)
    tensors["bert/pooler/dense/bias"][0] = np.nan
    write_checkpoint(out / "model.ckpt-12", tensors)


DAMAGE = {
    "truncated data": lambda out: truncate(out.data_file(12)),
    "a flipped bit": lambda out: flip_byte(out.data_file(12), 5000),
    "missing data": lambda out: out.data_file(12).unlink(),
    "truncated index": lambda out: truncate(out / "model.ckpt-12.index"),
    "missing index": lambda out: (out / "model.ckpt-12.index").unlink(),
    "truncated state": lambda out: truncate(out / "model.ckpt-12.json"),
    "not finite": poison,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_resume_falls_back_from_a_damaged_checkpoint(trained, damage):
    expected = trained.out.bits()
    DAMAGE[damage](trained.out)
    trained.run().says("model.ckpt-12 is damaged", "(step 8)")
    assert trained.out.bits(12) == expected
    assert list(trained.out.path.glob("damaged/step-12-*/model.ckpt-12.*"))


def test_evaluation_and_freezing_fall_back_too(trained):
    truncate(trained.out.data_file(12))
    (trained.out / "checkpoint").unlink()
    trained.run("--nodo_train", "--do_eval").says("model.ckpt-12 is damaged")
    assert trained.out.results()["global_step"] == 8
    freeze = ("harness.freeze", "--checkpoint", trained.out, "--output_file", trained.root / "m.pb")
    Forked(*freeze).result().ok().says("model.ckpt-12 is damaged", "model.ckpt-8 into")


def test_any_changed_byte_of_an_index_is_noticed_or_harmless(trained):
    index, prefix = trained.out / "model.ckpt-12.index", trained.out / "model.ckpt-12"
    intact, noticed = loading.verify(prefix), 0
    for offset in random.Random(0).sample(range(index.stat().st_size), 200):
        flip_byte(index, offset)
        try:
            assert loading.verify(prefix) == intact
        except Unreadable:
            noticed += 1
        flip_byte(index, offset)
    assert noticed > 180


def test_when_every_checkpoint_is_damaged_nothing_starts_from_scratch(trained):
    for step in trained.out.steps():
        truncate(trained.out.data_file(step))
    before = trained.out.snapshot()
    trained.attempt().fails("--output_dir", "every checkpoint", "damaged")
    assert trained.out.snapshot() == before


@pytest.mark.parametrize("content", [None, b"", b"\xff\0", b'model_checkpoint_path: "/gone/x-4"'])
def test_resume_needs_neither_the_checkpoint_file_nor_the_manifest(trained, content):
    for path in (trained.out / "checkpoint", trained.out / "manifest.json"):
        path.unlink() if content is None else path.write_bytes(content)
    result = trained.run("--num_train_steps=13", seed=None).says("(step 12)", "Seed 7")
    assert "new epoch" not in result.output
    assert tf.train.latest_checkpoint(str(trained.out)) == f"{trained.out}/model.ckpt-13"


def test_a_newer_format_is_refused_and_left_alone(trained):
    state = {**trained.out.json("model.ckpt-12.json"), "version": 4}
    (trained.out / "model.ckpt-12.json").write_text(json.dumps(state))
    trained.attempt().fails("model.ckpt-12.json", "format version 4", "up to 3")
    assert trained.out.steps() == [4, 8, 12]


def test_the_last_few_are_kept_across_restarts_and_strangers_are_left_alone(trained):
    write_checkpoint(trained.out / "model.ckpt-1", trained.out.tensors())
    trained.run("--num_train_steps=15", "--save_checkpoints_steps=7", "--keep_checkpoint_max=3")
    assert trained.out.steps() == [1, 12, 14, 15]
    listed = tf.train.get_checkpoint_state(str(trained.out)).all_model_checkpoint_paths
    assert [path.rpartition("-")[2] for path in listed] == ["12", "14", "15"]
    assert not list(trained.out.path.glob("model.ckpt-8.*"))


def test_the_meta_graph_restores_its_checkpoint(trained):
    with tf.Graph().as_default(), tf.Session() as session:
        saver = tf.train.import_meta_graph(str(trained.out / "model.ckpt-8.meta"))
        saver.restore(session, str(trained.out / "model.ckpt-8"))
        assert session.run(tf.train.get_global_step()) == 8


def test_saving_by_time(job):
    flags = ("--save_checkpoints_steps=0", "--save_checkpoints_secs=0.05")
    job.run(*flags, "--num_train_steps=60", "--keep_checkpoint_max=0")
    assert len(job.out.steps()) > 2
    job.run(*flags, "--save_checkpoints_secs=3600", out="seldom")
    assert job.output("seldom").steps() == [12]


@pytest.mark.parametrize(("metric", "pick"), [("masked_lm_loss", min), ("masked_lm_accuracy", max)])
def test_the_best_checkpoint_is_kept_across_restarts(job, metric, pick):
    flags = job.flags(
        *("--eval_every_steps=3", f"--keep_best={metric}", "--keep_checkpoint_max=1"),
        *("--num_train_steps=90", "--learning_rate=0.1"),
    )
    (first,), _ = job.observe({"flags": flags, "stop_after": 80}, {"flags": flags})
    best = pick(job.out.updates("eval_loss"), key=lambda record: record[f"eval_{metric}"])
    assert Output(job.out / "best").steps() == [best["step"]]
    assert best["step"] < 80 and job.out.steps() == [90]
    # Evaluating again and again added neither an op nor a session.
    assert (len(set(first["graph_sizes"])), first["sessions"]) == (1, 1)

    job.run("--nodo_train", "--do_eval", f"--init_checkpoint={job.out / 'best'}", out="again")
    assert job.output("again").results()[metric] == pytest.approx(best[f"eval_{metric}"], abs=1e-6)


def test_periodic_evaluation_does_not_disturb_training(trained):
    trained.run("--eval_every_steps=5", out="watched")
    assert trained.output("watched").bits() == trained.out.bits()
    assert [r["step"] for r in trained.output("watched").updates("eval_loss")] == [5, 10, 12]
    trained.attempt("--eval_every_steps=5", "--keep_best=f1", out="x").fails("masked_lm_loss")


def test_weights_that_are_not_finite_are_never_saved(job):
    run = {"flags": job.flags("--save_checkpoints_steps=3"), "spoil_after": 6, "spoil_with": "inf"}
    ((report,),) = job.observe(run)
    assert "not finite" in report["error"]
    assert job.out.steps() == [3]


def slow_disk():
    commit = CheckpointDir.commit
    CheckpointDir.commit = lambda store, step: (time.sleep(2), commit(store, step))


def test_training_goes_on_while_a_checkpoint_is_written(trained):
    result = trained.run("--save_checkpoints_steps=8", out="slow", prepare=slow_disk)
    assert result.output.index("Iteration: 12") < result.output.index("Saved")
    assert trained.output("slow").bits(8) == trained.out.bits(8)


def small_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limit = int(os.environ["FILE_LIMIT"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))


@pytest.mark.parametrize("limit", [15000, 100000], ids=["in the tensors", "in the meta graph"])
def test_a_full_disk_harms_no_earlier_checkpoint(trained, limit):
    (trained.out / "dllog.json").unlink()
    before = {path: x for path, x in trained.out.snapshot().items() if "ckpt" in path.name}
    flags = ("--num_train_steps=13", "--keep_checkpoint_max=1")
    result = trained.attempt(*flags, prepare=small_disk, env={"FILE_LIMIT": str(limit)})
    result.fails("cannot save step 13", "File too large", "--keep_checkpoint_max", status=1)
    assert {path: x for path, x in trained.out.snapshot().items() if "ckpt" in path.name} == before
    trained.run(*flags)


class Crash(BaseException):
    pass


def test_a_crash_at_any_file_operation_leaves_the_old_checkpoint_or_the_new(trained, monkeypatch):
    state = {**trained.out.json("model.ckpt-12.json"), "best": {"loss": 1.0}}
    outcomes = []
    for allowed in itertools.count():
        store = CheckpointDir(trained.root / f"crash-{allowed}", keep=1)
        store.path.mkdir()
        staged = store.stage(12)
        for step, folder in ((8, store.path), (12, staged.parent)):
            for path in trained.out.path.glob(f"model.ckpt-{step}.*"):
                shutil.copy(path, folder)
        staged.with_name("model.ckpt-12.json").write_text(json.dumps(state))
        budget = iter(range(allowed))

        def failing(operation, budget=budget):
            def call(*arguments, **options):
                if next(budget, None) is None:
                    raise Crash
                return operation(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "link", "fsync"):
                patch.setattr(os, name, failing(getattr(os, name)))
            try:
                store.commit(12)
                break
            except Crash:
                pass
        store.recover()
        checkpoint, damaged = loading.newest_intact(store, "")
        assert store.steps() == [checkpoint.step] and not damaged
        assert Output(store.path / "best").steps() == [12] * (checkpoint.step == 12)
        outcomes.append(checkpoint.step)
    assert outcomes == sorted(outcomes) and set(outcomes) == {8, 12}


def test_a_directory_that_tensorflow_cannot_read_is_refused_at_once(job):
    job.attempt(out="run[1]").fails("--output_dir", "pattern")
