"""Training one stage: updates, validation after each epoch, early stopping, checkpoints."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
import torch.distributed as dist

from vrec.data.chains import inference_order
from vrec.errors import DivergenceError
from vrec.evaluation.metrics import row_scores, target_ranks
from vrec.inference import ready_for_inference
from vrec.methods.interface import Inputs, RankingStage, Schedule, TrainStage
from vrec.tensors import Tensors, moved, take
from vrec_platform.compute import ComputeSettings
from vrec_platform.records import Measurement
from vrec_platform.train.batches import epoch_batches
from vrec_platform.train.checkpointer import Checkpointer
from vrec_platform.train.checkpoints import Checkpoints
from vrec_platform.train.engine import Engine
from vrec_platform.train.execution import configure_execution
from vrec_platform.train.gradient_accumulation import BatchRunner, LossAccumulator
from vrec_platform.train.host_group import broadcast_integers, get_host_group
from vrec_platform.train.weights_snapshot import WeightsSnapshot

_MEASUREMENTS_PER_EPOCH = 8
_FEWEST_STEPS_PER_MEASUREMENT = 10


class Decision(IntEnum):
    """What the listener instructs all ranks to do before the next optimizer step."""

    CONTINUE = 0
    CHECKPOINT_AND_STOP = 1
    STOP = 2  # Writes no checkpoint, even if one is due.


type Listener = Callable[[int, int, list[Measurement]], Decision]
"""Called on rank 0 with the completed step count, the maximum step count and any new measurements."""


@dataclass(frozen=True)
class Validation:
    k: int
    batch_size: int
    exclude_seen: bool = False


@dataclass(frozen=True)
class Trained:
    weights: Tensors  # memory-mapped
    report: dict[str, float]
    history: list[Measurement]


def learning_rate(schedule: Schedule, step: int, total_steps: int) -> float:
    """For the update that follows `step` others: a linear rise, then a linear fall towards zero."""
    rise = (step + 1) / max(1, schedule.ramp_steps)
    fall = (total_steps - step) / max(1, total_steps - schedule.ramp_steps)
    return schedule.learning_rate * min(rise, 1.0, fall)


class Training:
    """One worker's part in a stage. The process group exists already; only rank 0 writes and reports."""

    def __init__(
        self,
        stage: TrainStage,
        inputs: Inputs,
        compute: ComputeSettings,
        validation: Validation,
        checkpoints: Checkpoints,
        listener: Listener,
    ) -> None:
        self._stage, self._inputs, self._compute = stage, inputs, compute
        self._validation, self._listener = validation, listener
        self._device, self._leads = compute.claim_device(), dist.get_rank() == 0
        self._objective = stage.seeded_objective(inputs)
        configure_execution(self._objective, compute)
        self._train, self._valid = (
            BatchRunner(
                stage.rows(inputs, split),
                self._objective,
                compute,
                chained=split == "valid" or stage.schedule.chain_rows,
            )
            for split in ("train", "valid")
        )
        self._steps_per_epoch = math.ceil(self._train.size / stage.schedule.batch_size)
        self._total_steps = self._steps_per_epoch * stage.schedule.epochs
        self._told = 0  # measurements that the listener has had
        self._checkpointer = Checkpointer(checkpoints, compute.checkpoint_seconds)
        self._position = self._checkpointer.restore_weights(self._objective.model)
        self._engine = Engine(self._objective, stage.schedule, compute, self._device)
        self._checkpointer.restore_moments(self._engine.state)

    def run(self) -> Trained | None:
        """The best epoch's weights, or None if the listener stopped the stage."""
        schedule, position = self._stage.schedule, self._position
        try:
            while (
                position.epoch < schedule.epochs and position.epoch - position.best_epoch < schedule.patience
            ):
                if not self._train_epoch():
                    return None
                self._validate()
            report = position.best_values | {"best_epoch": position.best_epoch, "epochs": position.epoch}
            speeds = [
                point.values["train/rows_per_second"]
                for point in position.history
                if "epoch" not in point.values
            ]
            report["rows_per_second"] = statistics.median(speeds)
            best_weights = self._checkpointer.best_weights
            assert best_weights is not None
            if schedule.select == "loss" and isinstance(self._stage, RankingStage):
                report |= _prefixed("best", self._ranking_scores(best_weights))
            self._tell()
            return Trained(best_weights.map_tensors(), report, position.history)
        except DivergenceError as error:
            raise DivergenceError(
                f"Stage {self._stage.name} diverged after {position.step} updates: {error}. "
                "It was not stored. Lower its learning_rate, or the weight of that term."
            ) from None
        finally:
            self._engine.close()
            self._checkpointer.close()

    def _train_epoch(self) -> bool:
        stage, position = self._stage, self._position
        batches = epoch_batches(self._train.chains, stage.schedule.batch_size, stage.seed, position.epoch)
        interval = max(_FEWEST_STEPS_PER_MEASUREMENT, math.ceil(len(batches) / _MEASUREMENTS_PER_EPOCH))
        losses, rows, started = LossAccumulator(self._objective.coefficients), 0, time.perf_counter()
        first_index = position.step - position.epoch * len(batches)
        collated = (
            self._train.collate(self._engine, batch, training=True) for batch in batches[first_index:]
        )
        next_batch = next(collated, None)
        for index in range(first_index, len(batches)):
            if not self._keep_going():
                return False
            noise = np.random.SeedSequence([stage.seed, position.step, dist.get_rank()])
            torch.manual_seed(int(noise.generate_state(1)[0]))
            rate = learning_rate(stage.schedule, position.step, self._total_steps)
            assert next_batch is not None
            next_batch.run(self._engine, losses)
            next_batch = next(collated, None)  # while a GPU works through this batch
            try:
                norm = self._engine.step(rate)
            except DivergenceError:
                losses.compute_means()  # raises an error that names the term, if one is not finite
                raise
            position.step += 1
            rows += len(batches[index])
            if (index + 1) % interval == 0 or index + 1 == len(batches):
                values = losses.compute_means() | {
                    "learning_rate": rate,
                    "gradient_norm": norm,
                    "rows_per_second": rows / (time.perf_counter() - started),
                    "peak_memory_gib": self._engine.peak_bytes / 2**30,
                }
                self._measure(_prefixed("train", values))
                losses, rows, started = LossAccumulator(self._objective.coefficients), 0, time.perf_counter()
        return True

    def _validate(self) -> None:
        position = self._position
        self._engine.release_memory()
        losses = LossAccumulator(self._objective.coefficients, "validation loss")
        self._valid.collate(self._engine, torch.arange(self._valid.size), training=False).run(
            self._engine, losses
        )
        values = losses.compute_means()
        self._engine.release_memory()
        weights = None
        if self._stage.schedule.select == "ndcg":
            weights = WeightsSnapshot.from_state(self._engine.state)
            values |= self._ranking_scores(weights)
            score = values[f"ndcg_at_{self._validation.k}"]
        else:
            score = -self._objective.selection_loss(values)
        position.epoch += 1
        if position.best_score is None or score > position.best_score:
            position.best_score, position.best_epoch = score, position.epoch
            position.best_values = _prefixed("best", values)
            self._checkpointer.replace_best_weights(
                weights or WeightsSnapshot.from_state(self._engine.state), position
            )
        elif weights is not None:
            weights.close()
        self._measure(_prefixed("valid", values) | {"epoch": position.epoch})

    def _ranking_scores(self, weights: WeightsSnapshot) -> dict[str, float]:
        """Search makes unequally many backbone calls, which ZeRO-3 forbids, so it runs on a plain copy."""
        assert isinstance(self._stage, RankingStage)
        recommender = self._stage.recommender(self._inputs, weights.map_tensors())
        ready_for_inference(recommender, self._device, self._compute.dtype)
        k, valid = self._validation.k, self._inputs["valid"]
        ranks = {
            name: torch.zeros_like(valid["target"], device=self._device) for name in ("rank", "title_rank")
        }
        batches = inference_order(valid).split(self._validation.batch_size)
        for batch in batches[dist.get_rank() :: dist.get_world_size()]:
            rows = moved(take(valid, batch), self._device)
            seen = rows["history"] if self._validation.exclude_seen else None
            ranking = recommender.rank(rows["history"], k, excluded=seen)
            found = target_ranks(ranking, rows["target"], recommender.titles)
            for name, column in ranks.items():
                column[batch] = found[name]
        ranks = moved(ranks, "cpu")
        for column in ranks.values():  # Ranks finish their searches at different times.
            dist.all_reduce(column, group=get_host_group())
        return {name: float(scores.mean()) for name, scores in row_scores(ranks, [k]).items()}

    def _keep_going(self) -> bool:
        """Rank 0 decides for all whether to stop, and whether to write a checkpoint."""
        decision: int = self._tell()
        checkpoint_due = (
            self._leads
            and decision == Decision.CONTINUE
            and self._position.step > 0
            and self._checkpointer.is_due(self._engine.state, self._position)
        )
        decision, should_save = broadcast_integers(decision, checkpoint_due)
        if decision == Decision.STOP:
            return False
        if self._position.step and (should_save or decision == Decision.CHECKPOINT_AND_STOP):
            self._checkpointer.save(self._engine.state, self._position)
        return decision == Decision.CONTINUE

    def _tell(self) -> Decision:
        news, self._told = self._position.history[self._told :], len(self._position.history)
        if not self._leads:
            return Decision.CONTINUE
        return self._listener(self._position.step, self._total_steps, news)

    def _measure(self, values: dict[str, float]) -> None:
        self._position.history.append(Measurement(step=self._position.step, values=values))


def _prefixed(prefix: str, values: dict[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}
