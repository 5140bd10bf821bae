"""ResNet's flags, recipes and sizes."""

import pytest

from harness import app
from harness.compat import tf
from harness.errors import InputError
from harness.export import inference
from harness.models.resnet import serving
from harness.models.resnet.config import ResNetConfig, ServingConfig
from harness.models.resnet.flags import define_flags
from harness.models.resnet.spec import plan
from harness.training import options
from tests.support.processes import ROOT


def planned(line, ranks=1):
    flags = app.parse(define_flags, line.split() if isinstance(line, str) else line)
    job = plan(flags, ranks)
    return flags, job, options.read(flags)


BENCHMARK = "--mode training_benchmark --batch_size 8 "


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--use_tf_amp --use_xla --use_cosine_lr", {"amp": True, "xla": True, "cosine_lr": True}),
        ("--nouse_tf_amp --nouse_xla --nouse_dali", {"amp": False, "xla": False, "dali": False}),
        ("--use_cosine --cosine --amp false", {"cosine_lr": True, "amp": False}),
        ("--precision fp16", {"manual_fp16": True, "static_loss_scale": -1}),
        ("--precision=fp16 --use_static_loss_scaling", {"static_loss_scale": 256}),
        ("--use_static_loss_scaling --loss_scale 128", {"static_loss_scale": 128}),
        ("--nouse_static_loss_scaling --loss_scale 128", {"static_loss_scale": -1}),
        (
            "--amp --static_loss_scale -1 --run_iter -1",
            {"static_loss_scale": -1, "run_steps": None},
        ),
        ("--use_auto_loss_scaling --use_fast_math", {"init_loss_scale": 2**15}),
        ("--label_smooth 0.1 --num_i 7 --disp 3", {"label_smoothing": 0.1, "num_train_steps": 7}),
        ("--results_dir r --model_dir m", {"output_dir": "m", "dllog_path": "r/log.json"}),
        ("", {"output_dir": ".", "dllog_path": "log.json"}),  # As in the original.
        ("--output_dir o", {"output_dir": "o", "dllog_path": "o/log.json"}),
    ],
)
def test_spellings(line, expected):
    flags, _, _ = planned(BENCHMARK + line)
    assert {name: flags[name].value for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--mode=train --batch_size=2", "--mode=train .*--data_dir"),
        ("--mode=training_benchmark", "--batch_size is required"),
        (
            "--mode=train --batch_size=2 --data_dir=nowhere",
            "--data_dir: nowhere .*not a local directory",
        ),
        (BENCHMARK + "--lr 0.1", "--lr could mean --lr_init or --lr_warmup_epochs"),
        (BENCHMARK + "--arch=vgg", "--arch=vgg.*one of resnet18"),
        (BENCHMARK + "--static_loss_scale=0", "must be positive"),
        (BENCHMARK + "--model_dir=hdfs://name/run", "--model_dir=hdfs://name/run is a URL"),
    ],
)
def test_mistakes(line, message):
    with pytest.raises(InputError, match=message):
        planned(line)


def test_an_epoch_is_the_same_in_either_unit(resnet):
    _, job, options = planned(resnet.flags("--num_iter=500", "--run_iter=30"), ranks=2)
    assert (job.logged_settings["steps_per_epoch"], options.num_train_steps, options.run_steps) == (
        5,
        500,
        30,
    )


def test_lars_takes_mlperfs_rate_unless_one_is_given():
    rates = [
        planned(f"{BENCHMARK} --optimizer=lars {extra}", ranks)[1].logged_settings[
            "effective_learning_rate"
        ]
        for extra, ranks in (("", 1), ("", 2048), ("", 4096), ("--lr_init=3.2", 1))
    ]
    assert rates == [10, 25, 31.2, 0.1]


@pytest.mark.parametrize("path", sorted(ROOT.glob("flags/*res*.flags")), ids=lambda path: path.stem)
def test_recipes_load(path, resnet, caplog):
    line = [f"--flagfile={path}", f"--data_dir={resnet.data}", "--num_train_examples=1281167"]
    _, job, options = planned(line, ranks=8)
    assert job.train and job.eval and options.num_train_steps >= 150
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


# The published sizes for 1,000 classes.
@pytest.mark.parametrize(
    ("arch", "parameters"),
    [
        ("resnet18", 11_689_512),
        ("resnet34", 21_797_672),
        ("resnet50", 25_557_032),
        ("resnet101", 44_549_160),
        ("resnet152", 60_192_808),
    ],
)
def test_sizes(arch, parameters):
    with tf.Graph().as_default():
        graph = serving.from_pixels(ResNetConfig(arch, 1000, arch), ServingConfig(32))
        inference.build(graph)
        assert sum(v.shape.num_elements() for v in tf.trainable_variables()) == parameters
