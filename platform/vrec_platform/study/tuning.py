"""One run of Ray Tune over some of a study's trials."""

import sys
import tempfile
from concurrent.futures import Future, wait
from typing import Any

import ray
from ray import tune

from vrec_platform import cluster
from vrec_platform.background import in_background
from vrec_platform.console import ProgressDisplay
from vrec_platform.mailbox import Progress
from vrec_platform.registry import PRUNED_TAG, Registry
from vrec_platform.runtime.ray_compat import remove_orphaned_placement_groups
from vrec_platform.runtime.waiting import WaitReporter
from vrec_platform.study.design import Trial
from vrec_platform.study.runner import Orders, TrialRunner
from vrec_platform.study.trial_queue import TrialQueue

_POLL_INTERVAL_SECONDS = 1.0
_STOP_TIMEOUT_SECONDS = 30


class _Supervisor(tune.Callback):
    """Records what a trial cannot record itself: that it was pruned, or that its process died."""

    def __init__(
        self, orders: Orders, registry: Registry, display: ProgressDisplay, count: int, reporter: WaitReporter
    ) -> None:
        self._orders, self._registry, self._display, self._reporter = orders, registry, display, reporter
        self.left, self._count = count, count
        self._running_names: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {}  # Tune pickles its callbacks for a restore, which a study does from MLflow instead

    def on_trial_start(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._running_names[trial.trial_id] = _name(trial)
        self._update_wait_subject()

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        result, metric = trial.last_result, self._orders.ledger.design.settings.metric
        self._running_names.pop(trial.trial_id, None)
        if "blocking_key" in result:
            stage = result["blocking_stage"]
            self._display.console.print(f"  {_name(trial)}: deferred until another trial finishes {stage}")
            return
        outcome = "finished"
        if "epoch" in result:
            self._registry.client.set_tag(result["run_id"], PRUNED_TAG, int(result["epoch"]))
            outcome = f"pruned after epoch {result['epoch']:.0f}"
        self._announce(trial, f"{outcome}, {metric} {result['score']:.4f}")

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._running_names.pop(trial.trial_id, None)
        self._orders.claims.defer.remote(trial.trial_id)  # Or its pending request would acquire a lock.
        self._orders.claims.release.remote(trial.trial_id, done=False)
        entry = self._orders.ledger.entries(self._registry).get(_name(trial))
        reason = entry.run.error if entry and entry.run.status == "failed" else None
        if reason is None:
            reason = f"Its process ended: {trial.get_error() or 'it crashed or was killed.'}"
            if entry is not None:
                self._registry.client.set_tag(entry.run.id, "vrec.error", reason[-5000:])
                self._registry.client.set_terminated(entry.run.id, "FAILED")
        self._announce(trial, f"failed. {reason}")

    def _announce(self, trial: Any, outcome: str) -> None:
        self.left -= 1
        self._update_wait_subject()
        self._display.console.print(f"{_name(trial)}: {outcome}")
        self._display.heard("trials", Progress(self._count - self.left, self._count))

    def _update_wait_subject(self) -> None:
        names = "; ".join(self._running_names.values())
        self._reporter.reset(f"the running trials: {names}" if names else "Ray Tune to start a trial")


class _Stopper(tune.Stopper):
    """Stops all trials once `is_set`."""

    is_set = False

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.is_set


def run_trials(
    orders: Orders, registry: Registry, display: ProgressDisplay, count: int, **strategy: Any
) -> None:
    """Run `count` trials from the `search_alg` in `strategy`, under its `scheduler` if it has one."""
    reporter, stopper = WaitReporter("Ray Tune to start a trial"), _Stopper()
    supervisor = _Supervisor(orders, registry, display, count, reporter)
    display.started("trials")
    display.heard("trials", Progress(0, count))
    # A trial only directs its workers. It leaves every core to them, and stays beside the user's files.
    runner = tune.with_resources(
        tune.with_parameters(TrialRunner, orders=orders), {f"node:{ray.util.get_node_ip_address()}": 0.001}
    )
    is_queue = isinstance(strategy["search_alg"], TrialQueue)  # It suggests a deferred trial again.
    settings = tune.TuneConfig(
        num_samples=sys.maxsize if is_queue else count,
        max_concurrent_trials=None if is_queue else orders.sharers,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
        **strategy,
    )
    with (
        reporter,
        tempfile.TemporaryDirectory(prefix="vrec-", ignore_cleanup_errors=True) as directory,
        cluster.environment(
            TUNE_DISABLE_AUTO_CALLBACK_LOGGERS="1",
            TUNE_MAX_PENDING_TRIALS_PG=str(orders.sharers + 1),  # At the limit, Tune stops calling `suggest`.
            TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S="86400",
        ),
    ):
        run_config = tune.RunConfig(
            name="study",
            storage_path=directory,
            verbose=0,
            callbacks=[supervisor],
            stop=stopper,
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        )
        # In the main thread, Tune would answer Ctrl-C by killing the trials while they write checkpoints.
        fit = in_background(tune.Tuner(runner, tune_config=settings, run_config=run_config).fit)
        try:
            while not _poll_tuner(fit):
                pass
        except KeyboardInterrupt:
            _wait_for_checkpoints(orders.claims, fit)
            raise
        finally:
            stopper.is_set = True
            wait([fit], _STOP_TIMEOUT_SECONDS)
            remove_orphaned_placement_groups()
    fit.result()
    assert not supervisor.left, f"Ray Tune returned with {supervisor.left} trials unfinished"


def _poll_tuner(fit: Future[Any]) -> bool:
    """Free the resources of trials whose process died, and return whether `fit` is done."""
    remove_orphaned_placement_groups()
    return bool(wait([fit], _POLL_INTERVAL_SECONDS).done)


def _wait_for_checkpoints(claims: Any, fit: Future[Any]) -> None:
    claims.interrupt.remote()
    while ray.get(claims.get_state.remote()).training_count and not _poll_tuner(fit):
        pass


def _name(trial: Any) -> str:
    return Trial.model_validate_json(trial.config["trial"]).name
