"""From evaluated runs to tables, figures and the report. Nothing here imports torch."""
