"""`harness.legacy` tunes a script, whose numbers and stored graph stay the same."""

import os
import platform
import re

import numpy as np
import pytest

from harness.host import hardware
from harness.legacy import tuning
from tests.support.old_code import SCRIPTS, legacy, printed, write
from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN is left off")
OFF = {"TF_ENABLE_ONEDNN_OPTS": "0"}
WATCHED = {"ONEDNN_MAX_CPU_ISA": "AVX2", "ONEDNN_VERBOSE": "1", "MALLOC_PERTURB_": "165"}


@pytest.fixture(autouse=True)
def _nothing_chosen(monkeypatch):
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)


def test_a_tuned_script_computes_and_stores_the_same(tmp_path):
    plain = legacy("--notune", SCRIPTS / "tuned.py", cwd=tmp_path, env=OFF).ok()
    graph = (tmp_path / "model.meta").read_bytes()
    tuned = legacy(SCRIPTS / "tuned.py", cwd=tmp_path, env=WATCHED).ok()
    assert "convolution," in tuned.output and "convolution,ref" not in tuned.output
    stored = (tmp_path / "model.meta").read_bytes()
    assert len(stored) == len(graph) and not re.search(b"onednn|harness_replaced", stored)
    (expected,), (found,) = (printed(result, "found") for result in (plain, tuned))
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-5, atol=1e-5, err_msg=name)


def test_an_empty_batch_gives_what_it_does_without_onednn(tmp_path):
    script = SCRIPTS / "empty_batches.py"
    plain = legacy("--notune", script, cwd=tmp_path, env=OFF).ok()
    found = printed(legacy(script, cwd=tmp_path).ok(), "found")
    assert found == printed(plain, "found") and found[0] == [[0, 2], 0.0, 1]


def test_a_thin_strided_gradient_is_right_eagerly_in_a_function_and_in_a_loop(tmp_path):
    result = legacy("--tf2", SCRIPTS / "thin_convolutions.py", cwd=tmp_path, env=WATCHED).ok()
    errors = printed(result.says("convolution,"), "error")
    assert len(errors) == 6 and max(errors) < 1e-5


def test_zeros_take_memory_only_where_they_are_written(tmp_path):
    source = """
        from numpy import zeros
        import psutil, tensorflow as tf

        tf.Session().run(tf.constant(1))
        before = psutil.Process().memory_info().rss
        replay = zeros((1000, 1000, 1000), "uint8")
        replay[:10] = replay[:, 0, 0] = 1
        print("megabytes", (psutil.Process().memory_info().rss - before) >> 20)
    """
    result = legacy(write(tmp_path / "replay.py", source), cwd=tmp_path).ok()
    assert printed(result, "megabytes")[0] < 50


def test_random_convolutions_are_right_with_onednn(tmp_path):
    script = (ROOT / "tests/support/convolution_sweep.py", 60)
    legacy("--notune", *script, "plain.npz", cwd=tmp_path, env=OFF).ok()
    legacy(*script, "tuned.npz", cwd=tmp_path, env=WATCHED).ok().says("convolution,")
    expected, found = (np.load(tmp_path / name) for name in ("plain.npz", "tuned.npz"))
    for case, value in expected.items():
        assert np.abs(found[case] - value).max() <= 1e-5 * np.abs(value).max(), case


@pytest.mark.parametrize(
    ("flags", "env", "expected"), [([], {}, "1"), (["--notune"], {}, None), ([], OFF, "0")]
)
def test_the_flag_and_the_users_variable_win(tmp_path, flags, env, expected):
    source = "import json, os; print('is', json.dumps(os.getenv('TF_ENABLE_ONEDNN_OPTS')))"
    result = legacy(*flags, write(tmp_path / "show.py", source), cwd=tmp_path, env=env)
    assert printed(result.ok(), "is") == [expected]


@pytest.mark.parametrize(("ranks", "threads"), [(1, None), (4, "4"), (32, "1")])
def test_ranks_share_out_the_cores(monkeypatch, ranks, threads):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(hardware, "usable_cores", lambda: 16)
    for name, value in {"RANK": 0, "SIZE": ranks, "LOCAL_RANK": 0, "LOCAL_SIZE": ranks}.items():
        monkeypatch.setenv(f"HOROVOD_{name}", str(value))
    assert tuning.environment().get("TF_NUM_INTRAOP_THREADS") == threads


@pytest.mark.parametrize("flags", [[], ["--notune"]])
def test_a_graph_may_grow_while_other_threads_run_it(tmp_path, flags):
    result = legacy(*flags, SCRIPTS / "growing_graph.py", cwd=tmp_path).ok()
    assert printed(result, "found") == [{"errors": [], "totals": list(range(40))}]
