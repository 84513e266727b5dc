"""`mdsdi.train`, `mdsdi.compare` and `mdsdi.evaluate`: the commands, with tables for results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mdsdi.util.errors import warn

if TYPE_CHECKING:
    import pandas as pd

Place = str | Path


def _path(place: Place | None) -> Path | None:
    return None if place is None else Path(place)


def _names(given: Place | Sequence[Place] | None) -> list[str]:
    if isinstance(given, str | Path):
        return [str(given)]
    return [str(name) for name in given or []]


def _frame(rows: Mapping[str, Mapping[str, Any]], index: str, **attrs: Any) -> "pd.DataFrame":
    import pandas as pd

    frame = pd.DataFrame.from_dict(rows, orient="index").rename_axis(index)
    frame.attrs = attrs
    return frame


@contextmanager
def _torch_restored() -> Iterator[None]:
    """A run sets torch's seed, threads and kernels, which are also the caller's."""
    import torch

    cudnn = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    threads = torch.get_num_threads()
    before = cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32
    deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
            yield
    finally:
        cudnn.benchmark, cudnn.deterministic, cudnn.allow_tf32, matmul.allow_tf32 = before
        torch.use_deterministic_algorithms(deterministic)
        torch.set_num_threads(threads)


def train(
    data: Place,
    out: Place,
    test_env: str | Sequence[str] | None = None,
    method: Place = "mdsdi",
    seed: int = 0,
    *,
    frozen: bool = False,
    settings: Mapping[str, Any] | None = None,
    params: Place | None = None,
    force: bool = False,
) -> "pd.DataFrame":
    """One run, as `mdsdi train`. `settings` are changes to params.yaml, such as {"frozen.lr": 3e-4}.

    Returns one row, named for the method, with the selected step and the accuracies.
    """
    from mdsdi.commands import train as command

    with _torch_restored():
        result = command.train(
            str(data), Path(out), _names(test_env), str(method), seed, settings, _path(params), frozen, force
        )
    if result is None:
        return _frame({}, "method")
    row = {key: getattr(result, key) for key in ("selected_step", "validation_accuracy", "test_accuracy")}
    by_domain = {f"test_accuracy({name})": value for name, value in result.test_by_domain.items()}
    return _frame({result.spec.method: row | by_domain}, "method", model=str(out))


def compare(
    data: Place,
    out: Place = "comparison",
    methods: Sequence[Place] | None = None,
    seeds: Sequence[int] | None = None,
    *,
    frozen: bool = True,
    settings: Mapping[str, Any] | None = None,
    params: Place | None = None,
    backbones: Sequence[Place] | None = None,
    quick: bool = False,
    descriptions: Mapping[str, str] | None = None,
    clusters: int | None = None,
) -> "pd.DataFrame":
    """As `mdsdi compare`. Returns a row for each method on the chosen backbone; `attrs` holds what --json prints."""
    from mdsdi.commands import compare as command
    from mdsdi.comparison.delivery import MODEL_FOLDER

    with _torch_restored():
        found = command.compare(
            str(data),
            Path(out),
            _names(methods),
            seeds,
            settings,
            _path(params),
            frozen,
            backbones=_names(backbones),
            quick=quick,
            descriptions=descriptions,
            clusters=clusters,
        )
    rows = {
        name: {"accuracy": score.accuracy, "error": score.error, "recommended": name == found.recommended}
        | {f"accuracy({domain})": value for domain, value in score.domains.items()}
        for name, score in found.methods.items()
    }
    return _frame(rows, "method", **found.as_json(), model=str(Path(out, MODEL_FOLDER)))


def evaluate(
    model: Place,
    data: Place,
    out: Place | None = None,
    *,
    settings: Mapping[str, Any] | None = None,
    params: Place | None = None,
    method_file: Place | None = None,
) -> "pd.DataFrame":
    """As `mdsdi evaluate`. Returns a row for each domain and one, "(all)", for them pooled; `attrs` is as --json."""
    from mdsdi.commands import evaluate as command
    from mdsdi.reporting.site_report import remarks

    found = command.evaluate(Path(model), str(data), _path(out), settings, _path(params), _path(method_file))
    summary = found.as_json()
    for remark in remarks(found, summary):
        warn(remark)
    return _frame(summary["domains"] | {"(all)": found.measures()}, "domain", **summary)
