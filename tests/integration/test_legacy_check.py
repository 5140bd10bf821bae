"""`harness.legacy --check`, which reads sources and runs none."""

import os
import re
import sys

import pytest

from harness.errors import HarnessError, InputError
from harness.legacy.check import report, sources
from tests.support.old_code import SCRIPTS, legacy, write
from tests.support.processes import ROOT, Command

FAULTY = """
    import cPickle
    import tensorflow as tf
    import not_installed_anywhere
    from tensorflow.contrib import gan, layers
    from tensorflow.python.ops import no_such_ops
    slim = tf.contrib.slim
    open("it ran", "w")

    def model_fn(features):
        slim.conv2d, layers.batch_norm, tf.layers.dense, tf.estimator.tpu.TPUEstimator
        return slim.conv2D(gan.gan_model, tf.train.NoSuchOptimizer)
"""
FINDINGS = [
    (1, "no module cPickle", "Python 2", "Use pickle"),
    (3, "no module not_installed_anywhere"),
    (5, "no_such_ops", "private"),
    (11, "tf.contrib.gan ", "not available", "tensorflow-gan"),
    (11, "tf.contrib.slim.conv2D", "not available"),
    (11, "tf.train.NoSuchOptimizer", "not in TF1"),
]


@pytest.fixture
def findings(tmp_path, capsys):
    def check(content, tf2=False):
        path = tmp_path / "job.py"
        path.write_bytes(content) if isinstance(content, bytes) else write(path, content)
        with pytest.raises(HarnessError, match="problem"):
            report.check([str(path)], tf2)
        found = re.findall(r"job\.py:(\d+): (.*)", capsys.readouterr().out)
        return [(int(line), message) for line, message in found]

    return check


def assert_findings(found, wanted):
    assert [line for line, _ in found] == [line for line, *_ in wanted], found
    for (_, message), (_, *phrases) in zip(found, wanted, strict=True):
        assert all(phrase in message for phrase in phrases), message


def test_a_tree_is_listed_by_file_and_line_without_running_or_tensorflow(tmp_path):
    write(tmp_path / "old/deep/job.py", FAULTY)
    write(tmp_path / "old/fine.py", "import deep.job, dllogger, sagemaker_tensorflow")
    for skipped in (".git/hook.py", "env/pyvenv.cfg", "env/lib.py", "notes.txt"):
        write(tmp_path / "old" / skipped, "not Python at all")
    (tmp_path / "old/loop").symlink_to(tmp_path / "old")
    command = (sys.executable, "-X", "importtime", "-m", "harness.legacy", "--check", "old")
    result = Command(*command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}).result()
    result.fails("6 problem(s) in 1 of 2 file(s)", status=1)
    found = re.findall(r"^old/deep/job\.py:(\d+): (.*)", result.output, re.MULTILINE)
    assert_findings([(int(line), message) for line, message in found], FINDINGS)
    assert not re.search(r"\| +tensorflow", result.output) and not (tmp_path / "it ran").exists()


def test_scripts_that_run_have_no_findings(tmp_path):
    scripts = [SCRIPTS / name for name in ("contrib_tour.py", "horovod_job.py", "pipe_job.py")]
    legacy("--check", *scripts, cwd=tmp_path).ok().says("No problems found in 4 file(s)")
    legacy("--tf2", "--check", SCRIPTS / "tf2_job.py", cwd=tmp_path).ok()


def test_the_switch_changes_the_api(findings):
    source = """
        import tensorflow as tf
        tf.Session, tf.compat.v1.Session, tf.estimator.Estimator
        tf.contrib.layers
        tf.train.Checkpoint, tf.random.Generator, tf.nn.crelu, tf.io.gfile.glob
        tf.compat.v2.placeholder
    """
    in_tf2 = (5, "not in TF2", "tf.compat.v1.")
    assert_findings(findings(source), [in_tf2])
    wanted = [(2, "tf.Session", "without --tf2"), (3, "tf.contrib", "only in TF1"), in_tf2]
    assert_findings(findings(source, tf2=True), wanted)


