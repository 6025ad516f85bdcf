import itertools

import torch
from hypothesis import given
from hypothesis import strategies as st

from vrec.data.chains import chains, inference_order
from vrec.tensors import PAD


def padded(histories):
    return torch.tensor([[PAD] * (3 - len(history)) + history for history in histories])


def test_a_users_rows_form_a_chain_until_the_window_slides():
    histories = padded([[5, 1, 2], [7], [5], [1, 2, 9], [7, 0], [5, 1]])
    assert chains(histories).tolist() == [1, 2, 1, 0, 2, 1]
    assert inference_order({"history": histories}).tolist() == [1, 4, 3, 2, 5, 0]


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=30))
def test_each_row_of_a_chain_extends_the_one_before(histories):
    numbers = chains(padded(histories)).tolist()
    for chain in set(numbers):
        rows = sorted(
            (history for history, number in zip(histories, numbers, strict=True) if number == chain), key=len
        )
        assert all(len(a) < len(b) and b[: len(a)] == a for a, b in itertools.pairwise(rows))
