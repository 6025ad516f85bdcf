"""The one-pass path against full re-encoding."""

import gc
import json
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from tests import tiny
from tests.reference import PlainModel
from tests.tiny import HISTORIES, TARGETS
from vrec.errors import SettingError
from vrec.inference import ready_for_inference
from vrec.model import ragged
from vrec.model.attention import attend, build_attention_metadata
from vrec.model.backbone import Execution
from vrec.model.batch import Batch
from vrec.model.loading import load_language_model, pinned
from vrec.model.lora import add_adapters, merge_adapters
from vrec.model.losses import group_cross_entropy, monotonicity
from vrec.model.prefill import add_prefill, build_prompt_mask, run_prefill
from vrec.model.prompt import tokenise
from vrec.model.settings import BackboneSource, LoraSettings, ModelSettings
from vrec.tensors import PAD, section

CASES = [
    *(
        {"scratch": {"architecture": architecture}, "softmax": softmax}
        for architecture in ("qwen2", "llama", "gpt2", "qwen3")
        for softmax in ("vocabulary", "catalogue")
    ),
    {"reasoning_steps": 0},
    {"reasoning_steps": 0, "softmax": "catalogue", "prompt": {"instruction": "", "cue": "?"}},
    {"reasoning_steps": 1},
    {"verifiers": False},
    {"placeholder": True, "mixture": {"adjustment": "released", "scale_input": False}},
    {"mixture": {"depth": 2, "width": 7, "router": False}},
]


def verifier_loss(verdict):
    return (group_cross_entropy(verdict, tiny.GROUPS[TARGETS]) + monotonicity(verdict)).sum()


def assert_matches_reference(model, histories=HISTORIES, *, checkpointed=False):
    plain = PlainModel(model)
    prefixes, thoughts = zip(*map(plain.reason, histories), strict=True)
    expected = torch.stack(
        [plain.log_prob(prefix, target) for prefix, target in zip(prefixes, TARGETS, strict=True)]
    )
    expected_loss = -expected.sum()
    if model.verifiers:
        expected_loss += verifier_loss(
            plain.model.verifiers(torch.stack([torch.stack(row) for row in thoughts]))
        )
    expected_loss.backward()

    if checkpointed:
        model.train().backbone.checkpoint_activations()
    reasoning = model.reason(model.prepare(histories, TARGETS[:, None]))
    log_probs = model.score_titles(reasoning).log_probs[:, 0]
    loss = -log_probs.sum() + (verifier_loss(reasoning.verdict) if model.verifiers else 0)
    loss.backward()

    assert_close(log_probs, expected, rtol=1e-4, atol=1e-4)
    assert_close(loss, expected_loss, rtol=1e-4, atol=1e-4)
    gradients, expected_gradients = (
        {name: p.grad for name, p in m.named_parameters()} for m in (model, plain.model)
    )
    scale = max(float(gradient.abs().max()) for gradient in expected_gradients.values())
    assert_close(gradients, expected_gradients, rtol=1e-3, atol=2e-5 * scale)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_loss_and_gradients_equal_full_reencoding(case):
    assert_matches_reference(tiny.reasoner(**case))


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
def test_a_pretrained_model_with_grouped_heads_does_too(saved_backbone, softmax):
    assert_matches_reference(tiny.reasoner(backbone=saved_backbone, softmax=softmax))


@pytest.mark.parametrize("architecture", ["qwen2", "llama", "gpt2"])
def test_activation_checkpointing_keeps_exact_gradients(architecture):
    assert_matches_reference(tiny.reasoner(scratch={"architecture": architecture}), checkpointed=True)


def test_activation_checkpointing_saves_activations_and_frees_the_cache():
    def saved_values(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.numel()) or t.detach(), lambda t: t
        ):
            reasoning = model.reason(model.prepare(HISTORIES, TARGETS[:, None]))
            model.score_titles(reasoning).log_probs.sum().backward()
        return sum(sizes), weakref.ref(reasoning.cache)

    model = tiny.reasoner(scratch={"layers": 4}, softmax="catalogue").train()
    plain, _ = saved_values(model)
    model.backbone.checkpoint_activations()
    checkpointed, cache = saved_values(model)
    gc.collect()
    assert checkpointed < plain / 2
    assert cache() is None