def test_fallbacks_and_shadowed_names_are_not_findings(findings):
    source = """
        import tensorflow as tf
        try:
            import cPickle as pickle
        except ImportError:
            import pickle
        def weigh(tf):
            return tf.idf
        try:
            for _ in range(9):
                tf.contrib.gan
        except Exception:
            print("failed")
        try:
            summary = tf.image_summary
        except:
            summary = tf.summary.image
        try:
            tf.nn.conv2d_transpose
        except AttributeError:
            tf.nn.deconv2d
        if "concat_v2" in dir(tf):
            tf.concat_v2
        if sys.version_info[0] == 2:
            import Queue
        tf.mul if tf.__version__ < "1.0" else tf.multiply
        tf.sub if hasattr(tf, "sub") else tf.minus
        if flags.resnet_version == 2:
            tf.pack
    """
    assert_findings(findings(source), [(10, "tf.contrib.gan"), (26, "tf.sub "), (28, "tf.pack")])


def test_other_libraries_count_only_where_nothing_bridges_them(findings):
    source = """
        import numpy as np, scipy.misc, keras.layers.advanced_activations
        from scipy.sparse.linalg.eigen.arpack import eigsh
        np.float, np.asscalar, np.random.seed, scipy.misc.imread, scipy.misc.comb, scipy.zeros
        np.irr
        scipy.misc.lena
        import keras.no_such_module
    """
    assert_findings(findings(source), [(4, "numpy.irr"), (5, "misc.lena"), (6, "keras.no_such")])


@pytest.mark.parametrize("start", [["job/train.py"], ["-m", "job.train"]])
def test_a_script_is_followed_through_its_imports(tmp_path, start):
    gone = "import tensorflow as tf; tf.contrib.gan.gan_model"
    write(tmp_path / "job/train.py", "from parts import net\nimport tensorflow.contrib.gan")
    write(tmp_path / "parts/__init__.py", "")
    write(tmp_path / "parts/net.py", "def build(): from .deep import layers")
    write(tmp_path / "parts/deep/layers.py", gone)
    write(tmp_path / "parts/unused.py", gone)
    result = legacy("--check", *start, cwd=tmp_path).fails("1 problem(s) in 1 of 4", status=1)
    result.says("parts/deep/layers.py:1: tf.contrib.gan ", "not available")


SAVED = "# café\nimport tensorflow as tf\ntf.contrib.gan\n"


@pytest.mark.parametrize(
    ("content", "line", "phrase"),
    [
        (SAVED.encode("utf-8-sig"), 3, "tf.contrib.gan"),
        (SAVED.replace("\n", "\r\n").encode(), 3, "tf.contrib.gan"),
        (SAVED.replace("\n", "\r").encode(), 3, "tf.contrib.gan"),
        (f"# coding: latin-1\n{SAVED}".encode("latin-1"), 4, "tf.contrib.gan"),
        (SAVED.encode("latin-1"), 1, "UTF-8"),
        (SAVED.encode("utf-16"), 1, "UTF-16"),
        (b"x = 1\nprint 'loss', x\n", 2, "Python 2"),
        (b"#" * (sources.MAX_FILE_BYTES + 1), 1, "over the limit"),
        (b"x = " + b"1+" * 5000 + b"1", 1, "nests over the limit"),
    ],
    ids=["bom", "crlf", "cr", "declared", "latin-1", "utf-16", "python-2", "huge", "deep"],
)
def test_files_are_read_as_python_reads_them(findings, content, line, phrase):
    assert_findings(findings(content), [(line, phrase)])


def test_a_fifo_is_not_opened(tmp_path, capsys):
    os.mkfifo(tmp_path / "job.py")
    with pytest.raises(HarnessError, match="1 problem"):
        report.check([str(tmp_path)], tf2=False)
    assert "not a regular file" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "phrase"), [("absent", "there is no file"), ("", "no .py file")])
def test_nothing_to_check_is_an_error(tmp_path, name, phrase):
    with pytest.raises(InputError, match=phrase):
        report.check([str(tmp_path / name)], tf2=False)
