"""What MLflow calls to serve an export. It names this module in the export's MLmodel file."""

from dataclasses import asdict, dataclass
from typing import Any

from vrec.export import load
from vrec.recommending import Model


@dataclass(frozen=True)
class _Served:
    model: Model

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[dict[str, Any]]:
        """`model_input` has the column `history`; `params` are the options of `Model.recommend`."""
        options = dict(params or {})
        options["candidates"] = list(options.get("candidates", ())) or None  # a signature has no null
        lists = self.model.recommend(model_input["history"], **options)
        return [{"items": [asdict(item) for item in items]} for items in lists]


def _load_pyfunc(folder: str) -> _Served:
    return _Served(load(folder))
