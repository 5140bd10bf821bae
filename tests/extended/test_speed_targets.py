"""`python -m benchmarks` runs and stores its results. No test judges a speed."""

import json

import pytest

from tests.support.processes import python


@pytest.mark.parametrize("section", ["overhead", "balance"])
def test_a_section_without_peers_is_printed_and_saved(tmp_path, section):
    result = python("benchmarks", "--quick", f"--output_dir={tmp_path}", section).ok()
    saved = json.loads((tmp_path / f"{section}.json").read_text())
    assert saved["quick"] and saved["figures"]
    result.says((tmp_path / f"{section}.md").read_text().strip(), "these figures mean nothing")


def test_an_unknown_section_is_refused():
    python("benchmarks", "bret").fails("bret is no section", "Choose from old_scripts, bert")
