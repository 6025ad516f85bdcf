"""Where stages, logs and the embedded MLflow database live."""

import os
from pathlib import Path
from urllib.parse import quote


def is_submitted_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def default_folder() -> Path:
    """`.vrec` here, or at home for a submitted job, whose working directory Ray deletes."""
    return (Path.home() if is_submitted_job() else Path.cwd()).resolve() / ".vrec"


def storage_location(location: str | Path | None = None) -> str:
    """An absolute path or a URI: `location`, or else `VREC_STORAGE`, or else the default folder."""
    name = str(location or os.environ.get("VREC_STORAGE") or default_folder()).removeprefix("file://")
    return name if "://" in name else str(Path(name).expanduser().resolve())


def local_folder() -> Path:
    """The store if it is a folder, and the default folder if it is remote."""
    location = storage_location()
    return default_folder() if "://" in location else Path(location)


def tracking_uri() -> str:
    database = quote(str(local_folder() / "mlflow.db"))
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{database}"


def log_file(run_id: str) -> Path:
    return local_folder() / "logs" / f"{run_id}.log"
