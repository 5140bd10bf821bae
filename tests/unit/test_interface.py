"""The promise that programs, flags and Python names outlast a release, and the docs of them."""

import re

from harness import modeling
from tests.support.processes import ROOT
from tools import flag_reference, interface

DOCS = [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/**/*.md"))]


def test_nothing_that_was_promised_has_changed():
    promised, offered = (
        set(x.splitlines()) for x in (interface.PATH.read_text(), interface.text())
    )
    assert not promised - offered, "users' jobs rely on these"
    assert not offered - promised, "run 'python -m tools' to promise these too"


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
