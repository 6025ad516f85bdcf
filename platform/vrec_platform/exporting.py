"""`vrec export` and `vrec recommend`: a finished run as a model to use."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from vrec import export as folders
from vrec.errors import SettingError
from vrec.methods.interface import Inputs
from vrec.recommending import Model, Protocol
from vrec_platform.origins import Origin
from vrec_platform.registry import Registry
from vrec_platform.store import Store


@dataclass(frozen=True)
class Exported:
    folder: Path
    model_uri: str | None  # in MLflow's model registry


def load(reference: str | Path, device: str | None = None) -> Model:
    """The model of an export's folder, or of a finished run."""
    if isinstance(reference, Path) or (Path(reference).expanduser() / "model.json").is_file():
        return folders.load(reference, device)
    card, inputs = _opened(Registry(), reference)
    ranker = card.ranker()
    return Model(ranker.recommender(inputs, inputs[ranker.name]), inputs.catalogue, card.protocol, device)


def export(reference: str, folder: str | Path, *, register: str | None = None) -> Exported:
    """Write a run's model to a new `folder`. With `register`, it is also the next version of that name."""
    folder, registry = Path(folder).expanduser().resolve(), Registry()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SettingError(f"{folder} exists and is not an empty folder. Name another, or remove it.")
    card, inputs = _opened(registry, reference)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".vrec-", dir=folder.parent) as scratch:
            (draft := Path(scratch) / "model").mkdir()
            folders.save(draft, card, inputs)
            _describe_to_mlflow(draft, card)
            draft.replace(folder)  # it appears whole or not at all
    except OSError as error:
        raise SettingError(f"Cannot write {folder} ({error}). Check free space and permissions.") from error
    return Exported(folder, None if register is None else registry.register(register, card.run_id, folder))


def _opened(registry: Registry, reference: str) -> tuple[folders.Card, Inputs]:
    origin = Origin(registry.get(reference))
    run = origin.config.run
    protocol = Protocol(
        history_length=run.data.history_length,
        depth=max(run.evaluation.cutoffs),
        batch_size=run.evaluation.batch_size,
        exclude_seen=run.evaluation.exclude_seen,
        bf16=run.train.precision == "bf16",
    )
    card = folders.Card(
        method=run.method,
        settings=origin.config.method.model_dump(mode="json"),
        facts=origin.facts,
        protocol=protocol,
        run_id=origin.run.id,
        labels=origin.run.labels,
    )
    return card, Store().inputs(origin.run.stages["evaluate_valid"].inputs)


def _describe_to_mlflow(folder: Path, card: folders.Card) -> None:
    from mlflow import models, pyfunc
    from mlflow.types import schema

    text = schema.DataType.string
    options = [
        schema.ParamSpec("k", "long", 10),
        schema.ParamSpec("exclude_seen", "boolean", card.protocol.exclude_seen),
        schema.ParamSpec("skip_unknown", "boolean", False),
        schema.ParamSpec("candidates", text, [], (-1,)),
    ]
    histories = schema.Schema([schema.ColSpec(schema.Array(text), "history")])
    signature = models.ModelSignature(inputs=histories, params=schema.ParamSchema(options))
    description = models.Model(run_id=card.run_id, signature=signature)
    pyfunc.add_to_model(description, loader_module="vrec.pyfunc")
    description.save(str(folder / "MLmodel"))
