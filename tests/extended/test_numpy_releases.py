"""Old scripts on the releases of NumPy that the test environment does not have."""

import sys

import pytest

from tests.support.old_code import legacy, printed, write
from tests.support.processes import Command

SCRIPT = """
    import concurrent.futures, numpy as np, tensorflow as tf

    def add():
        return np.int64(np.uint8(200) + 100)

    generated = tf.data.Dataset.from_generator(lambda: [add()], tf.int64)
    ops = [tf.py_func(add, [], tf.int64), generated.make_one_shot_iterator().get_next()]
    in_thread = concurrent.futures.ThreadPoolExecutor().submit(add).result()
    print("sums", list(map(int, [add(), in_thread, *tf.Session().run(ops)])))
"""


def run_on(release, tmp_path, **env):
    packages = tmp_path / "packages"
    if not packages.exists():
        pip = (sys.executable, "-m", "pip", "install", "--no-deps", f"--target={packages}")
        Command(*pip, f"numpy=={release}").result().ok()
    return legacy(write(tmp_path / "sums.py", SCRIPT), cwd=tmp_path, packages=packages, env=env)


@pytest.mark.parametrize(("env", "expected"), [({}, 300), ({"NPY_PROMOTION_STATE": "weak"}, 44)])
def test_every_thread_promotes_alike_on_the_numpy_of_python_3_13(tmp_path, env, expected):
    assert printed(run_on("2.1.3", tmp_path, **env).ok(), "sums") == [[expected] * 4]


def test_a_numpy_without_the_old_rules_is_refused_unless_the_new_ones_are_asked_for(tmp_path):
    run_on("2.2.6", tmp_path).fails("is 44", "numpy<2.2")
    result = run_on("2.2.6", tmp_path, NPY_PROMOTION_STATE="weak").ok()
    assert printed(result, "sums") == [[44] * 4]
