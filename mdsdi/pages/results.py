"""What a command's function returns."""

from collections.abc import Mapping
from typing import Any

import pandas as pd


class ResultTable(pd.DataFrame):
    """A DataFrame. Its `attrs` hold what --json prints, and `text` what the command prints otherwise."""

    _metadata = ["text"]
    text: str


def result_table(
    rows: Mapping[str, Mapping[str, Any]], index: str, summary: Mapping[str, Any], text: str
) -> ResultTable:
    return with_summary(pd.DataFrame.from_dict(rows, orient="index").rename_axis(index), summary, text)


def with_summary(frame: pd.DataFrame, summary: Mapping[str, Any], text: str) -> ResultTable:
    table = ResultTable(frame)
    table.attrs = dict(summary)
    table.text = text
    return table
