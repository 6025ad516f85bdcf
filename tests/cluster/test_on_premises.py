"""on_premises.yaml for real: `ray up` over SSH to this machine, two submitted jobs, and `ray down`."""

import json
import os
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest
import yaml
from mlflow import MlflowClient

from tests.servers import QUIET, answers, serving
from tests.vrec_platform.commands import SMALL

ROOT = Path(__file__).parents[2]
CLUSTER = "experiments/clusters/on_premises.yaml"
MLFLOW = "http://127.0.0.1:5000"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A copy of the project with its values filled in, and an SSH server whose user has an empty home."""
    folder = tmp_path_factory.mktemp("site")
    project, laptop, node = folder / "project", folder / "laptop", folder / "node"
    shutil.copytree(ROOT, project, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache"))
    for name in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name], check=True)
    config = yaml.safe_load((project / CLUSTER).read_text())
    config["cluster_name"] = folder.parent.name  # Ray remembers a local cluster by its name
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": []}
    config["auth"] = {"ssh_user": psutil.Process().username(), "ssh_private_key": str(folder / "user")}
    config["setup_commands"] = [
        line.replace("/shared/vrec", f"{folder}/shared") for line in config["setup_commands"]
    ]
    (project / CLUSTER).write_text(yaml.safe_dump(config))

    for home in (laptop, node):
        home.mkdir()
    (node / ".bash_profile").write_text("source ~/.bashrc\n")
    (node / ".bashrc").touch()
    one_machine = {name: QUIET[name] for name in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME")}
    variables = one_machine | {
        "HOME": node,
        "VREC_NODE_ENV": sys.prefix,
        "RAY_TMPDIR": os.environ["RAY_TMPDIR"],
    }
    options = {
        "ListenAddress": "127.0.0.1",
        "HostKey": folder / "host",
        "AuthorizedKeysFile": folder / "user.pub",
        "PidFile": "none",
        "StrictModes": "no",
        "SetEnv": " ".join(f"{name}={value}" for name, value in variables.items()),
    }
    (folder / "sshd_config").write_text("".join(f"{name} {value}\n" for name, value in options.items()))
    with serving(
        folder, 22, shutil.which("sshd", path="/usr/sbin:/usr/bin"), "-D", "-e", "-f", folder / "sshd_config"
    ):
        yield folder


def ray(site, *arguments):
    environment = os.environ | QUIET | {"HOME": str(site / "laptop"), "RAY_AUTH_MODE": "token"}
    environment.pop("PYTHONPATH", None)
    done = subprocess.run(
        ["ray", *arguments],
        cwd=site / "project",
        env=environment,
        text=True,
        timeout=600,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def submit(site, *command):
    return ray(site, "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir", ".", "--", *command)


def test_up_submit_and_down(site):
    project = site / "project"
    ray(site, "up", "-y", "--no-config-cache", "--disable-usage-stats", CLUSTER)
    try:
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.urlopen("http://127.0.0.1:8265/api/jobs/")

        # Edits made after `ray up`, one in each package, and files that must stay behind.
        for file, old, new in (
            ("vrec/methods/common/backbones.py", "trained from scratch", "edited in the library"),
            ("platform/vrec_platform/recording.py", "generated demo data", "edited in the platform"),
        ):
            (project / file).write_text((project / file).read_text().replace(old, new))
        for name in ("data/log.bin", "log.csv", ".vrec/blobs/weights", ".venv/pyvenv.cfg"):
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text("stays behind")
        listing = submit(site, "find", "-L", ".", "-type", "f")
        assert "./vrec/data/demo.py" in listing
        assert not any(name in listing for name in ("log.bin", "log.csv", "blobs", "pyvenv"))

        submit(site, "vrec", "run", "quickstart", *SMALL, "name=submitted")
        submit(
            site,
            "vrec",
            "study",
            "loss_weights",
            "recipe=quickstart",
            *SMALL,
            "grid.loss.beta=[0,1]",
            "grid.loss.gamma=[0]",
        )
        client = MlflowClient(MLFLOW)
        runs = {
            run.info.run_name: run
            for run in client.search_runs([client.get_experiment_by_name("vrec").experiment_id])
        }
        assert [run.info.status for run in runs.values()] == ["FINISHED"] * 4
        labels = " ".join(json.loads(runs["submitted"].data.tags["vrec.labels"]))
        assert ("edited in the library" in labels, "edited in the platform" in labels) == (True, True)
        assert runs["submitted"].data.metrics["test/shuffled_histories/recall_at_10_change_high"] < 0
        assert "report.html" in " ".join(path.name for path in (site / "shared/mlflow/artifacts").rglob("*"))
    finally:
        ray(site, "down", "-y", CLUSTER)
    assert not answers(6379)
    kept = MlflowClient(f"sqlite:///{site}/shared/mlflow/mlflow.db").get_run(runs["submitted"].info.run_id)
    assert kept.data.metrics == runs["submitted"].data.metrics
    assert list((site / "shared/store/stages").glob("joint-*"))
