"""Real SLURM daemons with two nodes, in namespaces that have only loopback and end with the test."""

import os
import re
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.helpers import need, run_process, wait_for

NODES = {"first": 17001, "second": 17002}
# SLURM resolves no address on a machine that has only 127.0.0.1.
START = """
ip link set lo up && ip address add 127.0.0.2/8 dev lo && mungekey --create --keyfile=munge.key || exit
munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=seed &
while [ ! -S munge.socket ]; do sleep 0.1; done
slurmctld -D -c &
for node in "$@"; do slurmd -D -N "$node" & done
wait
"""


def _configuration(folder):
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "longtail",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "SlurmctldPort": 17000,
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge.socket,cred_expire=5",  # a requeued job waits this long
        # If the order to end a job times out, SLURM repeats it a minute later, when the job has already restarted.
        "MessageTimeout": 60,
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": f"{folder}/spool-%n",
        "SlurmctldPidFile": f"{folder}/controller.pid",
        "SlurmdPidFile": f"{folder}/%n.pid",
        "ProctrackType": "proctrack/linuxproc",
        "TaskPlugin": "task/none",
        "MpiDefault": "none",
        "MailProg": "/bin/true",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_CPU",
        "SlurmdParameters": "config_overrides",
        "SchedulerParameters": "sched_interval=1,batch_sched_delay=0",
        "PreemptType": "preempt/partition_prio",
        "PreemptMode": "REQUEUE",
    }
    lines = [f"{key}={value}" for key, value in settings.items()]
    lines += [
        f"NodeName={name} NodeHostname={host} NodeAddr=127.0.0.1 Port={port} CPUs=1" for name, port in NODES.items()
    ]
    lines += [
        "PartitionName=cheap Nodes=ALL Default=YES PriorityTier=1",
        "PartitionName=urgent Nodes=ALL PriorityTier=2",
    ]
    return "\n".join(lines) + "\n"


class Cluster:
    def __init__(self, folder, holder):
        self.folder, self._holder = folder, holder

    @property
    def enter(self):
        """The words that put a command on the cluster's network."""
        return ["nsenter", f"--net=/proc/{self._holder}/ns/net"]

    @property
    def environment(self):
        places = {"SLURM_CONF": self.folder / "slurm.conf", "SLURM_TMPDIR": self.folder, "XDG_STATE_HOME": self.folder}
        return {name: str(place) for name, place in places.items()} | {"GLOO_SOCKET_IFNAME": ""}

    def run(self, *command, check=True, **options):
        answer = run_process(*self.enter, *command, env=os.environ | self.environment, **options)
        assert not check or answer.returncode == 0, answer.stderr
        return answer.stdout

    def job(self, job_id):
        return dict(re.findall(r"(\w+)=(\S*)", self.run("scontrol", "show", "job", job_id)))

    def wait_until_over(self, job_id):
        wait_for(lambda: not self.run("squeue", "--noheader", "--job", job_id), seconds=300)
        return self.job(job_id)


@contextmanager
def slurm_cluster():
    programs = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter")
    need(os.geteuid() == 0 and all(map(shutil.which, programs)), "root, slurm-wlm, munge and iproute2")
    with tempfile.TemporaryDirectory(prefix="slurm") as name, (Path(name) / "daemons.log").open("w") as log:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "slurm.conf").write_text(_configuration(folder))
        namespaces = ["unshare", "--net", "--pid", "--mount-proc", "--kill-child"]
        environment = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        holder = subprocess.Popen(
            [*namespaces, "bash", "-c", START, "start", *NODES], cwd=folder, env=environment, stdout=log, stderr=log
        )
        try:
            cluster = Cluster(folder, holder.pid)
            wait_for((folder / "controller.pid").exists, 60)
            wait_for(
                lambda: cluster.run("sinfo", "-h", "-p", "cheap", "-t", "idle", "-o", "%D", check=False).strip() == "2",
                60,
            )
            yield cluster
        finally:
            holder.kill()
            holder.wait()
