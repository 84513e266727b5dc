"""Tables as Markdown, LaTeX (booktabs) and CSV."""

import re
from collections.abc import Callable
from itertools import count

import pandas as pd
from tabulate import tabulate

from mdsdi.reporting.cells import Table
from mdsdi.reporting.escaping import csv_text, latex_text, markdown_text

LONG_TABLE_ROWS = 35
LATEX_PREAMBLE = r"""\documentclass{article}
\usepackage[T1]{fontenc}
\usepackage{lmodern}
\usepackage[margin=2cm]{geometry}
\usepackage{booktabs,graphicx,longtable}
\begin{document}
"""


def _frame(table: Table, escape: Callable[[str], str], bold: str = "{}") -> pd.DataFrame:
    rows = [[bold.format(escape(cell.text)) if cell.bold else escape(cell.text) for cell in row] for row in table.rows]
    return pd.DataFrame(rows, columns=[escape(title) for title in table.header])


def _grid(table: Table, frame: pd.DataFrame, style: str) -> str:
    alignment = ["left" if column < table.labels else "right" for column in range(len(table.header))]
    return str(tabulate(frame.to_numpy(), list(frame.columns), style, disable_numparse=True, colalign=alignment))


def markdown(table: Table) -> str:
    notes = "".join(f"\n- {markdown_text(note)}" for note in table.notes)
    grid = _grid(table, _frame(table, markdown_text, "**{}**"), "pipe")
    return f"## {markdown_text(table.title)}\n\n{markdown_text(table.caption)}\n\n{grid}\n" + (
        f"{notes}\n" if notes else ""
    )


def latex(table: Table) -> str:
    """A float that shrinks to the line's width, or a longtable. It needs booktabs, graphicx and longtable."""
    opening, _, header, _, *body, _, _ = _grid(
        table, _frame(table, latex_text, r"\textbf{{{}}}"), "latex_raw"
    ).splitlines()
    columns = opening.removeprefix(r"\begin{tabular}")
    head, rows = f"\\toprule\n{header}\n\\midrule", "\n".join([*body, r"\bottomrule"])
    subject = table.title.partition(": ")[2] if table.title.startswith("Table ") else table.title
    caption = latex_text(f"{subject}. {table.caption}" if subject else table.caption)
    notes = (
        f"\\par\\smallskip{{\\footnotesize\\raggedright {latex_text(' '.join(table.notes))}\\par}}\n"
        if table.notes
        else ""
    )
    label = f"\\caption{{{caption}}}\\label{{tab:{table.name}}}"
    if len(body) > LONG_TABLE_ROWS:
        size = r"\footnotesize" if len(table.header) <= 6 else r"\tiny\setlength{\tabcolsep}{1pt}"
        return (
            f"{{{size}\\setlength{{\\LTcapwidth}}{{\\linewidth}}\n\\begin{{longtable}}{columns}\n{label}\\\\\n{head}\n"
            f"\\endfirsthead\n{head}\n\\endhead\n{rows}\n\\end{{longtable}}}}\n{notes}"
        )
    return (
        f"\\begin{{table}}[htbp]\n\\centering\n{label}\\smallskip\n"
        "\\resizebox{\\ifdim\\width>\\linewidth\\linewidth\\else\\width\\fi}{!}{%\n"
        f"{opening}\n{head}\n{rows}\n\\end{{tabular}}}}\n{notes}\\end{{table}}\n"
    )


def csv(table: Table) -> str:
    """The caption and notes go in the first row of a last column, where they disturb no reader."""
    frame = _frame(table, csv_text)
    caption = [csv_text(" ".join([table.caption, *table.notes]))] + [""] * (len(frame) - 1)
    frame.insert(len(frame.columns), "Caption", caption, allow_duplicates=True)
    return str(frame.to_csv(index=False, lineterminator="\n"))


def files(tables: list[Table]) -> dict[str, str]:
    """Every table in each format; README.md with the main ones, and all.tex with all that ran."""
    made = {
        f"{table.name}.{suffix}": render(table)
        for table in tables
        for suffix, render in (("md", markdown), ("tex", latex), ("csv", csv))
    }
    main = [made[f"{table.name}.md"] for table in tables if table.ran and not table.detail]
    absent = "; ".join(markdown_text(table.title) for table in tables if not table.ran)
    links = "".join(f"- [{markdown_text(table.title)}]({table.name}.md)\n" for table in tables if table.detail)
    made["README.md"] = "\n".join(
        ["# Results\n", *main, "## More\n", *([f"Not run: {absent}.\n"] if absent else []), links]
    )
    made["all.tex"] = _latex_document([table for table in tables if table.ran])
    return made


def _latex_document(tables: list[Table]) -> str:
    """Each table keeps the paper's number, with c for its comparison. The others count on from 12."""
    lines, further = [], count(12)
    for table in tables:
        of_paper = re.fullmatch(r"table0?(\d+)(?:-(c)omparison)?", table.name)
        number = "".join(of_paper.groups("")) if of_paper else next(further)
        flush = "\\clearpage" if len(table.rows) > LONG_TABLE_ROWS else ""
        lines.append(f"{flush}\\renewcommand{{\\thetable}}{{{number}}}\\input{{{table.name}}}\n")
    return LATEX_PREAMBLE + "".join(lines) + "\\end{document}\n"
