"""Starting the cluster of `slurm_cluster.sh`, and typing commands on its head node."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from runs import ROOT, command, wait_until

_UNSHARE = ["unshare", "-nmupf", "--mount-proc", "--kill-child"]


def obstacle():
    """Why the cluster cannot start here."""
    if missing := [name for name in ("slurmctld", "slurmd", "sbatch", "munged", "ip") if not shutil.which(name)]:
        return f"needs {', '.join(missing)}: apt-get install slurm-wlm munge iproute2"
    if os.geteuid() or subprocess.run([*_UNSHARE, "true"], check=False).returncode:
        return "needs root, with the right to make namespaces"
    return None


class Slurm:
    def __init__(self, folder, init):
        self._folder, self._init = folder, init

    def run(self, *words, cwd="/", check=True):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = {"SLURM_CONF": str(self._folder / "slurm.conf"), "PATH": path, "OMP_NUM_THREADS": "1"}
        done = command(
            "nsenter", "-t", self._init.pid, "-n", "-m", "-u", "-p", "env", "-C", cwd, *words, env=environment
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def submit(self, *words, cwd):
        return re.search(r"Submitted batch job (\d+)", self.run(*words, cwd=cwd).stdout)[1]

    def show(self, job):
        return dict(re.findall(r"(\S+?)=(\S*)", self.run("scontrol", "show", "job", job).stdout))

    def wait_for_end(self, job, timeout=500):
        wait_until(lambda: not self.run("squeue", "-h", "-j", job).stdout.strip(), timeout, pause=0.5)
        time.sleep(0.5)  # a job that requeues itself leaves the queue for a moment
        return self.show(job)

    def processes(self):
        return self._init.children(recursive=True)

    def kill_node(self, number):
        """Every process in its network, slurmd included."""
        network, doomed = os.stat(f"/proc/{self._init.pid}/root{self._folder}/net{number}").st_ino, []
        for process in self.processes():
            with suppress(OSError):
                doomed += [process] * (os.stat(f"/proc/{process.pid}/ns/net").st_ino == network)
        for action in (psutil.Process.suspend, psutil.Process.kill):  # so that none sees another end
            for process in doomed:
                with suppress(psutil.NoSuchProcess):
                    action(process)

    def start_node(self, number):
        node = f"nsenter --net=net{number} unshare --uts bash -c 'hostname node{number}; slurmd -c -N node{number}'"
        self.run("bash", "-c", f"{node} >/dev/null 2>&1", cwd=self._folder)


@contextmanager
def cluster():
    with tempfile.TemporaryDirectory(prefix="slurm") as name:  # short, since it holds sockets
        folder = Path(name)
        with psutil.Popen([*_UNSHARE, "bash", ROOT / "tests/support" / "slurm_cluster.sh", folder]) as holder:
            try:
                wait_until(lambda: (folder / "started").exists() or holder.poll() is not None, 30)
                assert holder.poll() is None, "the cluster did not start"
                (init,) = holder.children()
                slurm = Slurm(folder, init)
                wait_until(lambda: slurm.run("sinfo", "-hNp", "low", "-o%t", check=False).stdout == "idle\nidle\n", 60)
                yield slurm
            finally:
                inside = holder.children() if holder.poll() is None else []
                holder.kill()
                psutil.wait_procs(inside, 30)


@contextmanager
def required_cluster():
    if reason := obstacle():
        (pytest.fail if os.environ.get("SHARDTUNE_REQUIRE_SLURM") else pytest.skip)(reason)
    with cluster() as running:
        yield running
