"""What a cached wheel of Horovod is bound to."""

import importlib.machinery

import pytest

from harness.cluster.horovod_build import patches, toolchain
from harness.errors import InputError


@pytest.fixture
def key(tmp_path, monkeypatch):
    """The cache key, given a toolkit whose nvcc only answers questions."""
    for name in ("bin", "include"):
        (tmp_path / name).mkdir()
    (tmp_path / "include/nccl.h").write_text("#define NCCL_MAJOR 2\n#define NCCL_MINOR 9\n")
    for name in ("HOROVOD_CUDA_HOME", "HOROVOD_NCCL_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def found(release, known, wanted=""):
        (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'release {release}, {known}'")
        (tmp_path / "bin/nvcc").chmod(0o755)
        monkeypatch.setenv("HOROVOD_BUILD_CUDA_CC_LIST", wanted)
        return toolchain.detect().cache_key

    return found


def test_the_key_has_cudas_version_and_architectures(key):
    assert key("12.8", "sm_70 sm_100 sm_90").endswith("nccl_2.9-cuda_12.8-sm_70_90_100")
    assert key("13.0", "sm_80 sm_90 sm_100", "90, 80").endswith("cuda_13.0-sm_80_90")
    with pytest.raises(InputError, match=r"CC_LIST=70 .*cannot compile.* 80,90"):
        key("13.0", "sm_80 sm_90", "70")


def test_a_horovod_without_our_launcher_is_noticed(tmp_path, monkeypatch):
    assert patches.find_launcher_fault() is None
    other = importlib.machinery.ModuleSpec("horovod", None, origin=str(tmp_path / "__init__.py"))
    monkeypatch.setattr("importlib.util.find_spec", lambda name: other)
    assert "harness.install_horovod" in patches.find_launcher_fault()[1]
