"""The stage `recommend`: what `mdsdi compare` does, for a dataset of the grid and the backbone of params.yaml."""

from mdsdi.planning.params import load_config
from mdsdi.spec.paths import DATASETS, RECOMMENDED
from mdsdi.store import Store


def recommend_stage(name: str) -> None:
    from mdsdi.comparison.advice import advice
    from mdsdi.comparison.runs import Bench
    from mdsdi.comparison.whole import compare_on

    config = load_config()
    bench = Bench(config, name, DATASETS / name, Store.open())
    found = compare_on(bench, RECOMMENDED / name, config.grid.methods, config.grid.seeds)
    print(*advice(found), f"See {RECOMMENDED / name}.", sep="\n")
