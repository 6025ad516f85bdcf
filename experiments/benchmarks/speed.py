"""Training and search beside the released procedure and beside stock transformers, on the same weights.

    python experiments/benchmarks/speed.py [--json] [options]

docs/speed.md gives the method. It needs neither Ray nor DeepSpeed.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from baselines import BEAMS, Baseline
from meters import Spread, matrix_product_rate, operations, seconds, seconds_with_room, tensor_bytes
from torch import Tensor
from workload import BareLoop, Workload, adamw, parser, report, say, stage_two

from vrec.data.chains import inference_order
from vrec.errors import VrecError
from vrec.inference import rows_at_once
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.model.reasoner import Reasoner
from vrec.tensors import Tensors, moved, take
from vrec_platform.train.batches import epoch_batches

# Each is the time of the first contestant over that of the second.
SPEEDUPS = {
    "train": ("train/released", "train/ours"),
    "decode": ("decode/released", "decode/ours"),
    "decode_catalogue": ("decode/released", "decode/ours_catalogue"),
    "decode_length_penalty_1": ("decode/released_length_penalty_1", "decode/ours_length_penalty_1"),
    "train_m0": ("train/stock", "train/ours_m0"),
    "decode_m0": ("decode/stock", "decode/ours_m0"),
}
COSTS = {
    "decode_m10_over_m1": ("decode/ours_m10", "decode/ours_m1"),
    "throughput_kept_with_checkpointing": ("train/ours", "train/ours_checkpointed"),
}
_ROWS_IN_FP32, _USERS_FOR_MEMORY, _ROWS_FOR_MEMORY = 2, 4, 16
_TOLERANCE = 1e-3


@dataclass
class Contestant:
    work: Callable[[Tensor], object]  # given the numbers of some rows
    shares: list[Tensor]  # the rows of each round
    batch_size: int | None = None  # these two are chosen for a baseline; the product keeps to its defaults
    attention: str | None = None
    seconds_per_row: list[float] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    release_graphs: Callable[[], None] | None = None  # a GPU cannot hold every contestant's graphs at once

    def take_turn(self, number: int, device: torch.device) -> None:
        rows = self.shares[number]
        if device.type == "cuda" and not self.attention:  # compile and capture
            self.work(rows)
        self.seconds_per_row.append(seconds(lambda: self.results.append(self.work(rows)), device) / len(rows))
        if self.release_graphs:
            self.release_graphs()


class Race:
    def __init__(self, workload: Workload) -> None:
        self.workload, self.options, self.device = workload, workload.options, workload.device
        self.train, self.valid = workload.rows("train"), workload.rows("valid")
        self.model = workload.tuned
        # One update as the product draws it, and validation rows at random.
        chains = workload.create_runner(stage_two(self.model)).chains
        self.batch = epoch_batches(chains, self.options.train_rows, seed=0, epoch=0)[0]
        self.users = _shuffled(torch.arange(len(self.valid["target"])))[: self.options.users]

    def agreement(self) -> dict[str, dict[str, float]]:
        """In fp32, both sides must have the same loss, and our lists must score no lower."""
        exact = copy.deepcopy(self.model).float()
        exact.backbone.execution = replace(exact.backbone.execution, compile_backend=None)
        rows = take(self.train, self.batch[:_ROWS_IN_FP32])
        histories = self.valid["history"][self.users[:_ROWS_IN_FP32]].to(self.device)
        found = {}
        for name, m, penalties in (("released", self.options.steps, (0.0, 1.0)), ("stock", 0, (0.0,))):
            model = self.workload.variant(exact, reasoning_steps=m)
            baseline = Baseline(model)
            with torch.no_grad():
                ours, theirs = _loss(model, rows), float(baseline.loss(moved(rows, self.device)))
            found[f"{name}/loss"] = {"ours": ours, "theirs": theirs}
            if not abs(ours - theirs) <= _TOLERANCE * theirs:
                raise VrecError(f"Our loss is {ours}, and the {name} one {theirs}. Nothing was timed.")
            for penalty in penalties:
                lists = _compared(
                    _search(self.workload.recommender(model, penalty), histories),
                    baseline.search(histories, penalty, scored=True),
                )
                found[f"{name}/lists_at_length_penalty_{penalty:g}"] = lists
                if not lists["our_score"] >= lists["their_score"] - _TOLERANCE:
                    raise VrecError(f"Our lists are worse than the {name} ones: {lists}. Nothing was timed.")
        return found

    def contestants(self) -> dict[str, Contestant]:
        variant = partial(self.workload.variant, self.model)
        plain = variant(reasoning_steps=0)
        entries = {
            "train/released": self._baseline_training(Baseline(self.model)),
            "train/ours": self._training(self.model),
            "train/ours_checkpointed": self._training(self._checkpointed()),
            "train/stock": self._baseline_training(Baseline(plain)),
            "train/ours_m0": self._training(plain),
            "decode/released": self._baseline_search(Baseline(self.model)),
            "decode/ours": self._decoding(self.model),
            "decode/ours_catalogue": self._decoding(variant(softmax="catalogue")),
            "decode/stock": self._baseline_search(Baseline(plain)),
            **{f"decode/ours_m{m}": self._decoding(variant(reasoning_steps=m)) for m in (0, 1, 10)},
        }
        # To save time, the other penalty gets one share of the users, and the same choices.
        released = entries["decode/released"]
        few = released.shares[0]
        entries["decode/released_length_penalty_1"] = replace(
            released,
            work=partial(released.work, penalty=1.0),
            shares=self._shares(few, self.valid),
            seconds_per_row=[],
            results=[],
        )
        ours = self._decoding(self.model, 1.0)
        return entries | {"decode/ours_length_penalty_1": replace(ours, shares=[few] * self.options.rounds)}

    def timed_agreement(self, released: Contestant) -> dict[str, float]:
        """Of the lists that were timed, in the working precision."""
        leaves, scores = zip(*(batch for share in released.results for batch in share), strict=True)
        histories = self.valid["history"][torch.cat(released.shares)].to(self.device)
        ours = _search(self.workload.recommender(self.model), histories)
        return _compared(ours, (torch.cat(leaves), torch.cat(scores)))

    def memory(self) -> dict[str, float]:
        """Peak MiB of tensors, without weights and gradients."""
        histories = self.valid["history"][self.users[:_USERS_FOR_MEMORY]].to(self.device)
        works = {
            "decode/released": partial(Baseline(self.model).search, histories, 0.0),
            "decode/ours": partial(self.workload.recommender(self.model).rank, histories, BEAMS),
        }
        for name, model in (("train/ours", self.model), ("train/ours_checkpointed", self._checkpointed())):
            objective = stage_two(model)
            loop = BareLoop(self.workload.create_runner(objective), objective)
            works[name] = partial(loop.accumulate, self.batch[:_ROWS_FOR_MEMORY])
        for parameter in self.model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        peaks = {name: tensor_bytes(work, self.device)[0] / 2**20 for name, work in works.items()}
        self.model.zero_grad()
        return peaks | {
            "decode_over_released": peaks["decode/ours"] / peaks["decode/released"],
            "checkpointed_over_plain": peaks["train/ours_checkpointed"] / peaks["train/ours"],
        }

    def _checkpointed(self) -> Reasoner:
        model = self.workload.variant(self.model)
        model.backbone.checkpoint_activations()
        return model

    def _training(self, model: Reasoner) -> Contestant:
        objective = stage_two(model)
        runner, capture = self.workload.create_runner(objective), self.device.type == "cuda"
        loop = BareLoop(runner, objective, adamw(model), capture=capture)
        shares = [self.batch] * self.options.rounds
        return Contestant(loop.update, shares, release_graphs=loop.loss.release_memory)

    def _decoding(self, model: Reasoner, length_penalty: float = 0.0) -> Contestant:
        recommender = self.workload.recommender(model, length_penalty)

        def work(users: Tensor) -> None:
            rows = take(self.valid, users)
            for batch in inference_order(rows).split(rows_at_once(None, self.device.type)):
                recommender.rank(rows["history"][batch].to(self.device), BEAMS)

        return Contestant(work, [self.users] * self.options.rounds)

    def _baseline_training(self, baseline: Baseline) -> Contestant:
        """It is spared the optimiser. Stock batches are sorted by length; released ones are shuffled."""

        def work(rows: Tensor, size: int) -> None:
            for batch in rows.split(size):
                baseline.loss(moved(take(self.train, batch), self.device)).backward()
            self.model.zero_grad()

        shares = self._shares(self.batch, self.train)
        return self._at_its_best(baseline, work, list(map(_shuffled, shares)) if baseline.steps else shares)

    def _baseline_search(self, baseline: Baseline) -> Contestant:
        def work(users: Tensor, size: int, penalty: float = 0.0) -> list[tuple[Tensor, Tensor]]:
            histories = self.valid["history"][users].to(self.device)
            return [baseline.search(batch, penalty, scored=True) for batch in histories.split(size)]

        return self._at_its_best(baseline, work, self._shares(self.users, self.valid))

    def _at_its_best(self, baseline: Baseline, work: Any, shares: list[Tensor]) -> Contestant:
        """Take the faster attention, then the best of three batch sizes, going on while the largest wins.

        Trials take rows from the middle of a share, so that they are padded as much as the timed batches.
        """
        order = shares[0]

        @cache
        def cost(attention: str, count: int, size: int) -> float:
            baseline.decoder.set_attn_implementation(attention)
            rows = order[max(0, (len(order) - count) // 2) :][:count]
            return seconds_with_room(partial(work, rows, size), self.device)

        cost("eager", 1, 1)  # the first call sets kernels up
        attention, count = min(("sdpa", "eager"), key=lambda name: cost(name, 2, 2)), 4
        size = min((1, 2, 4), key=partial(cost, attention, count))
        while size == count and 2 * count <= len(order):
            count *= 2
            size = min((size, count), key=partial(cost, attention, count))
        baseline.decoder.set_attn_implementation(attention)
        return Contestant(partial(work, size=size), shares, size, attention)

    def _shares(self, numbers: Tensor, split: Tensors) -> list[Tensor]:
        """A baseline does each row once, in shares of like length. Each share is sorted by length."""
        lengths = self.model.get_history_lengths(split["history"][numbers])
        rounds = self.options.rounds
        places = torch.arange(len(numbers)) % (2 * rounds)
        dealt = torch.minimum(places, 2 * rounds - 1 - places)
        return [numbers[lengths.argsort()][dealt == share] for share in range(rounds)]


def measure(workload: Workload) -> dict[str, Any]:
    race, device, options = Race(workload), workload.device, workload.options
    torch.backends.cuda.enable_cudnn_sdp(False)  # its plan for each new shape would slow only the baselines
    say("Checking agreement")
    agreement = race.agreement()
    say("Choosing the baselines' batch sizes")
    contestants = race.contestants()
    gigaflop = {}
    for name, contestant in contestants.items():
        # The operations of a graph's replay cannot be counted.
        if device.type == "cpu" and name in (
            "train/ours",
            "decode/ours",
            "decode/ours_catalogue",
        ):  # this also warms it up
            rows = contestant.shares[0]
            gigaflop[name] = operations(partial(contestant.work, rows)) / len(rows) / 1e9
    for number in range(options.rounds):
        say(f"Round {number + 1} of {options.rounds}")
        for contestant in contestants.values():
            contestant.take_turn(number, device)

    times = {name: contestant.seconds_per_row for name, contestant in contestants.items()}
    ratios = {
        name: Spread.of([a / b for a, b in zip(times[first], times[second], strict=True)])
        for name, (first, second) in (SPEEDUPS | COSTS).items()
    }
    say("Measuring memory")
    return {
        "speedup": {name: ratios[name].median for name in SPEEDUPS},
        "ratios": ratios,
        "milliseconds_per_row": {name: Spread.of([1000 * t for t in times[name]]) for name in sorted(times)},
        "baselines": {
            name: {"batch_size": entry.batch_size, "attention": entry.attention}
            for name, entry in contestants.items()
            if entry.attention
        },
        "agreement": agreement
        | {"released/timed_lists": race.timed_agreement(contestants["decode/released"])},
        "memory_mib": race.memory(),
        "gigaflop_per_row": gigaflop,
        "gigaflop_per_second": {name: work / Spread.of(times[name]).median for name, work in gigaflop.items()}
        | {"matrix_product": matrix_product_rate(device, workload.compute.dtype) / 1e9},
        "settings": vars(options) | workload.compute.model_dump(include={"precision", "threads"}),
    }


def _loss(model: Reasoner, rows: Tensors) -> float:
    objective = stage_two(model)
    terms, counts = objective(objective.collate(rows).to(model.backbone.device)), objective.counts(rows)
    return sum(
        weight * float(terms[name].sum() / max(1, counts[name].sum() if name in counts else len(terms[name])))
        for name, weight in objective.coefficients.items()
    )


@torch.inference_mode()
def _search(recommender: TitleRecommender, histories: Tensor) -> tuple[Tensor, Tensor]:
    leaves, scores = recommender.search(histories, BEAMS)
    return torch.from_numpy(leaves), torch.from_numpy(scores)


def _compared(ours: tuple[Tensor, Tensor], theirs: tuple[Tensor, Tensor]) -> dict[str, float]:
    shared = (ours[0][:, :, None] == theirs[0][:, None]).any(2)
    return {
        "overlap": float(shared.float().mean()),
        "our_score": float(ours[1].mean()),
        "their_score": float(theirs[1].mean()),
    }


def _shuffled(rows: Tensor) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]


def main() -> None:
    options, scale = parser(__doc__), 8 if torch.cuda.is_available() else 1
    options.add_argument("--train-rows", type=int, default=64 * scale, help="rows in the timed update")
    options.add_argument("--users", type=int, default=48 * scale, help="rows to rank")
    options.add_argument("--rounds", type=int, default=3)
    chosen = options.parse_args()
    if min(chosen.train_rows, chosen.users) < chosen.rounds**2 or min(chosen.rounds, chosen.steps) < 1:
        options.error("--steps and --rounds must be at least 1, and each number of rows at least rounds²")
    report(measure, chosen)


if __name__ == "__main__":
    main()
