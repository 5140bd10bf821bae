"""The manifests of deploy/kubernetes: their schemas, and their commands in namespaces."""

import contextlib
import shutil
import signal

import kubernetes_validate
import psutil
import pytest
import yaml

from tests.support.nodes import Network, require
from tests.support.processes import ROOT, wait_until

VERSION = "1.31"
LENGTH = ("--intra_op_threads=1", "--save_checkpoints_steps=0", "--num_train_steps=30")
SLOW = "--pre_allreduce_callbacks=tests.support.callbacks:slow"


def manifest(name):
    return list(yaml.safe_load_all((ROOT / "deploy/kubernetes" / name).read_text()))


def validate(resource):
    kubernetes_validate.validate(resource, VERSION, strict=True)


def test_the_indexed_job_fits_the_schema_and_agrees_with_itself():
    service, job = manifest("indexed-job.yaml")
    validate(service)
    validate(job)
    spec, name = job["spec"], job["metadata"]["name"]
    env = {x["name"]: x.get("value") for x in spec["template"]["spec"]["containers"][0]["env"]}
    assert spec["completions"] == spec["parallelism"] == int(env["WORLD_SIZE"])
    assert spec["template"]["spec"]["subdomain"] == service["metadata"]["name"]
    assert env["MASTER_ADDR"] == f"{name}-0.{service['metadata']['name']}"
    assert list(service["spec"]["selector"].values()) == [name]
    spec["podFailurePolicies"] = spec.pop("podFailurePolicy")
    with pytest.raises(kubernetes_validate.ValidationError):
        validate(job)


def test_the_mpi_jobs_pods_fit_the_schema_and_its_ranks_the_slots():
    (job,) = manifest("mpi-job.yaml")
    roles = job["spec"]["mpiReplicaSpecs"]
    for role in roles.values():
        validate({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **role["template"]})
    command = roles["Launcher"]["template"]["spec"]["containers"][0]["command"]
    slots = job["spec"]["slotsPerWorker"] * roles["Worker"]["replicas"]
    assert int(command[command.index("-np") + 1]) == slots


def command_of(container, job):
    """With the test's directory as the shared volume."""
    (job.root / "job.flags").write_text("\n".join(job.flags(*LENGTH, SLOW)))
    words = [*container["command"], *container.get("args", ())]
    return [word.replace("/shared", str(job.root)) for word in words]


def assert_resumed_bit_equal(job, stops):
    assert len(job.out.steps()) == stops + 1 and job.out.column("step") == list(range(1, 31))
    job.attempt_ranks(2, *LENGTH, out="straight").ok()
    assert job.out.bits() == job.output("straight").bits()


@pytest.mark.ranks
@pytest.mark.faults
def test_an_indexed_job_survives_the_pre_emption_of_a_pod(job):
    require()
    spec = manifest("indexed-job.yaml")[1]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    env = {x["name"]: x.get("value", "a Job's UID") for x in container["env"]}
    env |= {"WORLD_SIZE": "2", "STEP_SECONDS": "0.1"}
    ignored = [x["onExitCodes"]["values"] for x in spec["podFailurePolicy"]["rules"][1:2]]

    @contextlib.contextmanager
    def pods():
        with Network("bert-0.bert", "bert-1.bert") as network:
            yield [
                network.add(name).start(
                    *command_of(container, job), env={**env, "JOB_COMPLETION_INDEX": str(index)}
                )
                for index, name in enumerate(network.addresses)
            ]

    with pods() as (first, second):
        first.wait_for(job.third_step)
        second.process.children()[0].terminate()
        assert ignored == [[first.result().status]] == [[second.result().status]]
    with pods() as (first, second):
        first.result().ok().says("Resuming from", "ranks 2")
        second.result().ok()
    assert_resumed_bit_equal(job, stops=1)


@pytest.mark.ranks
@pytest.mark.faults
def test_an_mpi_job_survives_the_pre_emption_of_a_worker_and_of_the_launcher(job):
    require("sshd", "mpirun", "pkill")
    roles = manifest("mpi-job.yaml")[0]["spec"]["mpiReplicaSpecs"]
    launcher, worker = (x["template"]["spec"]["containers"][0] for x in roles.values())
    names = [f"bert-{role}.bert.default.svc" for role in ("launcher", "worker-0", "worker-1")]
    command = ["2" if word == "16" else word for word in command_of(launcher, job)]
    # What the operator provides: a key, the list of workers, and Open MPI's settings.
    key, hostfile = job.root / "id_ecdsa", "".join(f"{name} slots=1\n" for name in names[1:])
    env = {
        "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
        "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
        "OMPI_MCA_plm_rsh_args": "-o ConnectionAttempts=10",
        "STEP_SECONDS": "0.1",
    }

    def pod(name):
        node = network.add(name)
        shutil.copy(ROOT / "deploy/gpu/ssh.conf", node.path("/etc/ssh/ssh_config.d/harness.conf"))
        node.shell(
            f"[ -f {key} ] || ssh-keygen -q -t ecdsa -N '' -f {key}\n"
            f"mkdir -m 777 ~/.ssh; cp {key} ~/.ssh; cp {key}.pub ~/.ssh/authorized_keys\n"
            f"mkdir -p /etc/mpi; printf '{hostfile}' > /etc/mpi/hostfile"
        )
        if "worker" in name:
            network.enter_context(node.start(*worker["command"])).wait_for("listening")
        return node

    def has_no_ranks(node):
        with contextlib.suppress(psutil.NoSuchProcess):
            return not any("harness" in " ".join(x.cmdline()) for x in node.processes())

    with Network(*names) as network:
        head, *workers = map(pod, names)
        with head.start(*command, env=env) as running:
            running.wait_for(job.third_step)
            workers[1].start(*worker["lifecycle"]["preStop"]["exec"]["command"]).result().ok()
            workers[1].close()
            assert running.result().says("which is saved").status != 0
        wait_until(lambda: has_no_ranks(workers[0]))
        workers[1] = pod(names[2])
        with head.start(*command, env=env) as running:
            running.wait_for("attempt : 2")
            running.process.children()[0].terminate()
            running.result().fails("which is saved", status=128 + signal.SIGTERM)
        wait_until(lambda: all(map(has_no_ranks, workers)))
        head.start(*command, env=env).result().ok()
    assert_resumed_bit_equal(job, stops=2)
