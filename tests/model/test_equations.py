"""The paper's equations, on values worked out by hand."""

from math import exp, log

import pytest
import torch
from torch.testing import assert_close

from vrec.model.losses import group_cross_entropy, misplaced_certainty, monotonicity
from vrec.model.settings import MixtureSettings
from vrec.model.verifiers import MixtureOfVerifiers, Verdict

# For the thought (1, 0), the router gives w = (1/4, 3/4), and the verifiers p = (9/10, 1/10) and
# p = (1/2, 1/4, 1/8, 1/8). Their first prototypes are the guidance.
THOUGHT = torch.tensor([[1.0, 0.0]])
H1 = -(0.9 * log(0.9) + 0.1 * log(0.1))  # 0.325
H2 = 1.75 * log(2)  # 1.213


def mixture(**settings):
    verifiers = MixtureOfVerifiers(2, (2, 4), MixtureSettings(**settings))
    w1, w2 = (0.25, 0.75) if settings.get("scale_input", True) else (1, 1)
    rows = {
        verifiers.router: [[0, 0], [log(3), 0]],
        verifiers.aspects[0][-1]: [[log(9) / w1, 2], [0, 5]],
        verifiers.aspects[1][-1]: [[log(4) / w2, -1], [log(2) / w2, 7], [0, 7], [0, 7]],
    }
    for layer, weight in rows.items():
        layer.weight.data, layer.bias.data = torch.tensor(weight), torch.zeros(len(weight))
    return verifiers, torch.tensor([log(9) / w1, 2]), torch.tensor([log(4) / w2, -1])


def test_router_entropy_guidance_and_confidence_adjustment():
    verifiers, g1, g2 = mixture()
    verdict = verifiers(THOUGHT)
    assert_close(verdict.weights[0], torch.tensor([0.25, 0.75]))
    assert_close(verdict.log_probs[0].exp(), torch.tensor([[0.9, 0.1, 0, 0], [0.5, 0.25, 0.125, 0.125]]))
    assert_close(verdict.entropy[0], torch.tensor([H1, H2]))
    assert_close(verdict.guidance[0], torch.stack([g1, g2]))
    # H1 < 1, so the first prototype replaces its share of the thought.
    assert_close(verdict.adjusted, 0.25 * g1 + 0.75 * ((1 - 1 / H2) * THOUGHT + g2 / H2))


def test_the_released_adjustment():
    verifiers, g1, g2 = mixture(adjustment="released", scale_input=False)
    pull = 0.25 * H1 / log(2) + 0.75 * H2 / log(4)
    assert_close(verifiers(THOUGHT).adjusted, (1 - pull) * THOUGHT + pull * (0.25 * g1 + 0.75 * g2))


def test_prototypes_can_take_the_length_of_the_thought():
    verifiers, *prototypes = mixture(match_norms=True)
    g1, g2 = (g * THOUGHT.norm() / g.norm() for g in prototypes)
    assert_close(verifiers(THOUGHT).adjusted, 0.25 * g1 + 0.75 * ((1 - 1 / H2) * THOUGHT + g2 / H2))


def test_verifier_losses():
    verdict = mixture()[0](THOUGHT[:, None])
    groups = torch.tensor([[1, 2]])
    assert group_cross_entropy(verdict, groups).item() == pytest.approx((log(10) + log(8)) / 2)
    assert group_cross_entropy(verdict, groups, by_router=True).item() == pytest.approx(
        log(10) / 4 + 3 * log(8) / 4
    )
    assert misplaced_certainty(verdict).item() == pytest.approx((log(2) - H1 + log(4) - H2) / 2)


def test_monotonicity_counts_only_rises():
    entropy = torch.tensor([[[1.0, 2.0], [1.5, 1.0], [1.0, 2.0]]])  # rises: (0.5, 0), then (0, 1)
    verdict = Verdict(None, None, None, entropy, None, None, None)
    assert monotonicity(verdict).item() == pytest.approx((0.25 + 0.5) / 2)
    assert monotonicity(verdict, exponential=True).item() == pytest.approx(exp(0.25) + exp(0.5))
    one_step = Verdict(None, None, None, entropy[:, :1], None, None, None)
    assert monotonicity(one_step).item() == monotonicity(one_step, exponential=True).item() == 0


def test_training_on_a_negative_raises_its_entropy():
    verifiers = mixture()[0]
    misplaced_certainty(verifiers(THOUGHT[:, None])).backward()
    torch.optim.SGD(verifiers.aspects.parameters(), lr=0.1).step()
    assert (verifiers(THOUGHT).entropy[0] > torch.tensor([H1, H2])).all()


def test_a_certain_verifier_has_finite_gradients():
    verifiers, thought = mixture()[0], torch.tensor([[1e4, 0.0]], requires_grad=True)
    verdict = verifiers(thought)
    (verdict.adjusted.sum() + verdict.entropy.sum()).backward()
    assert verdict.entropy[0, 1] == 0
    assert thought.grad.isfinite().all()


def test_without_a_router_the_weights_are_uniform():
    verifiers = MixtureOfVerifiers(2, (2, 3, 4), MixtureSettings(router=False))
    assert_close(verifiers(THOUGHT).weights, torch.full((1, 3), 1 / 3))


def test_an_mlp_verifier_has_prototypes_as_wide_as_a_thought():
    verifiers = MixtureOfVerifiers(6, (4,), MixtureSettings(depth=2, width=9))
    shapes = [tuple(parameter.shape) for parameter in verifiers.parameters() if parameter.ndim == 2]
    assert shapes == [(9, 6), (9, 9), (6, 9), (4, 6)]
