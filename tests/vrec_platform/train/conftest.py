import pytest

from tests.vrec_platform.train.workers import Workers


@pytest.fixture(scope="package")
def workers(tmp_path_factory):
    groups = {count: Workers(count, tmp_path_factory.mktemp("workers")) for count in (1, 2)}
    yield groups
    for group in groups.values():
        group.close()