def test_the_backbone_sees_each_position_once():
    model, seen = tiny.reasoner(), []
    model.backbone.register_forward_hook(lambda module, arguments, states: seen.append(len(states)))
    tiny.score(model, HISTORIES, TARGETS)
    titles = int((model.get_title_lengths(TARGETS) - 1).sum())
    assert sum(seen) == tiny.distinct_prompt_tokens(model, HISTORIES) + 3 * len(TARGETS) + titles


# One user's rows, with one of them twice. Each target is in the next row's history.
CHAIN = torch.tensor([[PAD, PAD, PAD, 4], [PAD, PAD, 4, 7], [PAD, 4, 7, 1], [PAD, PAD, 4, 7], [4, 7, 1, 11]])


@pytest.mark.parametrize(
    "case", [{}, {"reasoning_steps": 0, "prompt": {"instruction": "", "cue": "?"}}], ids=str
)
def test_rows_that_share_their_history_do_too(case):
    assert_matches_reference(tiny.reasoner(**case), CHAIN)


def test_a_users_history_is_encoded_once_for_all_of_their_rows():
    model = tiny.reasoner()
    states, _ = run_prefill(model.prepare(CHAIN), model.backbone)
    cues = 3 * len(model.prompts.cue)
    assert (
        len(states)
        == tiny.distinct_prompt_tokens(model, CHAIN)
        <= (model.prompts.build(CHAIN[-1:].numpy()) != PAD).sum() + cues
    )


@torch.no_grad()
def test_later_events_leave_a_rows_loss_unchanged():
    model, other_future = tiny.reasoner(), CHAIN.masked_fill((CHAIN == 1) | (CHAIN == 11), 6)
    before, after = (tiny.score(model, rows, TARGETS) for rows in (CHAIN, other_future))
    assert_close(before[[0, 1, 3]], after[[0, 1, 3]])
    assert not torch.isclose(before[[2, 4]], after[[2, 4]]).any()


def test_titles_have_probabilities_that_sum_to_one_under_the_catalogue_softmax():
    model = tiny.reasoner(softmax="catalogue")
    items = torch.tensor([tiny.TITLES.index(title) for title in dict.fromkeys(tiny.TITLES)])
    with torch.no_grad():
        log_probs = tiny.score(model, HISTORIES[1].expand(len(items), -1), items)
    assert float(log_probs.exp().sum()) == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("softmax", ["vocabulary", "catalogue"])
@torch.no_grad()
def test_teacher_forcing_tells_what_greedy_decoding_generates(softmax):
    model, items = tiny.reasoner(softmax=softmax), torch.arange(len(tiny.TITLES))
    plain = PlainModel(model)
    for history in HISTORIES:
        tensors = model.prepare(history[None], items[None], checks_greedy=True)
        greedy = model.score_titles(model.reason(tensors)).is_greedy[0]
        prefix, _ = plain.reason(history)
        assert greedy.tolist() == [plain.generates(prefix, item) for item in items]
        assert greedy.any()


