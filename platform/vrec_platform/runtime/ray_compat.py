"""Private APIs of Ray Train and of Ray's state tables, as of the pinned version.

Ray Train's controller process imports this module, so it must not import torch.
"""

import threading
from typing import Any

import ray
from ray._private.state import state as global_state
from ray.core.generated.gcs_pb2 import PlacementGroupTableData  # type: ignore[attr-defined]
from ray.train.v2._internal.callbacks.datasets import DatasetsCallback
from ray.train.v2._internal.callbacks.metrics import ControllerMetricsCallback, WorkerMetricsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerHealthCheckFailedError
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
from ray.util.placement_group import PlacementGroup, remove_placement_group

# The first two each start a process. The cleaner also needs Ray's dashboard, and never exits without it.
_UNUSED_CALLBACKS = (
    DatasetsCallback,
    PlacementGroupCleanerCallback,
    ControllerMetricsCallback,
    WorkerMetricsCallback,
)
_CONTROLLER_ENVIRONMENT = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    # Waiting for resources is not a failure, so that any failure to start can be raised.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": str(20 * 86400),
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


class KillableTrainer(DataParallelTrainer):
    """A trainer that another thread can kill, and whose placement group never outlives `fit`.

    `TorchTrainer` adds only a default backend to this base class, and imports torch.
    """

    def __init__(self, *args: Any, can_autoscale: bool, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._can_autoscale = can_autoscale
        self._controller: Any = None
        self._is_killed = False
        self._lock = threading.Lock()

    def kill(self) -> None:
        """Kill the controller, and with it the workers. `fit` then raises `RayActorError`."""
        with self._lock:
            self._is_killed = True
            if self._controller is not None:
                ray.kill(self._controller)

    def _create_default_callbacks(self) -> list[Any]:
        callbacks = super()._create_default_callbacks()
        return [callback for callback in callbacks if not isinstance(callback, _UNUSED_CALLBACKS)]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        if not self._can_autoscale:
            arguments["scaling_policy"] = _SingleNodeScalingPolicy(arguments["scaling_policy"].scaling_config)
        options: dict[str, Any] = {
            "num_cpus": 0,
            "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
            "runtime_env": {"env_vars": _CONTROLLER_ENVIRONMENT | get_env_vars_to_propagate()},
        }
        with self._lock:
            if self._is_killed:
                raise ray.exceptions.RayActorError
            controller: Any = ray.remote(**options)(TrainController).remote(**arguments)
            self._controller = controller
        try:
            ray.get(controller.run.remote())
            return ray.get(controller.get_result.remote())
        finally:
            with self._lock:
                self._controller = None
            remove_orphaned_placement_groups(finished_actor_id=controller._actor_id.binary())


class _SingleNodeScalingPolicy(FixedScalingPolicy):
    """Sends no resource requests, which would start a process for the autoscaling coordinator."""

    def _send_resource_request(self) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


def remove_orphaned_placement_groups(finished_actor_id: bytes | None = None) -> None:
    """Remove this job's placement groups whose creating actor is dead, or is `finished_actor_id`.

    Ray keeps them until the job ends, whether they are created or still pending.
    """
    job_id = bytes.fromhex(ray.get_runtime_context().get_job_id())
    for entry in global_state._connect_and_get_accessor().get_placement_group_table():
        group = PlacementGroupTableData.FromString(entry)
        if group.creator_job_id != job_id or group.state == PlacementGroupTableData.REMOVED:
            continue
        has_creator = group.creator_actor_id not in (b"", ray.ActorID.nil().binary())
        if has_creator and (group.creator_actor_dead or group.creator_actor_id == finished_actor_id):
            remove_placement_group(PlacementGroup(ray.PlacementGroupID(group.placement_group_id)))


def is_process_failure(error: BaseException) -> bool:
    """Return whether `fit` raised `error` because a process died, rather than because its code raised."""
    causes = [error, getattr(error, "controller_failure", None), *get_worker_errors(error)]
    kinds = (ray.exceptions.RayActorError, WorkerHealthCheckFailedError, WorkerGroupStartupFailedError)
    return any(isinstance(cause, kinds) for cause in causes)


def get_worker_errors(error: BaseException) -> list[BaseException]:
    """Return the exceptions of the individual workers that made `fit` raise `error`."""
    return list(getattr(error, "worker_failures", {}).values())
