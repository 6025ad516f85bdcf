import os

import pytest
import torch

from tests import tiny

os.environ["HF_HUB_OFFLINE"] = "1"
for variable in ("VREC_STORAGE", "MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
    os.environ.pop(variable, None)
torch.set_num_threads(1)


def pytest_configure(config):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


@pytest.fixture(scope="session")
def saved_backbone(tmp_path_factory):
    """A tiny Qwen2 with its tokenizer, saved as a pretrained model is."""
    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"))
