"""The entries of grid.test_envs: `pacs/photo` holds one domain out, and `pacs/from+photo` trains on it alone."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from mdsdi.errors import UserError, nearest
from mdsdi.spec.catalogue import CATALOGUE
from mdsdi.spec.config import Config
from mdsdi.spec.paths import FROM_SOURCES, sources_env


class Env(NamedTuple):
    """`sources` is empty where they are all but the one held-out domain."""

    dataset: str
    held_out: tuple[str, ...]
    sources: tuple[str, ...] = ()


def domains_of(config: Config, dataset: str) -> list[str]:
    """In the dataset's order. One of the user's own is read for them, unless it is stored."""
    if dataset in CATALOGUE:
        return list(CATALOGUE[dataset].domains)
    from mdsdi.data.prepare import ensure_dataset
    from mdsdi.data.recipe import recipe_for
    from mdsdi.data.stored import read_info
    from mdsdi.store import Store

    return list(read_info(ensure_dataset(Store.open(), recipe_for(config, dataset))).domains)


def env_for_sources(dataset: str, sources: Sequence[str], domains: Sequence[str]) -> str:
    """The one entry that trains on exactly these domains."""
    for source in sources:
        if source not in domains:
            raise UserError(f"{dataset} has no domain '{source}' to train on. {nearest(source, domains)}")
    held_out = [domain for domain in domains if domain not in sources]
    if not held_out:
        raise UserError(f"The sources are every domain of {dataset}, which leaves none to test on. Name fewer.")
    if len(held_out) == 1:
        return f"{dataset}/{held_out[0]}"
    return f"{dataset}/{sources_env(domain for domain in domains if domain in sources)}"


def parse_env(config: Config, entry: str, key: str) -> Env:
    """`key` is where params.yaml has the entry, for messages."""
    if not re.fullmatch(r"\w+/([\w-]+|from(\+[\w-]+)+)", entry):
        raise UserError(
            f"{key} names '{entry}'. Write dataset/domain to hold one out, such as rotated_mnist/rot30, or name the "
            "sources, as in rotated_mnist/from+rot0+rot15."
        )
    dataset, name = entry.split("/")
    datasets = config.grid.datasets
    if dataset not in datasets:
        raise UserError(f"{key} names '{entry}', but grid.datasets lacks {dataset}. {nearest(dataset, datasets)}")
    env = Env(dataset, (name,))
    if name.startswith(FROM_SOURCES):
        domains = domains_of(config, dataset)
        sources = name.removeprefix(FROM_SOURCES).split("+")
        if (proper := env_for_sources(dataset, sources, domains)) != entry:
            raise UserError(f"{key} names '{entry}'. Write it as {proper}.")
        env = Env(dataset, tuple(domain for domain in domains if domain not in sources), tuple(sources))
    if dataset in CATALOGUE:
        known = CATALOGUE[dataset].test_envs
        for domain in env.held_out:
            if domain not in known:
                raise UserError(f"{key} names '{entry}', but {domain} cannot be held out. {nearest(domain, known)}")
    return env
