"""The settings of `fusion`, and the stages that they call for."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from vrec.methods.common.backbones import BackboneMethod
from vrec.methods.evidence import Evidence
from vrec.methods.fusion.stages import ChooseWeight, PickLeaders, TrainReranker
from vrec.methods.interface import Facts, Schedule, Stage
from vrec.methods.sasrec import SASRec
from vrec.methods.vrec.generative import GenerativeMethod
from vrec.methods.vrec.groups import chosen_aspects, grouping
from vrec.methods.vrec.settings import LossSettings, VerifierSettings, plain
from vrec.methods.vrec.stages import Tokenise
from vrec.model.settings import DecodingSettings, ModelSettings
from vrec.settings import merged


class RerankSettings(Schedule):
    epochs: int = Field(3, ge=1)
    batch_size: int = Field(32, ge=1)
    select: Literal["ndcg", "loss"] = "loss"
    depth: int = Field(20, ge=1, le=100)
    """How many of the best items of `evidence` the language model reranks; at most its whole shortlist."""
    weight: float = Field(0.1, gt=0)
    """In training, an item scores log prior + weight · log p(title)."""
    final_shares: tuple[Annotated[float, Field(ge=0)], ...] = Field((0, 0.25, 0.5, 1), min_length=1)
    """Afterwards validation chooses among these shares of that weight. At 0 the model is not asked."""


class Fusion(BackboneMethod):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"model": {"prompt": {"max_title_tokens": 16}}}
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = merged(
        GenerativeMethod.SCRATCH_DEFAULTS,
        # With few tokens, like titles share some.
        {"model": {"dropout": 0.1, "scratch": {"vocabulary": 2048}}, "rerank": {"weight_decay": 0.5}},
    )
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = {"rerank": {"epochs": 1, "learning_rate": 1e-4}}

    evidence: Evidence = Evidence()
    model: ModelSettings
    verifier: VerifierSettings = VerifierSettings()
    loss: LossSettings = LossSettings()
    rerank: RerankSettings
    sasrec: SASRec = SASRec()

    def labels(self) -> list[str]:
        return ["an extension of VRec", *super().labels(), f"m={self.model.reasoning_steps}"]

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        aspects = chosen_aspects(self.verifier, facts, "transitions") if self.model.reasoning_steps else ()
        ranker, depth = self.evidence.ranking(seed), min(self.rerank.depth, self.evidence.shortlist.size)
        weights = tuple(share * self.rerank.weight for share in self.rerank.final_shares)
        rerank = TrainReranker(
            name="rerank",
            evidence=ranker,
            model=self.model,
            aspects=tuple(aspect.name for aspect in aspects),
            mixture=self.verifier.mixture,
            loss=self.loss,
            decoding=DecodingSettings(),
            depth=depth,
            weight=self.rerank.weight,
            schedule=plain(self.rerank),
            seed=seed,
        )
        stages = [
            *self.evidence.stages(facts, seed),
            PickLeaders(name="leaders", evidence=ranker, depth=depth),
            Tokenise(name="tokens", source=self.model.source, prompt=self.model.prompt),
            *grouping(aspects, self.model.source, self.sasrec, seed),
            rerank,
            ChooseWeight(name="weight", trained=rerank, weights=weights),
        ]
        # The groups may ask for the statistics a second time.
        return list({stage.name: stage for stage in stages}.values())
