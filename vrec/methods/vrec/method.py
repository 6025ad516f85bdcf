"""Which stages VRec's settings call for."""

from collections.abc import Mapping
from typing import Any, ClassVar

from vrec.methods.interface import Facts, Stage
from vrec.methods.sasrec import SASRec
from vrec.methods.vrec import presets
from vrec.methods.vrec.generative import Lineage, TitleMethod
from vrec.methods.vrec.groups import chosen_aspects, grouping
from vrec.methods.vrec.reinforcement import ReinforcementSettings
from vrec.methods.vrec.settings import (
    Aspect,
    JointSchedule,
    LossSettings,
    PretrainSchedule,
    VerifierSettings,
)
from vrec.methods.vrec.stages import Collect, PretrainVerifiers, TrainReasoner


class VRec(TitleMethod):
    PRESETS: ClassVar[Mapping[str, Mapping[str, Any]]] = {"released": presets.RELEASED}
    INFERENCE_SETTINGS: ClassVar[tuple[str, ...]] = ("decoding", "model.reasoning_steps")
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"rl": {"epochs": 0}}
    SCRATCH_DEFAULTS: ClassVar[Mapping[str, Any]] = presets.FOR_SCRATCH
    PRETRAINED_DEFAULTS: ClassVar[Mapping[str, Any]] = presets.FOR_PRETRAINED

    verifier: VerifierSettings = VerifierSettings()
    loss: LossSettings = LossSettings()
    rl: ReinforcementSettings
    pretrain: PretrainSchedule
    joint: JointSchedule
    sasrec: SASRec = SASRec()

    def stages(self, facts: Facts, seed: int) -> list[Stage]:
        aspects, lineage = self._aspects(facts), self.warming(facts, seed, self.rl)
        warming, warmed = list(lineage.stages), lineage.weights
        if aspects:
            lineage.fields |= {
                "aspects": tuple(aspect.name for aspect in aspects),
                "mixture": self.verifier.mixture,
            }
            self._pretrain(lineage)
            lineage.fields |= {"loss": self.loss, "collected_flags": self.joint.positives == "collected"}
        lineage.train(TrainReasoner, "joint", self.joint)
        later: list[Stage] = [*lineage.stages[len(warming) :]]
        if any("collect" in stage.needs for stage in (*later, lineage.last)):
            share = 1.0 if self.pretrain.positives == "all" else self.pretrain.min_positive_share
            later.insert(0, Collect(name="collect", model=self.model, after=warmed, min_positive_share=share))
        return [self.tokenising(), *grouping(aspects, self.model.source, self.sasrec, seed), *warming, *later]

    def _aspects(self, facts: Facts) -> tuple[Aspect, ...]:
        """Without thoughts, or without a stage to train them, there is no use for verifiers."""
        if not self.model.reasoning_steps or not (self.pretrain.epochs or self.joint.epochs):
            return ()
        return chosen_aspects(self.verifier, facts, "collaborative")

    def _pretrain(self, lineage: Lineage) -> None:
        # β and γ belong to stage 2. Fixing them here lets a sweep over them share this stage.
        loss = LossSettings(alpha=self.loss.alpha, beta=1, gamma=0, weigh_by_router=self.loss.weigh_by_router)
        if self.pretrain.mode == "collected":
            lineage.train(PretrainVerifiers, "pretrain", self.pretrain, loss=loss)
        else:
            as_released = {"verifiers_only": True, "collected_flags": self.pretrain.positives == "generated"}
            lineage.train(TrainReasoner, "pretrain", self.pretrain, loss=loss, **as_released)
