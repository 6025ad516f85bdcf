"""The cluster files, checked without starting anything."""

import os
import shutil
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest
import yaml

from vrec_platform import cluster
from vrec_platform.cluster import Machine

ROOT = Path(__file__).parents[2]
CLUSTER_FILES = ["cluster.yaml", "experiments/clusters/on_premises.yaml"]
NODE_SCRIPT = "experiments/clusters/node.sh"


def prepared(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    return config


def copy_file_mounts(file_mounts, directory):
    """Copy what `ray up` sends to a node's ~/vrec into `directory`."""
    ignore = shutil.ignore_patterns("__pycache__", ".venv", ".vrec", ".git")
    for remote_path, local_path in file_mounts.items():
        target = directory / Path(remote_path).relative_to("~/vrec")
        target.parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / local_path).is_dir():
            shutil.copytree(ROOT / local_path, target, symlinks=True, ignore=ignore, dirs_exist_ok=True)
        else:
            shutil.copy(ROOT / local_path, target)


@pytest.mark.parametrize("name", CLUSTER_FILES)
def test_it_fits_rays_schema_and_keeps_none_of_rays_open_defaults(name):
    config = prepared(name)
    commands = " ".join(line for key in config if key.endswith("_commands") for line in config[key])
    script = (ROOT / NODE_SCRIPT).read_text()
    assert config["auth_mode"] == "token"
    assert "node.sh install" in commands
    assert "ray-wheels/latest" not in commands
    assert "0.0.0.0" not in commands + script
    assert "--dashboard-host=127.0.0.1" in script


def test_aws_scales_from_no_gpus_to_eight_inside_the_users_security_group(tmp_path, monkeypatch):
    config = prepared("cluster.yaml")
    for kind in config["available_node_types"].values():
        assert kind.get("min_workers", 0) == 0
        assert {"SecurityGroupIds", "IamInstanceProfile", "ImageId"} <= kind["node_config"].keys()
    (tmp_path / "ray_bootstrap_config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_ADDRESS", "auto")
    assert cluster._launchable("auto") == Counter([Machine(8, 0), Machine(96, 8)])
    assert cluster._launchable("cpu") == Counter([Machine(8, 0)])


def test_the_platform_comes_from_the_same_checkout_as_the_library(tmp_path):
    for folder, text in (("vrec", ""), ("platform/vrec_platform", "origin = 'submitted'")):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "__init__.py").write_text(text)
    code = "import vrec_platform; print(vrec_platform.origin)"
    shown = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert shown.stdout == "submitted\n", shown.stderr


@pytest.mark.parametrize("name", CLUSTER_FILES)
def test_runtime_hash_depends_on_source_but_not_on_environment_or_store(name, tmp_path, monkeypatch):
    from ray.autoscaler._private import util

    file_mounts = prepared(name)["file_mounts"]
    copy_file_mounts(file_mounts, tmp_path)
    monkeypatch.chdir(tmp_path)

    def compute_runtime_hash():
        monkeypatch.setattr(util, "_hash_cache", {})
        return util.hash_runtime_conf(file_mounts, None, [])[0]

    original_hash = compute_runtime_hash()
    for path in map(Path, (".venv/pyvenv.cfg", ".vrec/blobs/weights", "data/log.csv")):
        path.parent.mkdir(parents=True)
        path.write_text("not needed on a node")
    assert compute_runtime_hash() == original_hash
    for path in map(Path, ("constraints.txt", "vrec/errors.py", "platform/vrec_platform/__main__.py")):
        previous_hash = compute_runtime_hash()
        path.write_text("edited")
        assert compute_runtime_hash() != previous_hash, path


@pytest.mark.parametrize("name", CLUSTER_FILES)
def test_file_mounts_contain_everything_that_the_installation_reads(name, tmp_path):
    copy_file_mounts(prepared(name)["file_mounts"], tmp_path)
    pyproject = tomllib.loads((tmp_path / "pyproject.toml").read_text())
    packages = pyproject["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    required = [pyproject["project"]["readme"], *packages, ".python-version", "constraints.txt", NODE_SCRIPT]
    assert [path for path in required if not (tmp_path / path).exists()] == []
    assert [link for link in tmp_path.rglob("*") if not link.exists()] == []


def run_package_setup(directory, *, failed_update_count, cloud_init_status=0):
    """Run cluster.yaml's first set-up command with stubs of the system's programs. Return their calls too."""
    stubs = {
        "sudo": 'exec "$@"',
        "sleep": "",
        "cloud-init": f'echo "cloud-init $*" >> calls; exit {cloud_init_status}',
        "apt-get": (
            'read -r answer; echo "apt-get $DEBIAN_FRONTEND,$NEEDRESTART_SUSPEND,$answer $*" >> calls\n'
            f'[ "$(grep -c update calls)" -gt {failed_update_count} ] || exit 100'
        ),
    }
    for name, script in stubs.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    (directory / "vrec").symlink_to(ROOT)
    process = subprocess.run(
        ["bash", "-c", prepared("cluster.yaml")["setup_commands"][0]],
        cwd=directory,
        env={"HOME": str(directory), "PATH": f"{directory}:{os.defpath}"},
        input="terminal input\n",
        capture_output=True,
        text=True,
        timeout=60,
    )
    return process, [line.split() for line in (directory / "calls").read_text().splitlines()]


@pytest.mark.parametrize("cloud_init_status", [0, 2])
def test_package_setup_waits_for_cloud_init_retries_update_and_never_prompts(tmp_path, cloud_init_status):
    process, calls = run_package_setup(tmp_path, failed_update_count=2, cloud_init_status=cloud_init_status)
    assert process.returncode == 0, process.stderr
    assert calls[0] == ["cloud-init", "status", "--wait"]
    assert [call[-1] for call in calls[1:-1]] == ["update"] * 3
    assert calls[-1][-3:] == ["install", "nfs-common", "pipx"]
    assert {tuple(call[1:3]) for call in calls[1:]} == {("noninteractive,1,", "--yes")}


def test_package_setup_fails_if_update_never_succeeds(tmp_path):
    process, calls = run_package_setup(tmp_path, failed_update_count=1000)
    assert process.returncode == 1
    assert "apt-get update failed 60 times" in process.stderr
    assert [call[-1] for call in calls[1:]] == ["update"] * 60
