"""The verifiers' loss terms. Each takes a verdict on thoughts [B, m, d] and gives one value per row."""

from torch import Tensor

from vrec.model.verifiers import Verdict


def group_cross_entropy(verdict: Verdict, groups: Tensor, *, by_router: bool = False) -> Tensor:
    """L_v of a positive (Eq. 11): the cross-entropy of the target's `groups` [B, n], averaged over steps.

    Verifiers count equally or, as released, by the last step's router weights.
    """
    labels = groups[:, None, :, None].expand(-1, verdict.log_probs.shape[1], -1, -1)
    per_verifier = -verdict.log_probs.gather(-1, labels)[..., 0].mean(1)
    return (per_verifier * verdict.weights[:, -1]).sum(1) if by_router else per_verifier.mean(1)


def misplaced_certainty(verdict: Verdict) -> Tensor:
    """L_v of a negative, before α: ln d − H. Eq. 11 prints +H, which would sharpen it, against the text."""
    return verdict.certainty.mean((1, 2))


def monotonicity(verdict: Verdict, *, exponential: bool = False) -> Tensor:
    """L_m (Eq. 13): the mean rise of entropy from step to step or, as released, Σ_t exp(rise_t)."""
    rises = verdict.entropy.diff(dim=1).relu().mean(2)
    return rises.exp().sum(1) if exponential else rises.sum(1) / max(1, rises.shape[1])
