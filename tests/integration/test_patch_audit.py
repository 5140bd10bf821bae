"""Applies all patches in a new process, and compares the foreign modules before and after."""

import pytest

from tests.support.old_code import printed
from tests.support.processes import ROOT, python


def audit(tmp_path, *bad_examples):
    pytest.importorskip("tf_keras")
    env = {"PYTHONPATH": str(ROOT)}
    result = python("tests.support.patch_audit", *bad_examples, cwd=tmp_path, env=env)
    return printed(result.ok(), "audit")[0]


def test_all_patches_have_their_targets_apply_once_and_are_all_that_changes(tmp_path):
    found = audit(tmp_path)
    assert (found["gone"], found["twice"], found["outside"]) == ([], [], [])
    assert {"numpy.array", "sys.modules.tensorflow"} <= set(found["inside"])


def test_that_audit_notices_bad_examples(tmp_path):
    found = audit(
        tmp_path,
        "import functools, numpy; numpy.ones = functools.partial(numpy.ones)",
        "import fractions; fractions.Fraction.is_patched = True",
        "vars(sys.modules['tensorflow.python.ops.array_ops']).pop('size_internal', None)",
    )
    assert found["twice"] == ["numpy.ones"]
    assert [x.rpartition(".")[2] for x in found["outside"]] == [
        "is_patched",
        "ones",
        "size_internal",
    ]
    assert len(found["gone"]) == 1 and "size_internal" in found["gone"][0]
