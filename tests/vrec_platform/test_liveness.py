import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from vrec_platform.liveness import is_alive

OWNER = "import json, vrec_platform.liveness as l; print(json.dumps(l.this_process()), flush=True); input()"
CONTAINED = ["unshare", "--pid", "--fork", "--mount-proc"]


@contextmanager
def owner(*prefix):
    """The tags of a process that lives as long as the block."""
    command = [*prefix, sys.executable, "-c", OWNER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield json.loads(process.stdout.readline())
        process.communicate(b"\n")


def test_the_end_of_a_process_on_this_machine_is_seen_at_once():
    with owner() as tags:
        assert is_alive(tags)
    assert not is_alive(tags)


def test_a_process_in_a_container_with_its_hosts_name_lives_while_its_heart_beats():
    if not shutil.which("unshare") or subprocess.run([*CONTAINED, "true"], check=False).returncode:
        pytest.skip("this user cannot make a process namespace")
    with owner(*CONTAINED) as tags:
        assert is_alive(tags)
    assert not is_alive(tags | {"vrec.heartbeat": str(int(time.time()) - 121)})
