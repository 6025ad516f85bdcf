"""A copy of the source that plans and schedules for GPUs, but computes on CPUs."""

import json
import shutil
from pathlib import Path

import vrec
import vrec_platform

_PATCHES = {
    "cluster.py": """
def machines(device="auto", list_machines=machines):
    connect()  # Only Ray knows of the logical GPUs.
    return list_machines(device)
""",
    "train/rendezvous.py": """
def _join(config, join=_join):
    join(OneMachineConfig(config.file, "gloo"))
""",
    "train/worker.py": """
def _load_task(pickled_task, load_task=_load_task):
    import json
    from dataclasses import replace

    task = load_task(pickled_task)
    record = {"stage": task.job.stage.name, "pid": os.getpid(), "gpu_ids": ray.get_gpu_ids()}
    with open(os.environ["VREC_TEST_DIRECTORY"] + "/tasks.jsonl", "a") as file:
        file.write(json.dumps(record) + "\\n")
    compute = task.job.compute.model_copy(update={"device": "cpu", "precision": "fp32"})
    return replace(task, job=replace(task.job, compute=compute))
""",
}


def create_environment(directory, gpu_count, patches):
    """Return the environment of a command that runs the copy. `patches` is code to append, by module file."""
    source = directory / "source"
    for package in (vrec, vrec_platform):
        shutil.copytree(package.__path__[0], source / package.__name__)
    for name, code in [*_PATCHES.items(), *patches.items()]:
        with (source / "vrec_platform" / name).open("a") as file:
            file.write(code)
    return {
        "PYTHONPATH": str(source),
        "RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": gpu_count, "GPU": gpu_count}),
        "VREC_TEST_DIRECTORY": str(directory),
    }


def read_tasks(directory):
    """Return the stage, process id and GPU ids of each task that a worker has started."""
    file = Path(directory, "tasks.jsonl")
    return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
