import json
import re
import shlex

import pytest

from mdsdi.data import fetch
from tests.server import serving


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(fetch, "FIRST_PAUSE_SECONDS", 0)
    with serving() as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield running


@pytest.fixture
def check(cli):
    """`mdsdi data check` on a usable source: its counts by domain and class, and all that it says."""

    def run(source, *arguments, **options):
        settings = [word for key, value in options.items() for word in ("-S", f"own_datasets.data.{key}={value}")]
        code, output, errors = cli("data", "check", source, "--json", *settings, *arguments)
        assert code == 0, output + errors
        report = json.loads(output)
        return report["counts"], " ".join(report["problems"])

    return run


@pytest.fixture
def trained(cli):
    """`mdsdi train` of a tiny ConvNet, into run/. Returns what it said."""

    def run(source, *arguments, steps=1):
        settings = ["own_datasets.data.backbone=convnet", "convnet.width=8", "convnet.image_size=8"]
        settings += ["convnet.batch_size=8", f"convnet.steps={steps}", "convnet.lr=0.01", "compute.live=none"]
        options = [word for setting in settings for word in ("-S", setting)]
        code, _, errors = cli("train", "--data", source, "--method", "erm", "--out", "run", *options, *arguments)
        assert code == 0, errors
        return errors

    return run


@pytest.fixture
def readings(cli, check):
    """For a source that is refused as ambiguous: the counts under each option offered, typed as it was printed."""

    def run(source, *arguments):
        code, *said = cli("data", "check", source, *arguments)
        errors = "".join(said)
        assert code == 1 and "Choose a reading" in errors, errors
        return [
            check(source, *arguments, *shlex.split(option))[0]
            for option in re.findall("^  .*?(-S .*)", errors, re.MULTILINE)
        ]

    return run
