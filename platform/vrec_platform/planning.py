"""From settings to a pipeline. Every mistake that is quick to find is found here, before Ray starts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from vrec.data.assembly import check_first_items
from vrec.data.sources import locate
from vrec_platform import cluster
from vrec_platform.config import Config
from vrec_platform.downloads import fetch
from vrec_platform.fingerprint import require_unchanged_sources
from vrec_platform.origins import Origin
from vrec_platform.pipeline import Pipeline
from vrec_platform.preflight import require_resources
from vrec_platform.registry import Registry
from vrec_platform.store import Store


def planned(
    values: Mapping[str, Any], *, sharers: int = 1, trained: Origin | None = None, force: Collection[str] = ()
) -> Pipeline:
    """Its config leaves nothing open. It is one of `sharers` runs that use the cluster at the same time.

    The stages of the `trained` run stand in for the method's. Stages in `force` must fit even if stored.
    """
    require_unchanged_sources()
    config = Config.from_values(values)
    source = locate(config.run.data, fetch)
    check_first_items(source, config.run.data)
    config = replace(config, method=config.method.checked(max(config.run.evaluation.cutoffs)))
    start = None
    if config.run.init_from is not None:
        start = Origin(Registry().get(config.run.init_from))
        start.require_to_fit(config.method)
        config = config.with_run(init_from=start.run.id)
    pipeline = Pipeline(config, source, Store(), start)
    pipeline.stages()  # refuses stages that the data cannot serve
    pipeline.config = config.with_run(
        data=config.run.data.absolute(), train=cluster.fitted(config.run.train, sharers)
    )
    if trained is not None:
        pipeline.trained = trained
        config.method.check_inference(trained.config.method)
    require_resources(pipeline, force)
    return pipeline
