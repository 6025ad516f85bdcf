"""What the benchmarks time: rows, a catalogue, and one set of weights under several settings."""

import argparse
import json
import math
import os
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, is_dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist

from vrec.data.catalogue import Catalogue
from vrec.errors import VrecError
from vrec.inference import cast_parameters, has_bf16_products, ready_for_inference
from vrec.methods.interface import Inputs, Objective
from vrec.methods.vrec import VRec
from vrec.methods.vrec.objectives import ReasonerObjective
from vrec.methods.vrec.recommender import TitleRecommender
from vrec.methods.vrec.settings import LossSettings
from vrec.model.backbone import Execution
from vrec.model.batch import Batch
from vrec.model.memory import get_free_memory
from vrec.model.prompt import tokenise
from vrec.model.reasoner import Reasoner
from vrec.model.settings import DecodingSettings, ModelSettings
from vrec.model.trie import Trie
from vrec.tensors import Tensors, load_weights, sharing_copy
from vrec_platform.compute import ComputeSettings
from vrec_platform.overrides import flattened
from vrec_platform.train.batches import epoch_batches
from vrec_platform.train.gradient_accumulation import BatchRunner, LossAccumulator
from vrec_platform.train.loss import LossModule

ASPECTS, CLASSES = ("title", "collaborative"), 25
QWEN_SHAPE = {
    "vocab_size": 151936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
type Shape = dict[str, Any]
_CDS = Path(__file__).resolve().parents[3] / "shared/data/amazon18_cds"
_TUNING_BATCH, _TUNING_RATE = 32, 3e-4


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, on_gpu = options.add_argument, torch.cuda.is_available()
    add("--data", default=str(_CDS), help="as data.path; by default the CDs split. MicroLens has long titles")
    add("--items", help="as data.items")
    add("--catalogue-size", type=int, default=0, help="fill the catalogue up with spliced titles")
    add("--backbone", default="HuggingFaceTB/SmolLM2-135M", help="as model.backbone")
    add("--qwen-shape", action="store_true", help="random weights of Qwen2.5-1.5B's shape")
    add("--steps", type=int, default=4, help="m")
    add("--chain-rows", action=argparse.BooleanOptionalAction, help="as joint.chain_rows")
    add("--tuning-updates", type=int, default=24, help=f"of {_TUNING_BATCH} rows each, before any timing")
    add("--keep", type=Path, help="a folder that keeps the tokenised rows and tuned weights for next time")
    add("--device", choices=("cpu", "cuda"), default="cuda" if on_gpu else "cpu")
    add("--precision", choices=("bf16", "fp32"), help="by default bf16, where the processor has it")
    add("--json", action="store_true", help="write one JSON value to standard output")
    return options


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def report(measure: Callable[[Workload], dict[str, Any]], options: argparse.Namespace) -> None:
    """Print what `measure` finds, and nothing else, to standard output."""
    try:
        with redirect_stdout(sys.stderr):
            figures = measure(Workload(options))
    except VrecError as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps(figures, indent=2, default=lambda v: asdict(v) if is_dataclass(v) else str(v)))
        return
    for name, value in flattened(figures).items():
        print(f"{name:<72}{value:.4g}" if isinstance(value, float) else f"{name:<72}{value}")


