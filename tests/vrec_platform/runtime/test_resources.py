"""How threads and memory are divided, without a cluster."""

import json
import os
import subprocess
import sys

import pytest
import torch
from transformers import Qwen2Config

from vrec_platform import cluster
from vrec_platform.compute import ComputeSettings
from vrec_platform.config import Config
from vrec_platform.estimation import estimate_stages


@pytest.mark.parametrize(
    ("requested_threads", "width", "expected_threads"), [(None, 128, 1), (None, 1536, 3), (8, 128, 8)]
)
def test_thread_count_follows_model_size_unless_set(monkeypatch, requested_threads, width, expected_threads):
    monkeypatch.setattr(cluster, "machines", lambda device="auto": [cluster.Machine(16, 0)])
    compute = cluster.fitted(ComputeSettings(threads=requested_threads))
    try:
        with compute.limit_threads_by_model_size():
            torch.set_num_threads(compute.threads)
            torch.nn.Linear(width, width)
        assert torch.get_num_threads() == expected_threads
    finally:
        torch.set_num_threads(1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU OpenMP")
def test_openmp_threads_do_not_spin():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_WAIT_POLICY"}
    result = subprocess.run(
        [sys.executable, "-c", "import vrec_platform, torch"],
        env=environment | {"OMP_DISPLAY_ENV": "VERBOSE"},
        capture_output=True,
        text=True,
        check=True,
    )
    assert "GOMP_SPINCOUNT = '0'" in result.stderr


def test_modules_of_the_mailbox_and_the_controller_do_not_import_torch():
    modules = "vrec_platform.mailbox, vrec_platform.runtime.ray_compat, vrec_platform.train.rendezvous"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )


def test_capacity_accounts_for_the_host_memory_of_a_large_model(monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "machines", lambda device="auto": [cluster.Machine(96, 8)])
    monkeypatch.setattr(cluster, "get_system_memory", lambda: 64 * 2**30)
    sizes = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28, "vocab_size": 151936}
    heads = {"num_attention_heads": 12, "num_key_value_heads": 2}
    Qwen2Config(**sizes, **heads, tie_word_embeddings=True).save_pretrained(tmp_path)

    def get_capacity(backbone, **train):
        values = {"method": "vrec", "data": {"path": "demo"}, "model": {"backbone": backbone}}
        config = Config.from_values(values | {"train": {"device": "cuda", **train}})
        estimate = estimate_stages(config.method.stages(config.facts(1), 0), cluster.fitted(config.run.train))
        return cluster.capacity(config.run.train, int(estimate.expected.host_memory))

    assert get_capacity("scratch") == 8
    assert get_capacity(str(tmp_path)) == 4
    assert get_capacity(str(tmp_path), offload_optimizer=True) == 1


def test_runtime_environment_forwards_hub_settings_but_not_the_token_or_the_jobs_own(monkeypatch):
    job_config = {"runtime_env": {"env_vars": {"HF_HOME": "/shared/hub"}}}
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:1")
    monkeypatch.setenv("HF_HOME", "/shared/hub")
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    variables = cluster._runtime_env()["env_vars"]
    assert (variables["HF_ENDPOINT"], variables["HF_HOME"]) == ("http://127.0.0.1:1", "/shared/hub")
    assert "HF_TOKEN" not in variables
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", json.dumps(job_config))
    assert variables.keys() - cluster._runtime_env()["env_vars"].keys() == {"HF_HOME"}
