import json
import shutil

import pytest

import mdsdi
from tests.data.conftest import check, readings, trained  # noqa: F401


@pytest.fixture(scope="session")
def _compared(photos, vit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("compared")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MDSDI_STORE", str(folder / "store"))
        mdsdi.compare(photos, folder / "X", ["probe"], backbones=[vit])
    return folder / "X"


@pytest.fixture
def comparison(_compared, tmp_path):
    """The --out of a `compare` on the photos, which a test may change."""
    return shutil.copytree(_compared, tmp_path / "X")


@pytest.fixture
def model(comparison):
    return comparison / "model"


@pytest.fixture
def as_json(cli):
    def run(*arguments):
        code, output, errors = cli(*arguments, "--json")
        assert code == 0, errors
        return json.loads(output)

    return run