@torch.no_grad()
def test_imposing_its_own_thoughts_changes_nothing():
    model = tiny.reasoner()
    thoughts = model.reason(model.prepare(HISTORIES)).adjusted
    injected = model.inject_thoughts(
        model.prepare(HISTORIES, TARGETS[:, None], injects_thoughts=True), thoughts
    )
    expected = tiny.score(model, HISTORIES, TARGETS)
    assert_close(model.score_titles(injected).log_probs[:, 0], expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@torch.no_grad()
def test_merged_adapters_give_the_same_scores_with_no_extra_layers(architecture):
    model = tiny.reasoner(scratch={"architecture": architecture})
    names, plain = [name for name, _ in model.named_parameters()], tiny.score(model, HISTORIES, TARGETS)
    add_adapters(model.backbone.decoder, LoraSettings(rank=2))
    for name, parameter in model.named_parameters():
        if ".lora_B." in name:
            parameter.normal_(std=0.2)
    adapted = tiny.score(model, HISTORIES, TARGETS)
    assert not torch.isclose(adapted, plain, rtol=1e-3).any()
    merge_adapters(model)
    assert_close(tiny.score(model, HISTORIES, TARGETS), adapted, rtol=1e-4, atol=1e-4)
    assert [name for name, _ in model.named_parameters()] == names


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@torch.no_grad()
def test_a_model_made_ready_for_inference_keeps_its_scores(dtype, tolerance, monkeypatch):
    """Wide enough for packed layers, with the vocabulary in several parts."""
    monkeypatch.setattr("vrec.model.token_head._CPU_CHUNK_LOGITS", 1)
    model = tiny.reasoner(scratch={"width": 256, "architecture": "qwen2"}, verifiers=False)
    for parameter in model.parameters():
        parameter.mul_(0.2 if parameter.ndim > 1 else 1)
    plain = PlainModel(model)
    expected = [
        plain.log_prob(plain.reason(row)[0], item) for row, item in zip(HISTORIES, TARGETS, strict=True)
    ]
    ready_for_inference(model, torch.device("cpu"), dtype)
    assert_close(tiny.score(model, HISTORIES, TARGETS), torch.stack(expected), rtol=tolerance, atol=0)


@pytest.fixture(scope="module")
def backbone():
    return tiny.reasoner().backbone


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=30), min_size=1, max_size=12), st.booleans())
def test_prefill_token_attends_to_exactly_its_own_prefix(backbone, texts, static):
    batch, backbone.execution = Batch(), Execution(static=static)
    add_prefill(batch, ragged.pad_sequences(texts).numpy(), backbone)
    tokens = batch.tensors["prompt_tokens"]
    # With equal scores and a one-hot value for each token, the result shows which tokens were read.
    values = torch.eye(len(tokens))[:, None]
    metadata = build_attention_metadata(section(batch.tensors, "prompt"), None, 1, 1, values.dtype)
    cached = torch.cat([values[:1], values])  # slot 0 is padding
    read = attend(0 * values, cached, cached, metadata, None)[:, 0]
    assert len(tokens) == len({tuple(text[: end + 1]) for text in texts for end in range(len(text))})
    for mask, text in zip(build_prompt_mask(batch.tensors), texts, strict=True):
        path = mask.nonzero()[:, 0]
        assert tokens[path].tolist() == text
        for index, token in enumerate(path):
            assert_close(read[token], values[path[: index + 1], 0].mean(0))


def test_a_catalogue_is_tokenised_alike_in_chunks(monkeypatch):
    settings = ModelSettings(**tiny.MODEL)
    whole = tokenise(tiny.TITLES, settings.source, settings.prompt)
    monkeypatch.setattr("vrec.model.prompt._TITLES_AT_ONCE", 5)
    assert_close(tokenise(tiny.TITLES, settings.source, settings.prompt), whole)


def test_a_row_beyond_the_backbones_positions_is_refused():
    model = tiny.reasoner(scratch={"architecture": "gpt2"})
    with pytest.raises(SettingError, match=r"data\.history_length"):
        model.prepare(torch.full((1, 1000), 11))


def test_an_unsupported_architecture_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    with pytest.raises(SettingError, match=r"'mamba'.*qwen2"):
        pinned(BackboneSource(backbone=str(tmp_path)))


def test_a_backbone_takes_no_compiled_kernels_from_the_hub(saved_backbone):
    assert not load_language_model(BackboneSource(backbone=str(saved_backbone))).use_kernels


def test_a_local_backbone_is_pinned_by_its_contents(tmp_path):
    source = BackboneSource(backbone=tiny.save_backbone(tmp_path))
    before = pinned(source)
    assert pinned(source) == before
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert pinned(source).revision != before.revision
