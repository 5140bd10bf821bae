"""The public interface, the version and the docs stay in step with the code."""

import re

import pytest
from packaging.version import Version

from harness import __version__, modeling
from tests.support.processes import ROOT
from tools import flag_reference, interface

DOCS = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_snapshot_of_the_interface_is_current():
    promised, offered = (
        set(x.splitlines()) for x in (interface.PATH.read_text(), interface.text())
    )
    assert not promised - offered, "run 'python -m tools' to drop these, which the changelog names"
    assert not offered - promised, "run 'python -m tools' to promise these too"


def test_a_line_leaves_the_interface_only_if_the_newest_changes_name_it(tmp_path, monkeypatch):
    line = "harness.freeze --old_flag bool False"
    for name in ("PATH", "CHANGELOG"):
        monkeypatch.setattr(interface, name, tmp_path / name)
    interface.PATH.write_text(f"harness.freeze\n{line}\n")
    interface.CHANGELOG.write_text(f"# Changelog\n## Unreleased\n## 0.1.0\n`{line}`")
    with pytest.raises(SystemExit, match=f"(?s)CHANGELOG.*:\n`{line}`$"):
        interface.text()
    interface.CHANGELOG.write_text(f"# Changelog\n## Unreleased\n`{line}`\n## 0.1.0")
    assert line not in interface.text()


def test_the_version_matches_the_top_of_the_changelog():
    top, *earlier = re.findall(r"(?m)^## (\S+)", interface.CHANGELOG.read_text())
    version = Version(__version__)
    assert top == ("Unreleased" if version.is_devrelease else __version__)
    assert all(version > Version(release) for release in ("0.1.0", *earlier))


def test_the_flag_reference_is_current():
    assert flag_reference.PATH.read_text() == flag_reference.text(), "run 'python -m tools'"


def test_every_public_name_is_documented():
    page = (ROOT / "docs/guide/own-models.md").read_text()
    assert not [name for name in modeling.__all__ if not re.search(rf"`{name}\b", page)]


def test_links_in_the_docs_lead_somewhere():
    broken = []
    for page in DOCS:
        prose = re.sub("(?s)```.*?```", "", page.read_text())
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def anchors_of(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
