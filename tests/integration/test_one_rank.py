"""The stand-ins with which `harness.verify` runs a distributed script as one rank."""

import json

import pytest

from harness.host import launchers
from harness.verify.probe import one_rank
from tests.support.old_code import SCRIPTS, legacy, printed
from tests.support.processes import ROOT, Command

pytestmark = pytest.mark.xdist_group("one_rank")
TOUR, HOME = SCRIPTS / "one_rank_tour.py", ROOT / "harness/verify"


@pytest.fixture(scope="module")
def with_horovod(tmp_path_factory):
    return legacy("--tf2", TOUR, "real", HOME, cwd=tmp_path_factory.mktemp("tour")).ok()


def test_the_stand_in_computes_what_horovod_does(with_horovod):
    (real,), (ours,) = printed(with_horovod, "real"), printed(with_horovod, "stand_in")
    assert ours == real
    tables = {tuple(x) for name, x in real.items() if name.endswith((": table:0", ": table"))}
    # Of the nine jobs, only those with compression and with Adasum repeat another.
    assert len(tables) == 7


def test_an_old_tensorflow_without_horovod_gets_the_stand_in(with_horovod, old_python, tmp_path):
    (tmp_path / "horovod").mkdir()  # A folder of that name is not the package.
    command = Command(old_python, TOUR, "absent", HOME, cwd=tmp_path, env={"PYTHONPATH": "."})
    (real,), (old,) = (
        printed(with_horovod, "real"),
        printed(done := command.result().ok(), "absent"),
    )
    assert set(old) == {name for name in real if not name.startswith(("tape", "fit averaged"))}
    for name, values in old.items():
        assert values == pytest.approx(real[name], abs=1e-6), name
    assert printed(done, "sagemaker") == [old["session plain: table:0"][-12:]]
    elastic, spark, passes = printed(done, "refused")
    assert "horovod.tensorflow.elastic" in elastic and "horovod.spark" in spark
    assert "backward_passes_per_step" in passes and "Install" in passes


def test_no_launcher_reaches_the_child():
    kept = {"PATH": "/bin", "SLURM_TMPDIR": "/a", "HOROVOD_FUSION_THRESHOLD": "0", "RANKING": "1"}
    cluster = {"cluster": {"worker": ["a:1", "b:1"]}, "task": {"type": "worker", "index": 1}}
    jobs = [dict(zip(names, "1212", strict=True)) for names in launchers._VARIABLES.values()]
    for job in [*jobs, {"TF_CONFIG": json.dumps(cluster)}]:
        assert launchers.detect(job).size == 2
        assert one_rank.environment({**job, **kept}) == kept


def test_sagemaker_is_left_with_one_host():
    hosts = {"hosts": ["algo-1", "algo-2"], "current_host": "algo-2"}
    found = one_rank.environment(
        {
            "SM_CURRENT_HOST": "algo-2",
            "SM_HOSTS": json.dumps(hosts["hosts"]),
            "SM_RESOURCE_CONFIG": "{damaged",
            "SM_TRAINING_ENV": json.dumps({"is_master": False, "resource_config": hosts}),
        }
    )
    assert (found["SM_HOSTS"], found["SM_RESOURCE_CONFIG"]) == ('["algo-2"]', "{damaged")
    alone = {"is_master": True, "resource_config": {**hosts, "hosts": ["algo-2"]}}
    assert json.loads(found["SM_TRAINING_ENV"]) == alone
