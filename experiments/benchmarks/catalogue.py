"""A catalogue of a million titles beside the data's own: building its trie, and searching it.

python experiments/benchmarks/catalogue.py [--json] [options]
"""

import argparse
import resource
import sys
import time
from functools import partial
from typing import Any

import torch
from meters import Spread, in_a_new_process, seconds
from workload import Workload, parser, report, say

from vrec.model.trie import Trie
from vrec.tensors import Tensors, load_weights

_USERS, _ROUNDS = 64, 3


def measure(workload: Workload) -> dict[str, Any]:
    options, device = workload.options, workload.device
    say("Building")
    tokens, figures = in_a_new_process(_build, _changed(options, catalogue_size=options.large, keep=None))

    large = workload.placed(workload.untuned(tokens))
    load_weights(large, dict(workload.tuned.named_parameters()))
    histories = workload.rows("valid")["history"]
    histories = histories[torch.randperm(len(histories), generator=torch.Generator().manual_seed(0))[:_USERS]]
    for softmax in ("vocabulary", "catalogue"):
        say(f"Searching with the {softmax} softmax")
        searches = [
            partial(
                workload.recommender(workload.variant(model, softmax=softmax)).rank, histories.to(device), 10
            )
            for model in (workload.tuned, large)
        ]
        rounds = [[seconds(search, device) for search in searches] for _ in range(_ROUNDS)]
        figures[softmax] = {
            "milliseconds_per_user": Spread.of([1000 * slow / len(histories) for _, slow in rounds]),
            "over_the_small_catalogue": Spread.of([slow / fast for fast, slow in rounds]),
        }
    return figures


def _build(options: argparse.Namespace) -> tuple[Tensors, dict[str, Any]]:
    started = time.perf_counter()
    tokens = Workload(options).tokens
    tokenised = time.perf_counter()
    trie = Trie.build(tokens["targets"], skip_forced=False)  # the larger of the two kinds
    return tokens, {
        "distinct_titles": len(trie.lengths),
        "seconds_to_make_and_tokenise_titles": tokenised - started,
        "seconds_to_build_the_trie": time.perf_counter() - tokenised,
        "peak_resident_gib": _peak_resident_bytes() / 2**30,
    }


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _changed(options: argparse.Namespace, **changes: Any) -> argparse.Namespace:
    return argparse.Namespace(**vars(options) | changes)


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--large", type=int, default=1_000_000, help="titles in the large catalogue")
    report(measure, options.parse_args())
