"""Changes its working directory in every way that Python can, and checks what it then sees."""

import glob
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

top = Path.cwd()
assert Path("model/weights").read_text() == "old"

with open("model/log", "a") as file:
    assert file.name == "model/log"
    file.write(" and new")
assert (top / "model/log").read_text() == "old and new"
Path("latest/weights").write_text("through a link")
assert Path("model/weights").read_text() == "through a link"
assert os.readlink("latest") == str(top / "model") and not os.path.islink("model/eval/events")
os.chmod("model/eval/events", 0o600)
os.utime("model/eval/events", (1, 1))
assert os.stat("model/eval/events").st_mtime == 1

os.rename("data", "moved")
assert not os.path.exists("data") and Path("moved/deep/part").read_text() == "old"
assert [x for x, _, _ in os.walk("moved")] == ["moved", "moved/deep"]
os.link("moved/deep/part", "hard")
os.truncate("hard", 1)
os.symlink(top / "model", "soft")
assert sorted(glob.glob("soft/*")) == ["soft/eval", "soft/log", "soft/weights"]
shutil.copytree("model", "copy")
os.replace("copy/log", "model/weights")
assert Path("model/weights").read_text() == "old and new"

os.makedirs("new/place")
os.chdir("new/place")
assert os.getcwd() == str(top / "new/place")
child = multiprocessing.get_context("fork").Process(target=Path("../child").write_text, args=["x"])
child.start()
child.join()
os.chdir(top)
assert Path("new/child").read_text() == "x"

with tempfile.TemporaryDirectory() as unnamed, tempfile.TemporaryDirectory(dir=".") as named:
    shutil.move("copy", unnamed)
    shutil.move(os.path.join(unnamed, "copy"), named)
shutil.rmtree("model")
shutil.rmtree("moved")
assert sorted(os.listdir()) == ["hard", "latest", "new", "soft"]
os.mkdir("model")
assert os.listdir("latest") == []
