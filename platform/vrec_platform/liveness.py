"""Whether the process of a run still lives, since a killed one cannot say that it has ended."""

import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

import psutil

HEARTBEAT_SECONDS = 30


def this_process() -> dict[str, str]:
    """Tags from which another process can tell whether this one still lives."""
    owner = [_process_table(), os.getpid(), psutil.Process().create_time()]
    return {"vrec.owner": json.dumps(owner), "vrec.heartbeat": str(int(time.time()))}


def is_alive(tags: dict[str, str]) -> bool:
    table, pid, created = json.loads(tags["vrec.owner"])
    if table != _process_table():
        return time.time() - int(tags["vrec.heartbeat"]) < 4 * HEARTBEAT_SECONDS
    try:
        process = psutil.Process(pid)
        return abs(process.create_time() - created) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _process_table() -> str:
    """Where a process id has meaning. A container may share its host's name but not its processes."""
    with suppress(OSError):  # only Linux has namespaces
        return f"{socket.gethostname()} {Path('/proc/self/ns/pid').readlink()}"
    return socket.gethostname()
