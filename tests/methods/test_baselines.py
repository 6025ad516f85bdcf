"""What defines each baseline."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from tests import tiny
from tests.tiny import HISTORIES, ROWS, TARGETS
from vrec.methods import find_method
from vrec.methods.common.quantiser import Quantiser, QuantiserSettings
from vrec.methods.d3 import GuidedRecommender
from vrec.methods.interface import Facts
from vrec.methods.latenttts import ParallelRecommender, SamplingSettings
from vrec.methods.letter import LetterObjective, RegulariserSettings, balanced_clusters
from vrec.methods.setrec import SetModel, SetSettings
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.reinforcement import ExplorationSettings, ReinforcementObjective, advantages
from vrec.model.attention import attend, build_attention_metadata
from vrec.model.prompt import tokenise
from vrec.model.settings import BackboneSettings, DecodingSettings
from vrec.tensors import PAD, section

ITEMS = len(tiny.TITLES)


def stages(name, **settings):
    torch.manual_seed(0)
    return {stage.name: stage for stage in find_method(name)(**settings).stages(Facts(False), seed=0)}


@pytest.mark.parametrize("name", ["gru4rec", "caser", "sasrec"])
def test_a_scorer_ignores_padding_and_heeds_order(name):
    model = stages(name)[name].build(item_count=9, history_length=7).eval()
    scores = model(torch.tensor([[3, 1, 4]]))
    assert_close(model(torch.tensor([[PAD, PAD, PAD, PAD, 3, 1, 4]])), scores)
    assert not torch.allclose(model(torch.tensor([[1, 3, 4]])), scores)
    assert_close(model(torch.tensor([[3, 1, 4]]), torch.tensor([[8, 2]])), scores[:, [8, 2]])


@pytest.mark.parametrize(("name", "remembers"), [("gru4rec", True), ("caser", False)])
def test_a_gru_remembers_what_leaves_casers_window(name, remembers):
    model = stages(name)[name].build(item_count=9, history_length=6).eval()
    first, second = model(torch.tensor([[0, 1, 2, 3, 4, 5], [8, 1, 2, 3, 4, 5]]))
    assert torch.allclose(first, second, atol=1e-7) != remembers


@pytest.mark.parametrize("name", ["gru4rec", "caser", "sasrec"])
def test_the_sampled_losses_are_bpr_and_binary_cross_entropy(name):
    """With two items, every negative that counts is the other one."""
    rows = {"history": torch.zeros(40, 1, dtype=torch.long), "target": torch.zeros(40, dtype=torch.long)}
    catalogue = type(tiny.CATALOGUE)(["a", "b"], ["A", "B"], [None, None])
    inputs = tiny.inputs(catalogue, train=rows | {"target": torch.arange(40) % 2})
    objective = stages(name, loss={"kind": "sampled", "negatives": 1})[name].objective(inputs).eval()
    target, other = objective.model(rows["history"])[0].detach()
    alone = 0 * target if name == "gru4rec" else -F.logsigmoid(target)
    against = -F.logsigmoid(target - other) if name == "gru4rec" else alone - F.logsigmoid(-other)
    losses = objective(rows)["recommendation"].detach()
    assert_close(torch.stack([losses.min(), losses.max()]), torch.stack([alone, against]))


def test_each_level_of_the_quantiser_takes_the_entry_nearest_to_what_is_left():
    torch.manual_seed(0)
    embeddings = torch.randn(40, 6)
    model = Quantiser(QuantiserSettings(codes=5, latent=4, hidden=(8,)), embeddings)
    model.initialise(embeddings, seed=0)
    found, residual = model(embeddings), model.encoder(embeddings)
    for codebook, codes in zip(model.codebooks, found.codes.T, strict=True):
        assert codes.tolist() == (residual[:, None] - codebook).norm(dim=2).argmin(1).tolist()
        assert (residual - codebook[codes]).square().sum() < residual.square().sum()
        residual = residual - codebook[codes]
    assert_close(found.latents, model.encoder(embeddings) - residual)


@pytest.mark.parametrize(("name", "length"), [("tiger", 3), ("letter", 2)])
def test_items_with_equal_embeddings_get_distinct_codes_that_open_alike(name, length):
    planned = stages(name, quantiser={"levels": 2, "codes": 8, "hidden": [8]})
    embeddings = {"embeddings": torch.randn(ITEMS, 6)[tiny.CATALOGUE.title_numbers()]}
    model, _ = planned["quantiser"].initialised(tiny.inputs(title_embeddings=embeddings))
    torch.nn.init.normal_(model.codebooks[-1].detach())  # so few items leave it nothing to explain
    output = planned["tokens"].fit(tiny.inputs(title_embeddings=embeddings, quantiser=model.state_dict()))
    codes = output.tensors["targets"]
    assert codes.unique(dim=0).shape == (ITEMS, length)
    assert codes[0, :-1].tolist() == codes[3, :-1].tolist()
    assert output.report["collisions"] >= 2 > output.report["collisions_left"] == 0
    assert codes[:, 0].max() < codes[:, 1].min()


def test_letters_alignment_makes_codes_tell_collaborative_neighbours():
    def agreement(weight):
        torch.manual_seed(0)
        embeddings, collaborative = torch.randn(32, 8), 3 * torch.eye(4).repeat(8, 1)
        model = Quantiser(QuantiserSettings(levels=2, codes=8, latent=4, hidden=(32,)), embeddings)
        model.initialise(embeddings, seed=0)
        loss = RegulariserSettings(alignment=weight, clusters=2)
        objective = LetterObjective(model, embeddings, 0.25, collaborative, loss)
        optimiser = torch.optim.Adam(model.parameters(), 0.02)
        for _ in range(60):
            terms = objective({"item": torch.arange(32)})
            optimiser.zero_grad()
            sum(c * terms[name].mean() for name, c in objective.coefficients.items()).backward()
            optimiser.step()
        return (model(embeddings).latents.argmax(1) == collaborative.argmax(1)).float().mean()

    assert agreement(1.0) > 0.85 > 0.6 > agreement(0.0)


def test_letters_diversity_asks_an_entry_for_a_mate_in_its_balanced_cluster():
    crowded = torch.tensor([[0.0], [0.1], [0.2], [0.3], [0.4], [9.0]])
    assert balanced_clusters(crowded, 2).bincount().tolist() == [3, 3]
    codebook = torch.tensor([[1.0, 0], [0, 1], [2, 0], [0, 2]])
    model = Quantiser(QuantiserSettings(), codebook)
    objective = LetterObjective(model, codebook, 0.25, codebook, RegulariserSettings(clusters=2))
    expected = -math.log(math.exp(2) / (math.exp(2) + 2))
    assert objective._diversity(codebook, torch.tensor([0, 3])).tolist() == pytest.approx([expected] * 2)


def test_setrec_is_blind_to_the_order_within_a_set_and_not_to_that_of_items():
    torch.manual_seed(0)
    backbone = BackboneSettings(scratch=tiny.MODEL["scratch"])
    model = SetModel(backbone, SetSettings(hidden=(8,)), torch.randn(ITEMS, 4), torch.randn(ITEMS, 5)).eval()
    for parameter in model.backbone.parameters():
        torch.nn.init.normal_(parameter, std=0.5)

    def answer(histories, sets):
        return model.compute_answers(model.collate(histories.numpy()).tensors, sets)

    sets = model.item_sets()
    answers = answer(HISTORIES, sets)
    assert_close(answer(HISTORIES, sets[:, [2, 0, 1]]), answers)
    assert_close(answer(HISTORIES[2:3, 2:], sets), answers[2:3])
    assert not torch.allclose(answer(HISTORIES[1:2].flip(1), sets), answers[1:2], atol=1e-4)

    # Two rows of one item and the queries. With equal scores and one-hot values, the result is the mask.
    indices, values = (
        section(model.collate(HISTORIES[[0, 4]].numpy()).tensors, "prompt"),
        torch.eye(13)[:, None],
    )
    metadata = build_attention_metadata(indices, None, 1, 1, values.dtype)
    mask = attend(0 * values[1:], values, values, metadata, None)[:, 0, 1:] > 0
    first_row = [[0], [1], [2], [0, 1, 2, 3], [0, 1, 2, 4], [0, 1, 2, 5]]
    assert [row.nonzero()[:, 0].tolist() for row in mask[:6]] == first_row
    assert torch.equal(mask[6:], mask[:6].roll(6, 1))


def plain_recommender(**changes):
    decoding = DecodingSettings(beams=ITEMS, item_score="title")
    return TitleRecommender(tiny.inputs(), tiny.reasoner(verifiers=False, **changes), decoding)


def scores_of(recommender, histories):
    ranking = recommender.rank(histories, ITEMS)
    return ranking.scores.gather(1, ranking.items.argsort())


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0])
@torch.no_grad()
def test_d3_mixes_a_titles_probability_with_its_collaborative_mass(softmax, weight):
    plain, scorer = (
        plain_recommender(reasoning_steps=0, softmax=softmax),
        stages("sasrec")["sasrec"].build(ITEMS, 4),
    )
    torch.nn.init.normal_(scorer.eval().items.weight, std=0.2)
    same_title = (plain.titles[:, None] == plain.titles).float()
    expected = (1 - weight) * scores_of(plain, HISTORIES) + weight * (
        scorer(HISTORIES).softmax(1) @ same_title
    ).log()
    guided = GuidedRecommender(tiny.inputs(), plain, scorer, weight)
    assert_close(scores_of(guided, HISTORIES), expected, atol=1e-4, rtol=1e-4)


def test_advantages_share_a_noise_free_baseline_and_a_norm():
    rewards = torch.tensor([[-2.0, -1.0], [-4.0, -5.0], [-3.0, -1.0]])
    expected = torch.tensor([[1, 2], [-1, -2], [0, 1]]) / torch.tensor([10, 10, 1]).sqrt()[:, None]
    assert_close(advantages(rewards, baseline_rows=2), expected.float())


def test_reinforcement_adds_noise_to_every_thought_and_has_grpos_gradient(monkeypatch):
    model, paths = tiny.reasoner(verifiers=False), 3
    noise = torch.randn(3, len(TARGETS) * paths, 16)
    draws = iter(noise)
    monkeypatch.setattr(torch, "randn_like", lambda _: next(draws))
    objective = ReinforcementObjective(model, ExplorationSettings(paths=paths, noise=0.5))
    found = tiny.compute_terms(objective, ROWS)["policy"].sum()

    def per_token(path):
        shift = 0.5 * noise[:, path::paths] * (path > 0)
        log_probs = tiny.score(model, HISTORIES, TARGETS, lambda step, thought: thought + shift[step])
        return log_probs / model.get_title_lengths(TARGETS)

    log_probs = torch.stack([per_token(path) for path in range(paths)], 1)
    advantage, ratio = advantages(-(-log_probs.detach()).exp(), 2), (log_probs - log_probs.detach()).exp()
    clipped = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.28) * advantage).mean(1).sum()
    head = list(model.thought_head.parameters())
    assert_close(torch.autograd.grad(found, head), torch.autograd.grad(clipped, head), atol=1e-4, rtol=1e-3)


def test_reinforcement_trains_only_the_thought_head_and_vrec_can_start_from_it():
    settings = {"model": tiny.MODEL, "rl": {"epochs": 1}}
    latent, verified = stages("latentr3", **settings), stages("vrec", **settings)
    assert all(latent[name] == verified[name] for name in ("warmup", "rl"))
    assert verified["collect"].after == ("warmup", "rl")
    model = latent["rl"].model
    inputs = tiny.inputs(tokens=tokenise(tiny.TITLES, model.source, model.prompt), warmup={})
    trained = latent["rl"].objective(inputs).model.named_parameters()
    assert {name.partition(".")[0] for name, weight in trained if weight.requires_grad} == {"thought_head"}


@pytest.mark.parametrize("kind", ["dropout", "gaussian"])
@torch.no_grad()
def test_latenttts_answers_with_its_most_confident_path_whatever_the_batch(kind):
    plain = plain_recommender()
    parallel = ParallelRecommender(tiny.inputs(), plain, SamplingSettings(kind=kind))

    def path(number):
        factors, offsets = parallel.factors[:, number], parallel.offsets[:, number]
        _, scores = plain.search(HISTORIES, 1, perturb=lambda step, r: r * factors[step] + offsets[step])
        return torch.from_numpy(scores[:, 0])

    best = torch.stack([path(number) for number in range(4)])
    assert best.argmax(0).unique().numel() > 1
    assert_close(scores_of(parallel, HISTORIES).amax(1), best.amax(0))
    assert_close(scores_of(parallel, HISTORIES[1:2]), scores_of(parallel, HISTORIES)[1:2])
