import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests import tiny
from vrec.methods.vrec.stages import Collect
from vrec.model.settings import ModelSettings
from vrec_platform.runtime.result_table import ResultTable
from vrec_platform.store import Store


def get_anonymous_bytes():
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if "RssAnon" in line]
    return 1024 * int(line.split()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_collected_thoughts_reach_the_store_in_row_order_without_being_held_in_memory(tmp_path):
    row_count, train_count, thought_shape = 8192, 8000, (4, 1024)
    table, initial_bytes = ResultTable(row_count), get_anonymous_bytes()
    for indices in np.random.default_rng(0).permutation(row_count).reshape(-1, 64):
        values = indices.astype(np.float32)
        thoughts = np.broadcast_to(values[:, None, None], (len(indices), *thought_shape))
        table.write_rows(indices, {"thoughts": thoughts, "log_prob": -values, "generated": indices % 2 == 0})
    stage = Collect(name="collect", model=ModelSettings(), min_positive_share=0)
    output = stage.finish(tiny.inputs(train={"target": torch.zeros(train_count)}), table.get_tensors())
    store = Store(tmp_path)
    stored = store.tensors(store.put_tensors(output.tensors))

    assert get_anonymous_bytes() - initial_bytes < stored["train/thoughts"].nbytes / 4
    assert stored["train/thoughts"][:, -1, -1].tolist() == list(range(train_count))
    assert stored["valid/thoughts"][:, 0, 0].tolist() == list(range(train_count, row_count))


def test_get_tensors_rejects_missing_rows():
    table = ResultTable(3)
    table.write_rows(np.array([2, 0]), {"rank": np.array([5, 6])})
    with pytest.raises(AssertionError, match="1 rows have no result"):
        table.get_tensors()
