"""params.yaml, however it was saved."""

import pytest

from mdsdi.errors import UserError
from mdsdi.spec.params_file import overridden, read_values

TEXT = "data:\n  root: café  # mine\n  max_megapixels: 5e1\n"


@pytest.mark.parametrize(
    "content",
    [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode("utf-16"), f"---\n{TEXT}\n\n".encode("cp1252")],
    ids=["bom", "utf-16 crlf", "windows"],
)
def test_the_values_are_the_same(content, tmp_path):
    (file := tmp_path / "params.yaml").write_bytes(content)
    assert read_values(file)["data"] == {"root": "café", "max_megapixels": 50}


def test_a_no_break_space_is_named(tmp_path):
    (file := tmp_path / "params.yaml").write_bytes(TEXT.replace("root: ", "root:\xa0").encode())
    with pytest.raises(UserError, match="Line 2 holds a no-break space"):
        read_values(file)


def test_an_option_of_a_short_entry_keeps_its_path():
    values = overridden({"own_datasets": {"mine": "photos"}}, ["own_datasets.mine.layout=lists"])
    assert values == {"own_datasets": {"mine": {"source": "photos", "layout": "lists"}}}
