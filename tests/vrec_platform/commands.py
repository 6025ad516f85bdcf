"""Calling the real command line, each call with its own embedded Ray."""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil

from tests.servers import kill_with_children

# Every stage of VRec, in seconds.
SMALL = [
    *(
        "data.max_train_rows=1500",
        "data.max_eval_rows=203",
        "model.reasoning_steps=2",
        "model.scratch.width=64",
    ),
    *(
        "warmup.epochs=3",
        "warmup.learning_rate=0.002",
        "warmup.batch_size=32",
        "pretrain.epochs=1",
        "joint.epochs=1",
    ),
    "sasrec.schedule.epochs=1",
]


class Command:
    def __init__(self, folder, *arguments, **environment):
        self._output = [folder / f"{name}-{time.monotonic_ns()}" for name in ("stdout", "stderr")]
        with self._output[0].open("w") as stdout, self._output[1].open("w") as stderr:
            command = [sys.executable, "-P", "-m", "vrec_platform", *map(str, arguments)]
            self.process = psutil.Popen(
                command, cwd=folder, env=os.environ | environment, stdout=stdout, stderr=stderr
            )

    stdout = property(lambda self: self._output[0].read_text())
    stderr = property(lambda self: self._output[1].read_text())

    def wait(self, watch=lambda process: None, seconds=600):
        """Wait for the end, showing `watch` each of the command's processes again and again."""
        deadline = time.monotonic() + seconds
        while self.process.poll() is None:
            if time.monotonic() > deadline:
                self.kill()
                raise subprocess.TimeoutExpired(self.process.args, seconds, stderr=self.stderr)
            for process in self.family():
                with suppress(psutil.Error):
                    watch(process)
            time.sleep(0.5)
        return self

    def until(self, condition, seconds=300):
        deadline = time.monotonic() + seconds
        while not condition():
            assert self.process.poll() is None, self.stderr
            assert time.monotonic() < deadline, self.stderr
            time.sleep(0.05)
        return self

    def family(self):
        with suppress(psutil.NoSuchProcess):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def kill(self):
        kill_with_children(self.process)

    def json(self):
        assert self.wait().process.returncode == 0, self.stderr
        return json.loads(self.stdout)


def vrec(folder, *arguments, **environment):
    return Command(folder, *arguments, "--json", **environment).json()
