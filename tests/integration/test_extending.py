"""A model, an export format and a platform can each be added with one module and one row."""

import json
import sys
import types

from harness import platforms, registry
from harness.export import formats
from harness.platforms.base import Platform
from tests.support.processes import Forked


def add_model():
    import dataclasses

    from harness.models.convnet.spec import MODEL

    def recognise(found, flags):
        return (found.config, found.serving) if found and found.model == "new.net" else None

    sys.modules["new_net"] = types.SimpleNamespace(
        MODEL=dataclasses.replace(MODEL, name="new.net", recognise=recognise)
    )
    registry.MODELS["new_net"] = registry.Row("new.net", "new_net")


def add_format():
    from harness.export.formats import graphdef

    sys.modules["harness.export.formats.new_format"] = types.SimpleNamespace(FORMAT=graphdef.FORMAT)
    formats.FORMATS["new_format"] = formats.Row()


def add_model_and_format():
    add_model()
    add_format()


class NewPlatform(Platform):
    @classmethod
    def find(cls):
        return cls()

    def arguments(self, given):
        return [*given, "--num_train_steps=3"]

    def keep_results(self, output_dir, log_path):
        (output_dir / "collected").write_text(log_path.name)


def add_platform():
    platforms.PLATFORMS += (NewPlatform,)


def test_a_new_model_trains_and_freezes_in_a_new_format(convnet):
    training = ("--model=new_net", *convnet.flags("--num_train_steps=2"))
    Forked("harness.train", *training, prepare=add_model).result().ok()
    freezing = (f"--checkpoint={convnet.out}", f"--output_file={convnet.root / 'net.new'}")
    Forked(
        "harness.freeze", *freezing, "--format=new_format", prepare=add_model_and_format
    ).result().ok()
    described = json.loads((convnet.root / "net.new.json").read_text())
    assert (described["model"], described["format"]) == ("new.net", "new_format")


def test_a_new_platform_gives_flags_and_takes_results(job):
    job.run(prepare=add_platform)
    assert job.out.steps() == [3] and (job.out / "collected").read_text() == "dllog.json"
