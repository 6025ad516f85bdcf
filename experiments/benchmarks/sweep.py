"""A 12-trial sweep over β and γ beside 12 separate runs, each from an empty store, and a trial's fixed cost.

    python experiments/benchmarks/sweep.py [key=value ...]

Overrides go to the runs and the trials alike. It prints one JSON object.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from vrec_platform import Registry

BETAS, GAMMAS = [0.3, 0.5, 0.7, 1], [0.1, 0.5, 1]
STUDY = ["study", "loss_weights", "recipe=quickstart", f"grid.loss.beta={BETAS}", f"grid.loss.gamma={GAMMAS}"]
AS_IN_A_TRIAL = ["evaluation.diagnostics=false", "evaluation.thoughts=false"]
NEXT_TO_NO_WORK = ["data.max_train_rows=16", "data.max_eval_rows=4", "joint.epochs=1", "concurrency=1"]


def vrec(store: str, *arguments: str) -> tuple[float, Any]:
    """The seconds that the command takes, and its answer."""
    environment = {name: value for name, value in os.environ.items() if name != "MLFLOW_TRACKING_URI"}
    command, started = [sys.executable, "-m", "vrec_platform", *arguments, "--json"], time.perf_counter()
    finished = subprocess.run(
        command, env=environment | {"VREC_STORAGE": store}, stdout=subprocess.PIPE, check=True
    )
    return time.perf_counter() - started, json.loads(finished.stdout)


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        sweep, _ = vrec(f"{folder}/sweep", *STUDY, *overrides)
        separate = [
            vrec(
                f"{folder}/{beta}-{gamma}",
                "run",
                "quickstart",
                *AS_IN_A_TRIAL,
                *overrides,
                f"loss.beta={beta}",
                f"loss.gamma={gamma}",
            )[0]
            for beta, gamma in itertools.product(BETAS, GAMMAS)
        ]
        _, idle = vrec(f"{folder}/idle", *STUDY, *overrides, *NEXT_TO_NO_WORK)
        trials = Registry(f"sqlite:///{folder}/idle/mlflow.db").runs(study=idle["study_id"])
    # The first trial also computes the shared stages, and starts the workers.
    starts = sorted(trial.started.timestamp() for trial in trials)[1:]
    figures = {
        "sweep_seconds": sweep,
        "separate_seconds": sum(separate),
        "separate_range": [min(separate), max(separate)],
        "sweep_over_separate": sweep / sum(separate),
        "fixed_seconds_per_trial": statistics.median(b - a for a, b in itertools.pairwise(starts)),
    }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main(sys.argv[1:])
