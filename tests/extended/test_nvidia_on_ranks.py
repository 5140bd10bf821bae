"""Runs NVIDIA's own BERT and ResNet on 2 ranks, and builds their steps on each of 8 null GPUs.

They run only if OLD_PROGRAMS_DIR names a directory for the code, which is cloned from GitHub.
"""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from benchmarks.tf1_programs.programs import PROGRAMS
from benchmarks.tf1_programs.workspace import Workspace, arguments
from tests.support.processes import ROOT
from tools.null_gpu import driver

pytestmark = pytest.mark.ranks

# The flags that each program gets besides its usual ones: on a CPU, and on GPUs.
_LAMB = "--horovod --optimizer_type=lamb --num_accumulation_steps=2 --nodo_eval"
_FLAGS = {
    "nvidia_bert": (_LAMB, f"{_LAMB} --amp --use_xla"),
    "nvidia_resnet": ("--mode=train", "--mode=train --amp --xla --data_format=NCHW"),
}


def lay_out(downloads, scratch, name, on_gpus):
    """Returns the program's directory, its environment variables and its command line."""
    folder, env = Workspace(downloads, None).lay_out(PROGRAMS[name], True, scratch)
    return folder, env, arguments(f"{PROGRAMS[name].command} {_FLAGS[name][on_gpus]}", scratch)


def launch(ranks, command, folder, env):
    launcher = [sys.executable, "-m", "horovod.runner.launch", "--gloo", "--start-timeout=900"]
    whole = [*launcher, "-np", str(ranks), sys.executable, "-m", "harness.legacy", *command]
    done = subprocess.run(whole, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.parametrize("name", _FLAGS)
def test_two_ranks_train_to_finite_weights(downloads, tmp_path, name):
    from harness.compat import tf

    folder, env, command = lay_out(downloads, tmp_path, name, on_gpus=False)
    launch(2, command, folder, env)
    saved = tf.train.load_checkpoint(str(folder / "run"))
    assert saved.get_tensor("global_step") >= 6
    assert all(np.isfinite(saved.get_tensor(x)).all() for x in saved.get_variable_to_shape_map())


@pytest.mark.parametrize("name", _FLAGS)
def test_each_of_eight_ranks_builds_its_step_on_a_gpu_of_its_own(downloads, tmp_path, name):
    folder, env, command = lay_out(downloads, tmp_path, name, on_gpus=True)
    for first in ("data/pretraining/part-0", "data/records/train-00000-of-00002"):
        for number in range(2, 8):  # Both programs want a file for each rank.
            shutil.copy(tmp_path / first, tmp_path / f"{first}-{number}")
    env |= driver.environment(driver.build(tmp_path), 8, tmp_path / "driver.log")
    env["TF_FORCE_GPU_ALLOW_GROWTH"] = "true"  # A null GPU's memory is the host's.
    env["PYTHONPATH"] += f":{ROOT}"
    command = [word for word in command if word != "--cpu"]
    launch(8, ["-m", "tools.null_gpu.first_step", str(tmp_path), *command], folder, env)
    usage = driver.usage(tmp_path / "driver.log")
    reports = (json.loads((tmp_path / f"rank-{n}.json").read_text()) for n in range(8))
    assert [list(usage[x["process"]]) for x in reports] == [[n] for n in range(8)]
