"""A real Slurm cluster of two nodes, each with two GPUs that are only names."""

import os
import re

from tests.support.nodes import Network, require
from tests.support.processes import wait_until

NODES = ("node1", "node2")
_CONFIG = """
ClusterName=test
SlurmctldHost=node1
SlurmUser=root
AuthInfo=cred_expire=10
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=60
GresTypes=gpu
NodeName=node[1-2] CPUs=2 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


class Slurm(Network):
    def __init__(self):
        require("munged", "slurmctld", "slurmd", "sbatch")
        super().__init__(*NODES)

    def __enter__(self):
        self.nodes, key = [self.add(name) for name in NODES], os.urandom(32).hex()
        for node in self.nodes:
            node.shell(
                f"mkdir -p /etc/slurm /run/state; echo '{_CONFIG}' > /etc/slurm/slurm.conf\n"
                "mknod /run/gpu0 c 1 3; mknod /run/gpu1 c 1 5\n"
                "echo 'Name=gpu File=/run/gpu[0-1]' > /etc/slurm/gres.conf\n"
                f"umask 077; echo {key} > /run/key\n"
                "munged --force --key-file=/run/key --log-file=/run/log --seed-file=/run/seed\n"
            )
        self.run("slurmctld -L /run/slurmctld.log")
        for node in self.nodes:
            node.shell("slurmd -L /run/slurmd.log")
        wait_until(lambda: self.run("sinfo --noheader -p usual --format=%t").split() == ["idle"])
        return self

    def run(self, line):
        return self.nodes[0].shell(line)

    def start(self, *command, env=None):
        return self.nodes[0].start(*command, env=env)

    def job(self, number):
        return dict(re.findall(r"(\w+)=(\S*)", self.run(f"scontrol show job {number}")))
