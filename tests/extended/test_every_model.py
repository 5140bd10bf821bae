"""Costly tests of tests/integration, on the models and settings that they leave out there."""

import itertools

import pytest

from tests.integration import (
    test_gpu_agreement,
    test_gpu_ranks,
    test_gpu_steps,
    test_onednn,
    test_programs,
)
from tests.support.detection_jobs import MaskRcnnJob, SsdJob
from tests.support.image_jobs import ConvnetJob, ResNetJob
from tests.support.jobs import Job
from tests.support.own_jobs import ModelJob, PlainJob
from tests.support.text_jobs import ClassifierJob, SquadJob

JOBS = (
    Job,
    ClassifierJob,
    SquadJob,
    ResNetJob,
    ConvnetJob,
    SsdJob,
    MaskRcnnJob,
    ModelJob,
    PlainJob,
)
STEPS = set(itertools.product(test_gpu_steps.STEPS, test_gpu_steps.TYPES))
# TensorFlow has no rewrite to bfloat16 for a user's model.
STEPS -= {*test_gpu_steps.QUICK, ("own_model", "bfloat16")}
KERNELS = set(itertools.product(test_onednn.JOBS, ("AVX2", "ALL")))
KERNELS -= {("resnet", "AVX2"), ("convnet", "ALL")}


@pytest.mark.parametrize("kind", JOBS)
def test_eight_gpus(null_gpus, tmp_path, kind):
    test_gpu_ranks.test_each_rank_builds_its_step_on_a_gpu_of_its_own(null_gpus, tmp_path, kind, 8)


def test_an_old_script_on_eight_gpus(null_gpus, tmp_path):
    test_gpu_ranks.test_an_old_script_gets_the_gpu_of_its_local_rank(null_gpus, tmp_path, 8)


def test_two_ranks_compile_berts_update_alike(null_gpus, tmp_path):
    bert = test_gpu_agreement.bert
    test_gpu_agreement.test_two_ranks_compile_the_same_update(null_gpus, tmp_path, bert)


@pytest.mark.parametrize("case", sorted(STEPS), ids="-".join)
def test_a_gpu_step(null_gpus, tmp_path, case):
    test_gpu_steps.test_a_gpu_step_is_narrow_compiled_fed_and_deterministic(
        null_gpus, tmp_path, *case
    )


@pytest.mark.parametrize("name", ["resnet_qdq", "ssd", "mask_rcnn"])
def test_determinism_without_xla(null_gpus, tmp_path, name):
    test_gpu_steps.test_without_xla_every_kernel_allows_determinism(null_gpus, tmp_path, name)


@pytest.mark.parametrize("case", [(Job, "float16", 2e-2), (ResNetJob, "float32", 1e-3)])
def test_the_stored_hlo(null_gpus, tmp_path, case):
    test_gpu_steps.test_the_stored_hlo_gives_tensorflows_outputs(null_gpus, tmp_path, *case)


@test_onednn.pytestmark
@pytest.mark.parametrize("case", sorted(KERNELS), ids="-".join)
def test_reference_kernels(tmp_path, case):
    test_onednn.test_no_program_takes_a_reference_kernel(tmp_path, *case)


def test_an_install_from_git(tmp_path):
    test_programs.test_an_install_runs_the_main_job_beside_a_users_own_modules(tmp_path, "git")
