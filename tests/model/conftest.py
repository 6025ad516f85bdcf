import pytest


@pytest.fixture(scope="module", autouse=True)
def _buckets_for_tiny_batches():
    """So that tiny models go through the layout of attention that real batches get."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("vrec.model.token_tree._KEYS_PER_CPU_BUCKET", 40)
        yield
