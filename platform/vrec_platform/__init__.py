"""Runs the `vrec` library on Ray and DeepSpeed, and tracks it with MLflow.

Each command has a function here. They load on first use, so that `vrec --help` imports nothing heavy.
"""

import os
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vrec

if TYPE_CHECKING:
    from vrec_platform.cleaning import clean as clean
    from vrec_platform.comparison import compare as compare
    from vrec_platform.diagnosis import doctor as doctor
    from vrec_platform.exporting import export as export
    from vrec_platform.exporting import load as load
    from vrec_platform.inspection import inspect_data as inspect_data
    from vrec_platform.registry import Registry as Registry
    from vrec_platform.runs import dry_run as dry_run
    from vrec_platform.runs import evaluate as evaluate
    from vrec_platform.runs import rerun as rerun
    from vrec_platform.runs import run as run
    from vrec_platform.serving import ui as ui
    from vrec_platform.study.driver import dry_study as dry_study
    from vrec_platform.study.driver import run_study as run_study

_HOMES = {
    "Registry": "registry",
    "compare": "comparison",
    "clean": "cleaning",
    "doctor": "diagnosis",
    "export": "exporting",
    "load": "exporting",
    "inspect_data": "inspection",
    "dry_run": "runs",
    "evaluate": "runs",
    "rerun": "runs",
    "run": "runs",
    "ui": "serving",
    "dry_study": "study.driver",
    "run_study": "study.driver",
}

# These libraries read their switches on import.
for _name, _value in {
    # Idle threads would spin, taking the cores from the thread that they wait for.
    "OMP_WAIT_POLICY": "PASSIVE",
    "OPENBLAS_THREAD_TIMEOUT": "4",
    # Telemetry is on by default.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "true",
}.items():
    os.environ.setdefault(_name, _value)

# `ray job submit --working-dir .` puts the submitted `vrec` on the path, but not the nested folder of this
# package. Both must come from one checkout, so this copy makes way for the one beside that `vrec`.
_twin = Path(vrec.__path__[0]).parent / "platform" / __name__
if _twin.is_dir() and not _twin.samefile(Path(__file__).parent):
    sys.path.insert(0, str(_twin.parent))
    del sys.modules[__name__]
    import_module(__name__)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
