"""These tests start Ray as its own commands do, so they refuse to run outside private namespaces."""

import os
import socket
import subprocess

import psutil
import pytest


@pytest.fixture(scope="session", autouse=True)
def _private_namespaces():
    interfaces = {name for name, state in psutil.net_if_stats().items() if state.isup}
    family = {process.pid for process in psutil.Process().parents()} | {os.getpid()}
    if interfaces != {"lo"} or set(psutil.pids()) != family or socket.gethostname() != "localhost":
        pytest.exit("Run these tests with `make test-cluster`.", returncode=2)
    # Ray and sshd keep their state here, and it goes with the mount namespace.
    subprocess.run("mount -t tmpfs none /run && mkdir /run/sshd /run/ray", shell=True, check=True)
    os.environ["RAY_TMPDIR"] = "/run/ray"
