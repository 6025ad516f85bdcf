"""What an update and a search cost the host, and the shapes that CUDA graphs need. It needs no GPU.

python experiments/benchmarks/dispatch.py [--json] [options]

The model has Qwen2.5-1.5B's 28 layers and a negligible width. docs/speed.md gives the method.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from baselines import BEAMS
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from workload import QWEN_SHAPE, BareLoop, Workload, adamw, parser, report, say, stage_two

from vrec.model.backbone import Execution
from vrec.model.batch import ShapeBuckets
from vrec.model.reasoner import Reasoner
from vrec.tensors import take
from vrec_platform.train.batches import Slicer, epoch_batches
from vrec_platform.train.gradient_accumulation import BatchRunner

_NARROW_SHAPE = QWEN_SHAPE | {"hidden_size": 24, "intermediate_size": 16}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEX_OPERATORS = (torch.ops.aten.index.Tensor, torch.ops.aten.index_put_.default)
_CONVERSIONS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)


@dataclass
class Counts:
    operator_calls: int = 0
    host_syncs: int = 0


@contextmanager
def count_calls(model: torch.nn.Module) -> Iterator[Counts]:
    """Count operators, and the reads of tensors that would be on a GPU.

    Those are the model's own, every tensor that an operator computes while the model runs, and all that
    derive from them. Host tables that the loop indexes before that, such as its rows, do not count.
    """
    counts, on_device = Counts(), WeakIdKeyDictionary()
    on_device.update(dict.fromkeys([*model.parameters(), *model.buffers()]))
    depth = [0]

    def is_on_device(values: Any) -> bool:
        return any(isinstance(value, torch.Tensor) and value in on_device for value in tree_leaves(values))

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **kwargs or {})
            if depth[0] or is_on_device((args, kwargs)):
                counts.operator_calls += 1
                reads = bool(_DATA_DEPENDENT_TAGS & set(operator.tags))
                if operator in _INDEX_OPERATORS:  # only a mask makes their shapes depend on data
                    reads = any(index is not None and index.dtype == torch.bool for index in args[1])
                counts.host_syncs += reads
                on_device.update(dict.fromkeys(filter(torch.is_tensor, tree_leaves(result))))
            return result

    class Conversions(TorchFunctionMode):
        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            counts.host_syncs += function in _CONVERSIONS and bool(depth[0] or is_on_device(args))
            return function(*args, **kwargs or {})

    def enter(*_: Any) -> None:
        depth[0] += 1

    def leave(*_: Any) -> None:
        depth[0] -= 1

    with (
        model.register_forward_pre_hook(enter),
        model.register_forward_hook(leave),
        Conversions(),
        Operators(),
    ):
        yield counts


def measure_update(workload: Workload, model: Reasoner, row_count: int) -> Counts:
    objective = stage_two(model)
    compute = workload.compute.model_copy(update={"micro_batch_size": row_count})
    runner = BatchRunner(workload.rows("train"), objective, compute, chained=False)
    loop = BareLoop(runner, objective, adamw(model), capture=True)
    first, second, *_ = epoch_batches(loop.runner.chains, row_count, seed=0, epoch=0)
    loop.update(first)
    with count_calls(objective) as counts:
        loop.update(second)
    return counts


def measure_search(workload: Workload, model: Reasoner) -> dict[str, float]:
    recommender = workload.recommender(model)
    step_calls: list[object] = []
    recommender.model.token_head.register_forward_hook(lambda *_: step_calls.append(None))
    with count_calls(recommender.model.backbone) as counts, torch.no_grad():
        recommender.search(workload.rows("valid")["history"][:4], BEAMS)
    steps = len(step_calls)
    return {"steps": steps, "host_syncs_per_step": counts.host_syncs / steps, **vars(counts)}


def measure_buckets(workload: Workload, model: Reasoner, batch_size: int, workers: int) -> dict[str, float]:
    """Collate the first worker's share of each batch of an epoch, as one micro-batch."""
    objective, rows, buckets = stage_two(model), workload.rows("train"), ShapeBuckets()
    chains, costs = workload.create_runner(objective).chains, objective.estimate_costs(rows)
    slicer = Slicer(chains, costs.lengths, costs.overheads, budget=2**40, rank=0, workers=workers)
    real_tokens = padded_tokens = unbucketed_count = 0
    for indices in epoch_batches(chains, batch_size, seed=0, epoch=0):
        ((share, _),) = slicer(indices)
        batch = objective.collate(take(rows, share))
        sizes = buckets.select(batch)
        unbucketed_count += sizes is None
        real_tokens += sum(len(slots) for name, slots in batch.tensors.items() if name.endswith("/slots"))
        padded_tokens += batch.count_tokens(sizes or batch.get_sizes())
    return {
        "bucket_count": len(buckets.buckets) + unbucketed_count,
        "padding_fraction": 1 - real_tokens / padded_tokens,
    }


def measure(workload: Workload) -> dict[str, Any]:
    options = workload.options
    model = workload.placed(workload.untuned(shape=_NARROW_SHAPE))
    model.backbone.execution = Execution(static=True, capture=True)
    say("Counting calls")
    update = measure_update(workload, model, options.batch_size // 8)
    search = measure_search(workload, model)
    say("Collating an epoch")
    by_workers = {
        f"workers_{count}": measure_buckets(workload, model, options.batch_size, count) for count in (1, 8)
    }
    worst = {name: max(result[name] for result in by_workers.values()) for name in by_workers["workers_1"]}
    return {"update": vars(update) | worst | by_workers, "search": search}


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--batch-size", type=int, default=128, help="rows in an update, over all workers")
    options.set_defaults(device="cpu", precision="fp32", chain_rows=False)
    report(measure, options.parse_args())
