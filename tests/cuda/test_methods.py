"""Every method is trained and used on a GPU, in bf16."""

import pytest

import vrec
from tests.methods.test_contract import (
    CASES,
    CATALOGUE,
    HISTORIES,
    ROWS,
    as_tensors,
    opened,
    ranked,
    recall_at_3,
)
from tests.methods.training import outputs_of
from vrec import export


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("popularity", "last_item")])
def test_it_learns_a_planted_pattern_and_its_export_ranks_on_either_device(worker, tmp_path, case):
    arguments = *CASES[case], CATALOGUE, ROWS, str(tmp_path)
    found = worker.pools[0].submit(outputs_of, *arguments, device="cuda", precision="bf16").result(600)
    _, card, inputs = opened(*CASES[case], as_tensors(found))
    protocol = card.protocol.model_copy(update={"bf16": True})
    export.save(tmp_path, card.model_copy(update={"protocol": protocol}), inputs)
    for device in ("cuda", "cpu"):
        model = vrec.load(tmp_path, device)
        assert recall_at_3(model) > 0.7
        allowed = CATALOGUE.ids[:12]
        lists = ranked(model, exclude_seen=True, candidates=allowed)
        assert all(
            set(items) <= set(allowed) - set(seen) for items, seen in zip(lists, HISTORIES, strict=True)
        )
        assert bool(model.explain(HISTORIES[0])) == (case in ("vrec", "fusion"))
