"""A study's tables outside the pipeline."""

from pathlib import Path

from mdsdi.pages.tables import markdown
from mdsdi.reporting import formats
from mdsdi.reporting.paper_tables import all_tables
from mdsdi.reporting.study import Study
from mdsdi.util.outputs import Content, Outputs


def publish(study: Study, out: Path | None, command: str) -> str:
    """The measured tables and their comparisons with the paper, as Markdown. `out` gets every table and plot."""
    tables = [table for table in all_tables(study) if table.ran and table.rows]
    if out:
        from mdsdi.reporting.figures import as_png, held_out_traces

        plots = {f"{name}.png": as_png(figure) for name, figure, _ in held_out_traces(study)}
        Outputs(out, command).write(dict[str, Content](formats.files(tables)) | plots)
    shown = [formats.measured_only(table) for table in tables if not table.detail]
    shown += [table for table in tables if table.name.endswith("-comparison")]
    return "\n".join(markdown(table) for table in sorted(shown, key=lambda table: table.name) if table.rows)
