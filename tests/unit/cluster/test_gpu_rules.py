"""Adasum's rules with NCCL, and telling Slurm from MPI."""

import logging

import pytest

from harness.cluster.horovod_backend import check_adasum
from harness.errors import InputError
from harness.host import launchers


@pytest.mark.parametrize(
    ("local_sizes", "with_nccl", "is_allowed"),
    [
        ([4] * 4, False, True),
        ([3] * 6, False, False),
        ([3] * 6, True, True),
        ([4] * 12, True, False),
        ([1, 3, 3, 3], True, False),
    ],
)
def test_adasum_counts_hosts_with_nccl_and_ranks_without(local_sizes, with_nccl, is_allowed):
    if is_allowed:
        check_adasum(local_sizes, with_nccl)
    else:
        with pytest.raises(InputError, match=r"--use_adasum .*power of 2"):
            check_adasum(local_sizes, with_nccl)


def test_adasum_on_one_host_with_nccl_is_warned_of(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("harness"), "propagate", True)
    check_adasum([8] * 8, with_nccl=True)
    assert "only between hosts" in caplog.text


def test_srun_with_pmi2_is_not_taken_for_mpi():
    step = {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4", "SLURM_LOCALID": "1"}
    step |= {"SLURM_NODEID": "1", "SLURM_STEP_TASKS_PER_NODE": "2(x2)"}
    step |= {"PMI_RANK": "3", "PMI_SIZE": "4"}
    assert launchers.detect(step) == launchers.Launch("srun", 3, 4, 1, 2)
    mpiexec = {**step, "MPI_LOCALRANKID": "3", "MPI_LOCALNRANKS": "4"}
    assert launchers.detect(mpiexec) == launchers.Launch("MPI", 3, 4, 3, 4)
