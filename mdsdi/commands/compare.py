"""From a folder of images to a recommended method and its model, with no project."""

import sys
from collections.abc import Sequence
from pathlib import Path

from mdsdi.commands.configuration import Changes, dataset_cache, settings_with_source, with_method
from mdsdi.commands.estimate import forecast
from mdsdi.data.prepare import ensure_dataset
from mdsdi.data.recipe import recipe_for
from mdsdi.execution.comparison import Comparison
from mdsdi.pipeline.recommend import check_destination, compare_into
from mdsdi.planning.params import parse_config
from mdsdi.planning.planner import Planner
from mdsdi.planning.profiles import COMPARED_METHODS
from mdsdi.reporting.recommendation import Recommendation
from mdsdi.spec.config import merged
from mdsdi.training.job import Job
from mdsdi.util.errors import UserError


def compare(
    data: str,
    out: Path,
    methods: Sequence[str] | None = None,
    seeds: Sequence[int] | None = None,
    changes: Changes = None,
    params: Path | None = None,
    frozen: bool = True,
) -> Recommendation:
    """`mdsdi compare`. The report and the model go to `out`; the runs stay in the cache."""
    check_destination(out)
    values, dataset = settings_with_source(data, params, changes)
    names = []
    for method in methods or COMPARED_METHODS:
        values, name = with_method(values, method)
        names.append(name)
    grid = {"photo_backbone": "frozen" if frozen else "resnet"} | ({"seeds": list(seeds)} if seeds else {})
    config = parse_config(merged(values, {"grid": grid}))
    if not config.grid.seeds or len(set(config.grid.seeds)) < len(config.grid.seeds):
        raise UserError(f"The seeds are {config.grid.seeds}. Give one or more, each once, such as 0,1,2.")
    for name in names:
        Planner(config, name).spec(dataset, None, 0)  # fails before the images are read
    store = dataset_cache()
    folder = ensure_dataset(store, recipe_for(config, dataset))
    comparison = Comparison(config, dataset, folder, store, names, config.grid.seeds)

    def announce(jobs: list[Job]) -> None:
        info, missing = comparison.info, [job for job in jobs if not job.slot.finished]
        print(
            f"{sum(info.sizes.values()):,} images, {len(info.domains)} domains, {len(info.classes)} classes. "
            f"{len(missing)} of {len(jobs)} runs to train. {forecast(missing, config)}".strip(),
            file=sys.stderr,
        )

    return compare_into(comparison, out, announce)
