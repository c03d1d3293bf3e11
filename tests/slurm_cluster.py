"""A real Slurm cluster with accounting, on loopback: two nodes of eight make-believe GPUs each."""

import getpass
import ipaddress
import os
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from fabricscope.ingest.kafka.broker.tether import tethered
from tests.environment import free_port, require
from tests.waiting import eventually

NODES = ["gpu01", "gpu02"]
_PROGRAMS = ("munged", "mariadbd", "mariadb-install-db", "slurmdbd", "slurmctld", "slurmd", "sacct", "sbatch")

_SHARED = """\
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket
SlurmUser={user}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
"""
_ACCOUNTING = """\
DbdHost=localhost
DbdPort={dbd}
PidFile={folder}/slurmdbd.pid
StorageType=accounting_storage/mysql
StorageHost=127.0.0.1
StoragePort={database}
StorageUser=slurm
StoragePass={password}
"""
_CLUSTER = """\
ClusterName=trial
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller}
SlurmdUser={user}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
StateSaveLocation={folder}/state
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
GresTypes=gpu
SlurmdTimeout=0
AccountingStorageType=accounting_storage/slurmdbd
AccountingStorageHost=127.0.0.1
AccountingStoragePort={dbd}
AccountingStoragePass={folder}/munge.socket
AccountingStorageTRES=gres/gpu
PartitionName=train Nodes=ALL Default=YES
"""


@dataclass(frozen=True)
class Slurm:
    folder: Path

    @property
    def environment(self):
        """What leads Slurm's commands to this cluster."""
        return {"SLURM_CONF": str(self.folder / "slurm.conf")}

    def run(self, *command, check=True, **environment):
        """The output of a command such as `sacct` or `scontrol`."""
        done = subprocess.run(
            command, env=os.environ | self.environment | environment, capture_output=True, text=True, cwd=self.folder
        )
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout

    def start_job(self, *flags):
        """The id of a job that sleeps, once it is running."""
        job = self.run("sbatch", "--parsable", "--requeue", *flags, "--wrap", "exec sleep 300").strip()
        self.wait_for(job, "RUNNING")
        return job

    def requeue(self, job):
        """Returns once it is running again, without the two minutes that Slurm would hold it."""
        self.run("scontrol", "requeue", job)
        self.wait_for(job, "PENDING")
        self.run("scontrol", "update", f"JobId={job}", "StartTime=now")
        self.wait_for(job, "RUNNING")

    def wait_for(self, job, state):
        """Until both the controller and the accounts say so."""
        eventually(lambda: self.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%T").strip() == state)
        eventually(lambda: self.run("sacct", "-nXP", "-j", job, "-o", "State").startswith(state))


@contextmanager
def slurm_cluster(absent=()):
    """Starts every daemon with state of its own, and stops them and their jobs. `absent` nodes have no daemon."""
    require(*_PROGRAMS)
    host = socket.gethostname()
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm's daemons listen where the host's name leads, and here that is not loopback")
    with ExitStack() as stack:
        # A socket's path must be short, which pytest's folders are not.
        slurm = Slurm(folder := Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-"))))
        # Their ports are held and never listened on, so the controller's calls reach no other program.
        held = {node: stack.enter_context(socket.socket()) for node in absent}
        for one in held.values():
            one.bind(("127.0.0.1", 0))
        ports = _configure(folder, host.partition(".")[0], {node: one.getsockname()[1] for node, one in held.items()})

        def start(name, *command):
            with_config = ["env", f"SLURM_CONF={folder}/slurm.conf", *command]
            stack.enter_context(tethered(with_config, folder / f"{name}.log"))

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start("munged", "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        database = ["--no-defaults", f"--datadir={folder}/database", f"--user={getpass.getuser()}"]
        database += ["--innodb-log-file-size=8M", "--innodb-flush-log-at-trx-commit=0"]
        slurm.run("mariadb-install-db", *database, "--skip-test-db")
        listening = ["--bind-address=127.0.0.1", f"--port={ports['database']}", f"--socket={folder}/database.socket"]
        start("mariadbd", "mariadbd", *database, *listening, f"--init-file={folder}/accounts.sql")
        eventually(lambda: "ready for connections" in (folder / "mariadbd.log").read_text())
        start("slurmdbd", "slurmdbd", "-D")
        eventually(lambda: _listens(ports["dbd"]))
        start("slurmctld", "slurmctld", "-D")
        eventually(lambda: _listens(ports["controller"]))
        for node in NODES:
            start(node, "slurmd", "-D", "-N", node)
        states = ("sinfo", "-h", "-n", ",".join(NODES), "-o", "%T %D")
        eventually(lambda: slurm.run(*states, check=False).split() == ["idle", str(len(NODES))])
        stack.callback(eventually, lambda: not slurm.run("squeue", "-h"))
        stack.callback(slurm.run, "scancel", "--partition=train")
        yield slurm


def _configure(folder, host, absent):
    ports = {name: free_port() for name in ("database", "dbd", "controller")}
    values = {"folder": folder, "host": host, "user": getpass.getuser(), "password": os.urandom(12).hex(), **ports}
    nodes = [
        f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={free_port()} CPUs=8 Gres=gpu:8" for node in NODES
    ]
    nodes += [f"NodeName={node} NodeHostname={host} NodeAddr=127.0.0.1 Port={port}" for node, port in absent.items()]
    files = {
        "munge.key": os.urandom(64).hex(),
        "slurmdbd.conf": (_SHARED + _ACCOUNTING).format(**values),
        "slurm.conf": (_SHARED + _CLUSTER).format(**values) + "\n".join(nodes) + "\n",
        "gres.conf": f"Name=gpu File={folder}/device[0-7]\n",
        "accounts.sql": f"GRANT ALL ON *.* TO slurm@localhost IDENTIFIED BY '{values['password']}';\n",
        **{f"device{number}": "" for number in range(8)},
    }
    for name, text in files.items():
        (folder / name).touch(0o600)
        (folder / name).write_text(text)
    for name in ("state", *NODES):
        (folder / name).mkdir()
    return ports


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
