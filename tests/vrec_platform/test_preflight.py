"""Resource estimates of dry runs, and the rejection of runs that cannot fit, on simulated hardware."""

import json
import math
import shutil
import sys
from types import SimpleNamespace

import psutil
import pytest
import ray
import torch

from vrec.errors import SettingError
from vrec_platform import commands, dry_run, dry_study, hardware, run
from vrec_platform.backbone_size import parse_backbone_config
from vrec_platform.cli import _parse
from vrec_platform.pipeline import Pipeline

GIB = 2**30
QWEN_1_5B = {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN_1_5B |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}
QWEN_1_5B |= {"tie_word_embeddings": True}


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    """Select the demo data, and a backbone with Qwen2.5-1.5B's configuration but no weights."""
    monkeypatch.setenv("VREC_STORAGE", str(tmp_path / "store"))
    (tmp_path / "config.json").write_text(json.dumps(QWEN_1_5B))
    (tmp_path / "model.safetensors").touch()
    return ["data.path=demo", f"model.backbone={tmp_path}"]


@pytest.fixture
def set_hardware(monkeypatch):
    def set_sizes(gpu_gib, *, gpu_count=1, host_gib=60, disk_gib=500):
        monkeypatch.setattr(ray, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_gib * GIB)
        )
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=host_gib * GIB))
        monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=0))
        monkeypatch.setattr(
            shutil, "disk_usage", lambda _: SimpleNamespace(total=1000 * GIB, free=disk_gib * GIB)
        )

    return set_sizes


def assert_expected_to_fit(plan):
    expected, available = plan.resources.estimate.expected, plan.resources.available
    assert 3 * GIB < expected.gpu_memory < available.gpu_memory
    assert expected.host_memory < available.host_memory


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "qwen2", "qwen3"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_parameter_counts_match_transformers_and_peft(architecture, is_tied):
    from transformers import AutoConfig, AutoModelForCausalLM

    from vrec.model.lora import add_adapters
    from vrec.model.settings import LoraSettings

    sizes = {"hidden_size": 512, "num_hidden_layers": 2, "num_attention_heads": 8, "vocab_size": 60_000}
    if architecture != "gpt2":
        sizes |= {"intermediate_size": 1000, "num_key_value_heads": 2}
    config = AutoConfig.for_model(architecture, tie_word_embeddings=is_tied, **sizes)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
        size = parse_backbone_config(json.loads(config.to_json_string()))
        assert size.parameter_count == sum(
            p.numel() for name, p in model.named_parameters() if p.ndim > 1 and "wpe" not in name
        )
        add_adapters(model, LoraSettings(rank=4))
    assert size.count_lora_parameters(4) == sum(p.numel() for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize(
    ("recipe", "gpu_gib", "gpu_count", "host_gib"),
    [("one_80gb", 79, 1, 60), ("one_24gb", 22, 1, 60), ("vrec", 39, 8, 1000)],
)
def test_recipe_is_expected_to_fit_its_hardware(
    overrides, set_hardware, recipe, gpu_gib, gpu_count, host_gib
):
    set_hardware(gpu_gib, gpu_count=gpu_count, host_gib=host_gib)
    assert_expected_to_fit(dry_run(f"paper/{recipe}", overrides))


def test_run_that_cannot_fit_is_rejected_with_settings_that_fit(overrides, set_hardware, tmp_path):
    set_hardware(23.6)
    with pytest.raises(SettingError, match=r"at least 31\.\d GiB of memory on each GPU, but 23\.6") as error:
        run("paper/one_80gb", overrides)
    assert not (tmp_path / "store").exists()
    suggestions = [line.split() for line in str(error.value).splitlines()[1:]]
    assert suggestions == [["train.offload_optimizer=true"], ["model.lora.rank=16"]]
    for suggestion in suggestions:
        assert_expected_to_fit(dry_run("paper/one_80gb", [*overrides, *suggestion]))


def test_suggestions_exclude_settings_that_method_rejects(overrides, set_hardware):
    set_hardware(23.6)
    with pytest.raises(SettingError, match="offload_optimizer=true") as error:
        dry_run("paper/tiger", [*overrides, "train.workers=1"])
    assert "lora" not in str(error.value)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [({"host_gib": 16}, "of host memory, but 16.0"), ({"disk_gib": 5}, "in the store, but 5.0")],
)
def test_shortage_of_host_memory_or_disk_is_rejected(overrides, set_hardware, sizes, message):
    set_hardware(23.6, **sizes)
    with pytest.raises(SettingError, match=message):
        dry_run("paper/one_24gb", overrides)


def test_only_stages_to_compute_must_fit(overrides, set_hardware, monkeypatch):
    set_hardware(23.6)
    monkeypatch.setattr(
        Pipeline,
        "survey",
        lambda self, force: {name: name == "warmup" and name not in force for name in self.stage_names()},
    )
    assert dry_run("paper/one_80gb", overrides)["warmup"]
    with pytest.raises(SettingError, match="cannot fit"):
        dry_run("paper/one_80gb", overrides, force=["warmup"])


def test_study_is_rejected_if_any_trial_cannot_fit(overrides, set_hardware):
    set_hardware(23.6)
    study = {"recipe": "paper/one_80gb", "grid": {"model.lora.rank": [16, 0]}}
    with pytest.raises(SettingError, match="cannot fit"):
        dry_study(study, overrides)


def test_unknown_gpu_memory_is_estimated_but_not_rejected(overrides, set_hardware, monkeypatch):
    set_hardware(1)
    monkeypatch.setattr(hardware, "_get_node_memory", lambda _: [(math.inf, math.inf)])
    assert dry_run("paper/one_80gb", overrides).resources.estimate.minimum.gpu_memory > 30 * GIB


@pytest.mark.parametrize("command", [["run", "paper/one_80gb"], ["study", "steps", "recipe=paper/one_80gb"]])
def test_dry_run_reports_resources_and_warns_between_minimum_and_expected(
    overrides, set_hardware, capsys, command
):
    set_hardware(33)
    options = _parse([*command, *overrides, "--dry-run"])
    getattr(commands, options.command)(options).show(sys.stdout, as_json=True)
    output = capsys.readouterr()
    gpu_memory = json.loads(output.out)["resources"]["gpu_memory"]
    assert (
        gpu_memory["minimum_bytes"] < gpu_memory["available_bytes"] == 33 * GIB < gpu_memory["expected_bytes"]
    )
    assert "GPU memory, each GPU: the run may not fit." in output.err