@dataclass
class Workload:
    options: argparse.Namespace

    def __post_init__(self) -> None:
        options = self.options
        native = options.device == "cuda" or has_bf16_products()
        precision = options.precision or ("bf16" if native else "fp32")
        self.compute = ComputeSettings(
            device=options.device, precision=precision, threads=torch.get_num_threads()
        )
        self.device = self.compute.claim_device()
        # The product's prompt and schedule for this backbone, and the published placeholder and softmax.
        published = {"placeholder": True, "softmax": "vocabulary"}
        self.method = VRec(
            model={"backbone": options.backbone, "reasoning_steps": options.steps} | published,
            **{}
            if options.chain_rows is None
            else {stage: {"chain_rows": options.chain_rows} for stage in ("warmup", "joint")},
        )
        if not dist.is_initialized():
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
            backend = "nccl" if options.device == "cuda" else "gloo"
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    def rows(self, split: str) -> Tensors:
        """Groups cost the same whatever they are, so they are not fitted."""
        rows = self._part(split)
        return rows | {"groups": torch.stack([rows["target"], rows["target"] // CLASSES], 1) % CLASSES}

    @property
    def tokens(self) -> Tensors:
        return self._part("tokens")

    @cached_property
    def tuned(self) -> Reasoner:
        """In the working precision, with the vocabulary softmax."""
        model = self.placed(self.untuned())
        load_weights(model, self._kept("weights", lambda: self.tune(model)))
        return model

    def untuned(self, tokens: Tensors | None = None, shape: Shape | None = None, **changes: Any) -> Reasoner:
        """With `shape` or --qwen-shape, the backbone is a Qwen2 of those sizes with random weights."""
        torch.manual_seed(0)
        shape = shape or (QWEN_SHAPE if self.options.qwen_shape else None)
        settings = ModelSettings(**self.method.model.model_dump() | changes)
        with tempfile.TemporaryDirectory() as folder:
            if shape:
                from transformers import AutoConfig, AutoModelForCausalLM

                config = AutoConfig.for_model("qwen2", **shape)
                with self.device:  # a GPU draws 1.5 billion weights in a moment
                    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
                settings = settings.model_copy(update={"backbone": folder})
            return Reasoner(settings, tokens or self.tokens, [CLASSES] * len(ASPECTS))

    def placed(self, model: Reasoner) -> Reasoner:
        cast_parameters(model, self.compute.dtype)
        return model.to(self.device).eval()

    def variant(self, model: Reasoner, **changes: Any) -> Reasoner:
        """The very same weights under another m or softmax."""
        other = sharing_copy(model)
        other.settings = model.settings.model_copy(update=changes)
        if not other.settings.reasoning_steps:
            other.thought_head = other.placeholder = other.verifiers = None
        if other.settings.softmax == "catalogue":
            sequences = torch.from_numpy(model.trie.sequences[model.trie.item_leaves])
            other.trie = Trie.build(sequences, skip_forced=True)
            other.token_head.whole_vocabulary = False
        return other

    def recommender(self, model: Reasoner, length_penalty: float = 0.0) -> TitleRecommender:
        """It scores as the baselines do: items that share a title each take all of its probability."""
        numbers = [str(number) for number in model.trie.item_leaves.tolist()]
        catalogue = Catalogue(numbers, numbers, [None] * len(numbers))
        inputs = Inputs(lambda: catalogue, {"train": lambda: self.rows("train")})
        decoding = DecodingSettings(length_penalty=length_penalty, item_score="title")
        recommender = TitleRecommender(inputs, sharing_copy(model), decoding)
        ready_for_inference(recommender, self.device, model.token_head.weight.dtype)
        return recommender

    def create_runner(self, objective: Objective, *, chained: bool | None = None) -> BatchRunner:
        """Return the training rows, as the product's loop holds them."""
        chained = self.method.joint.chain_rows if chained is None else chained
        return BatchRunner(self.rows("train"), objective, self.compute, chained=chained)

    def _part(self, name: str) -> Tensors:
        prefix = f"{name}/"
        return {
            key.removeprefix(prefix): value for key, value in self._data.items() if key.startswith(prefix)
        }

    @cached_property
    def _data(self) -> Tensors:
        return self._kept("rows", self._read)

    def _kept(self, name: str, make: Callable[[], Tensors]) -> Tensors:
        if self.options.keep is None:
            return make()
        sources = ("data", "items", "catalogue_size", "backbone", "qwen_shape", "tuning_updates")
        origin = {source: str(getattr(self.options, source)) for source in sources}
        file = self.options.keep / f"{name}.safetensors"
        if not file.exists():
            file.parent.mkdir(parents=True, exist_ok=True)
            safetensors.torch.save_file({k: v.contiguous() for k, v in make().items()}, file, origin)
        if safetensors.safe_open(file, "pt").metadata() != origin:
            raise VrecError(f"--keep: {file} was made with other options. Name another folder.")
        return safetensors.torch.load_file(file)

    def _read(self) -> Tensors:
        """Only this needs Polars and DuckDB; a host without them can be given the folder of `--keep`."""
        from vrec.data.assembly import assemble
        from vrec.data.dataset import as_tensors
        from vrec.data.settings import DataSettings
        from vrec.data.sources import locate

        options = self.options
        settings = DataSettings(path=options.data, items=options.items)
        source = locate(settings)
        dataset = assemble(source, source.read(), settings)
        titles = filled_up(dataset.items["title"].to_list(), options.catalogue_size)
        parts = {split: as_tensors(dataset.splits[split]) for split in ("train", "valid")}
        parts["tokens"] = tokenise(titles, self.method.model.source, self.method.model.prompt)
        return {f"{part}/{name}": value for part, table in parts.items() for name, value in table.items()}

    def tune(self, model: Reasoner) -> Tensors:
        """Untrained beams wander for longer. One set of weights serves every m, so each m takes turns."""
        say(f"Fine-tuning for {self.options.tuning_updates} updates")
        turns = [stage_two(self.variant(model, reasoning_steps=m)) for m in (4, 0, 1, 10)]
        for turn in turns:  # a few updates do not repay compilation
            turn.model.backbone.execution = Execution(static=self.device.type == "cuda")
        optimiser = adamw(model, _TUNING_RATE)
        loops = [BareLoop(self.create_runner(turn, chained=True), turn, optimiser) for turn in turns]
        batches = epoch_batches(loops[0].runner.chains, _TUNING_BATCH, seed=1, epoch=0)
        for number, batch in enumerate(batches[: self.options.tuning_updates]):
            loops[number % len(loops)].update(batch)
        return {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}


class BareLoop:
    """The product's micro-batches, model, losses and graphs, with plain PyTorch in DeepSpeed's place."""

    def __init__(
        self,
        runner: BatchRunner,
        objective: Objective,
        optimiser: torch.optim.Optimizer | None = None,
        *,
        capture: bool = False,
    ) -> None:
        self.runner, self.objective, self._optimiser = runner, objective, optimiser
        self._device = next(objective.parameters()).device
        self.loss = LossModule(objective, self._device, capture=capture)

    def run(self, batch: Batch, *, training: bool) -> Tensors:
        loss, sums = self.loss(batch)
        loss.backward()
        return sums

    def get_activation_memory(self) -> int:
        return get_free_memory(self._device) // 2

    def accumulate(self, indices: torch.Tensor) -> None:
        self.runner.collate(self, indices, training=True).run(
            self, LossAccumulator(self.objective.coefficients)
        )

    def update(self, indices: torch.Tensor) -> None:
        """Accumulate the gradient of the rows `indices`, clip it and apply AdamW."""
        self.accumulate(indices)
        norm = torch.nn.utils.clip_grad_norm_(self.objective.parameters(), 1.0)
        self._optimiser.step()
        self._optimiser.zero_grad()
        if not math.isfinite(norm):  # the loop's one read of the device
            raise VrecError(f"The gradient's norm is {norm}.")


def adamw(model: torch.nn.Module, rate: float = 0.0) -> torch.optim.AdamW:
    """At a rate of 0 it does all of its work and leaves the weights as they are."""
    return torch.optim.AdamW(model.parameters(), lr=rate, weight_decay=0.0, fused=True)


def stage_two(model: Reasoner) -> ReasonerObjective:
    return ReasonerObjective(model, LossSettings(), ASPECTS if model.verifiers else ())


def filled_up(titles: list[str], size: int) -> list[str]:
    """`titles`, then distinct ones that open like one of them and go on with words of the others."""
    words, random = [title.split() for title in titles], np.random.default_rng(0)
    vocabulary = [word for title in words for word in title]
    extra: dict[str, None] = {}
    while len(titles) + len(extra) < size:
        for opening, *picks in random.integers(len(vocabulary), size=(size - len(titles) - len(extra), 4)):
            start = words[opening % len(words)]
            extra[
                " ".join(
                    [*start[: 1 + len(start) // 2], *(vocabulary[pick] for pick in picks[: 1 + opening % 3])]
                )
            ] = None
    return [*titles, *extra]
