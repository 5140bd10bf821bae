"""Files and directories that replace others, whatever goes wrong."""

import itertools
import json
import os
import threading

import pytest

from harness.errors import InputError
from harness.export import manifest
from harness.storage import atomic, lock

END = {"name": "x", "key": "x", "dtype": "float32", "shape": [1]}


class Killed(BaseException):
    pass


def export(path, content):
    with manifest.replacing(path, {}) as (scratch, described):
        scratch.mkdir()
        (scratch / "saved_model.pb").write_text(content)
        described.update(format="saved_model", inputs=[END], outputs=[END], source=content)


@pytest.mark.parametrize("has_exchange", [True, False])
def test_a_kill_at_any_rename_leaves_the_old_export_or_the_new(tmp_path, monkeypatch, has_exchange):
    found = []
    for allowed in itertools.count():
        path = tmp_path / str(allowed) / "model"
        export(path, "old")
        left = iter(range(allowed))

        def until_killed(operation, left=left):
            def call(*arguments, **options):
                if next(left, None) is None:  # From here on nothing happens, not even tidying.
                    monkeypatch.setattr(atomic, "_remove", lambda path: None)
                    raise Killed
                return operation(*arguments, **options)

            return call

        exchange = atomic._exchange if has_exchange else lambda *paths: False
        for owner, name, real in (
            (os, "rename", os.rename),
            (os, "replace", os.replace),
            (atomic, "_exchange", exchange),
        ):
            monkeypatch.setattr(owner, name, until_killed(real))
        try:
            export(path, "new")
            break
        except Killed:
            pass
        finally:
            monkeypatch.undo()
        assert path.exists() or not has_exchange
        found.append(manifest.read(path, "--model")["source"])
        assert (path / "saved_model.pb").read_text() == found[-1]
    assert set(found) == {"old", "new"}
    assert json.loads(manifest.path_of(path).read_text())["source"] == "new"
    assert sorted(x.name for x in path.parent.iterdir()) == ["model", "model.json"]


def test_a_second_writer_of_a_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "_WAIT_SECONDS", 0.1)
    refusals = []

    def second():
        with pytest.raises(InputError, match="another job is writing") as refusal:
            atomic.write_text(tmp_path / "file", "second")
        refusals.append(refusal)

    with atomic.replacing(tmp_path / "file") as scratch:
        scratch.write_text("first")
        (thread := threading.Thread(target=second)).start()
        thread.join()
    assert refusals and (tmp_path / "file").read_text() == "first"
