"""Training through `vrec run`, and so Ray Train and DeepSpeed, beside the bare loop on the same batches.

python experiments/benchmarks/through_ray.py [--json] [options]
"""

import os
import tempfile
from functools import partial
from typing import Any

from meters import Spread, seconds
from workload import BareLoop, Workload, adamw, parser, report, stage_two

import vrec_platform
from vrec_platform.store import Store
from vrec_platform.train.batches import epoch_batches
from vrec_platform.train.gradient_accumulation import BatchRunner


def measure(workload: Workload) -> dict[str, Any]:
    options, device, schedule = workload.options, workload.device, workload.method.warmup
    updates = 1 + options.rounds  # each is an epoch, so the loop measures it apart
    settings = {
        "data": {"path": options.data, "items": options.items, "max_eval_rows": 1},
        "data.max_train_rows": schedule.batch_size,
        "model": workload.method.model.model_dump(),
        "train": workload.compute.model_dump(),
        "evaluation": {"test": False, "diagnostics": False, "thoughts": False},
        "verifier.aspects": [],
        "warmup": {"epochs": updates, "patience": updates, "chain_rows": schedule.chain_rows},
        "joint.epochs": 0,
    }
    model = workload.placed(workload.untuned())
    model.verifiers = None
    objective, optimiser = stage_two(model), adamw(model)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(VREC_STORAGE=folder, MLFLOW_TRACKING_URI="")
        run = vrec_platform.run("vrec", settings).run
        speeds = vrec_platform.Registry().history(run.id, "warmup/train/rows_per_second")
        rows = Store().tensors(run.stages["prepare"].files["train"])
    split = BatchRunner(rows, objective, workload.compute, chained=schedule.chain_rows)
    loop = BareLoop(split, objective, optimiser, capture=device.type == "cuda")
    batches = [epoch_batches(split.chains, split.size, 0, epoch)[0] for epoch in range(updates)]
    times = [seconds(partial(loop.update, batch), device) for batch in batches]
    # A process's first update pays for its memory.
    through_ray, bare = (
        Spread.of([speed for _, speed in speeds[1:]]),
        Spread.of([split.size / t for t in times[1:]]),
    )
    return {
        "rows_per_second": {"through_ray": through_ray, "bare": bare},
        "share_kept": through_ray.median / bare.median,
    }


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--rounds", type=int, default=3)
    chosen = options.parse_args()
    if chosen.qwen_shape or chosen.catalogue_size:
        options.error("`vrec run` cannot be given --qwen-shape or --catalogue-size")
    report(measure, chosen)
