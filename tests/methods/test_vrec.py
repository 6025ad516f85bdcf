"""Which stages VRec's settings call for, and what the smaller ones compute."""

import pytest
import torch
from pydantic import ValidationError
from sklearn.metrics import adjusted_rand_score

from tests import tiny
from vrec.errors import SettingError
from vrec.evaluation.diagnostics import Prober
from vrec.methods.interface import Facts
from vrec.methods.vrec import VRec
from vrec.methods.vrec.groups import GroupItems
from vrec.methods.vrec.objectives import ReasonerObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.settings import LossSettings
from vrec.methods.vrec.stages import topped_up
from vrec.model.settings import DecodingSettings

GROUPING = ["tokens", "title_embeddings", "sasrec", "groups"]


def stages(has_categories=True, **settings):
    return {stage.name: stage for stage in VRec(**settings).stages(Facts(has_categories=has_categories), 0)}


@pytest.mark.parametrize(
    ("settings", "names"),
    [
        ({}, [*GROUPING, "warmup", "collect", "pretrain", "joint"]),
        ({"verifier": {"aspects": []}}, ["tokens", "warmup", "joint"]),
        (
            {"verifier": {"aspects": ["category"]}},
            ["tokens", "groups", "warmup", "collect", "pretrain", "joint"],
        ),
        (
            {"verifier": {"aspects": ["transitions"]}},
            ["tokens", "statistics", "groups", "warmup", "collect", "pretrain", "joint"],
        ),
        ({"pretrain": {"epochs": 0}}, [*GROUPING, "warmup", "joint"]),
        ({"model": {"reasoning_steps": 0}, "joint": {"epochs": 0}}, ["tokens", "warmup"]),
        (VRec.PRESETS["released"], [*GROUPING, "warmup", "pretrain", "joint"]),
    ],
)
def test_each_ablation_is_a_setting(settings, names):
    planned = stages(**settings)
    assert list(planned) == names
    for place, stage in enumerate(planned.values()):
        assert set(stage.needs) <= {"train", "valid", *names[:place]}


def test_data_without_categories_uses_the_other_two_aspects():
    assert stages()["joint"].aspects == ("category", "title", "collaborative")
    assert stages(has_categories=False)["joint"].aspects == ("title", "collaborative")
    with pytest.raises(SettingError, match="no categories"):
        stages(has_categories=False, verifier={"aspects": ["category"]})


def test_a_part_that_other_weights_lack_needs_a_warm_up():
    without_head, cold = VRec(model={"reasoning_steps": 0}), {"warmup": {"epochs": 0}}
    assert VRec().misfit(without_head) is None
    assert VRec(**cold).misfit(VRec()) is None
    assert "no thought head" in VRec(**cold).misfit(without_head)
    assert "no placeholder" in VRec(model={"placeholder": True}, **cold).misfit(VRec())


def test_the_catalogue_softmax_refuses_a_length_penalty():
    with pytest.raises(ValidationError, match="length_penalty must be 0"):
        VRec(model={"softmax": "catalogue"}, decoding={"length_penalty": 1})


@pytest.mark.parametrize(("form", "weight"), [("hinge", 0.3), ("released", 0.06)])
def test_the_total_loss_weighs_its_terms(form, weight):
    objective = ReasonerObjective(
        tiny.reasoner(), LossSettings(alpha=2, beta=0.2, gamma=0.3, monotonicity=form), "ab"
    )
    assert objective.coefficients == pytest.approx(
        {"recommendation": 1, "verifier": 0.2, "negatives": 0.4, "monotonicity": weight}
    )


def test_positives_and_negatives_have_their_own_terms_and_counts():
    objective, positive = (
        ReasonerObjective(tiny.reasoner(), LossSettings(), "ab"),
        torch.tensor([1, 0, 0, 1, 0]).bool(),
    )
    terms, counts = (
        tiny.compute_terms(objective, tiny.ROWS | {"positive": positive}),
        objective.counts(tiny.ROWS | {"positive": positive}),
    )
    assert (terms["verifier"] > 0).tolist() == counts["verifier"].tolist() == positive.tolist()
    assert (terms["negatives"] > 0).tolist() == counts["negatives"].tolist() == (~positive).tolist()


def test_a_training_limit_drops_the_oldest_tokens():
    model = tiny.reasoner()
    latest, target = tiny.HISTORIES[1:2, -1:], tiny.TARGETS[1:2]
    limit = model.collator.fixed_length + int(
        model.get_title_lengths(target) + model.get_history_lengths(latest)
    )
    cut = ReasonerObjective(tiny.reasoner(max_train_tokens=limit), LossSettings())
    loss = tiny.compute_terms(cut, {name: column[1:2] for name, column in tiny.ROWS.items()})[
        "recommendation"
    ]
    assert loss.item() == pytest.approx(-tiny.score(model, latest, target).item())


def test_positives_are_topped_up_with_the_likeliest_rows():
    generated, log_probs = torch.tensor([0, 1, 0, 0, 0]).bool(), torch.tensor([-3.0, -9, -1, -2, -4])
    assert topped_up(generated, log_probs, 0.6).tolist() == [False, True, True, True, False]
    assert topped_up(generated, log_probs, 0).tolist() == generated.tolist()


def test_groups_recover_planted_clusters():
    torch.manual_seed(0)
    truth = torch.arange(len(tiny.TITLES)) % 3
    embeddings = (torch.eye(3)[truth] + 0.05 * torch.randn(len(truth), 3)) * (
        1 + 9 * torch.rand(len(truth), 1)
    )
    stage = GroupItems(name="groups", aspects=[{"source": "title", "classes": 3}], seed=0)
    groups = stage.fit(tiny.inputs(title_embeddings={"embeddings": embeddings})).tensors["groups"]
    assert adjusted_rand_score(truth, groups[:, 0]) == 1


def test_each_probe_spoils_what_it_names():
    ranker = TitleRecommender(tiny.inputs(), tiny.reasoner(), DecodingSettings())
    own, prober = ranker.rank(tiny.HISTORIES, 5), Prober(ranker, tiny.HISTORIES)
    unspoilt, spoilt = (
        prober.rank(tiny.HISTORIES, donors, 5) for donors in (tiny.HISTORIES, tiny.HISTORIES.roll(1, 0))
    )
    assert torch.allclose(unspoilt["shuffled_thoughts"].scores, own.scores, atol=1e-4)
    assert torch.allclose(spoilt["shuffled_histories"].scores, own.scores.roll(1, 0), atol=1e-4)
    for probe in ("zeroed_thoughts", "mean_thoughts", "shuffled_thoughts"):
        assert not torch.allclose(spoilt[probe].scores, own.scores, atol=1e-2)
