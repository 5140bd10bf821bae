"""Opens a page in a real browser."""

import os
import re
import shutil
import subprocess

import pytest

from tests.support.processes import PATIENCE


def drawn(page):
    """The page's HTML once Chromium has run its scripts, which must log nothing, without those."""
    browser = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if browser is None:
        pytest.skip("Chromium is not on PATH")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    command = [
        *(browser, "--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)),
        *["--no-sandbox"] * (os.geteuid() == 0),
        *(f"--user-data-dir={page.parent / 'profile'}", "--enable-logging=stderr", "--dump-dom"),
    ]
    done = subprocess.run(
        [*command, page.as_uri()], capture_output=True, text=True, timeout=PATIENCE, check=True
    )
    # The browser's own pages log too.
    logged = [x for x in re.findall(".*CONSOLE.*", done.stderr) if "chrome://" not in x]
    assert not logged, logged
    return re.sub("(?s)<script>.*?</script>", "", done.stdout)
