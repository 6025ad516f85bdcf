"""A GPU against the CPU, which the other tests hold to plain references."""

import pytest
import torch

from tests import tiny
from tests.vrec_platform.train.workers import Workers


def pytest_runtest_setup():
    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(scope="package")
def worker(tmp_path_factory):
    workers = Workers(1, tmp_path_factory.mktemp("worker"), "nccl")
    yield workers
    workers.close()


@pytest.fixture(scope="package")
def saved_backbone(tmp_path_factory):
    """Without the demo data's titles, so that these tests need neither Polars nor DuckDB."""
    return tiny.save_backbone(tmp_path_factory.mktemp("backbone"), tiny.TITLES)
