"""Lays a job's sections out as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Sequence
from html import escape
from pathlib import Path

from matplotlib.figure import Figure

from fedkg.reports.run import Run
from fedkg.reports.section import Section, cell_text, numeric_columns
from fedkg.reports.sections import learning_section, privacy_section, scores_section
from fedkg.storage.files import write_private
from fedkg.task.query import QueryTask
from fedkg.task.registry import get_task

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 16px/1.5 system-ui, sans-serif; color: #1d2630; max-width: 60rem;
  margin: 2rem auto; padding: 0 1rem }
h1 { margin-bottom: 0 } h1 + p { color: #566; margin-top: 0 }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #d5dce2 }
img { max-width: 100% } div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem .8rem; text-align: right } .words { text-align: left }
tr:nth-child(even) { background: #f2f5f8 }
</style>
"""


def sections_of(run: Run) -> list[Section]:
    task = get_task(run.task)
    sections = []
    if run.cards:
        silos = {name: (run.tables[name], run.models[name]) for name in run.cards}
        sections += [scores_section(run.cards), *task.silo_sections(run.context, silos)]
    if run.history:
        sections.append(learning_section(run.history, run.lost_share))
    if run.state is not None:
        released = task.released_sections(run.context, run.state)
        # A query's answer is what its reader came for.
        sections = [*released, *sections] if isinstance(task, QueryTask) else [*sections, *released]
    return [*sections, privacy_section(run.guarantee, holds_silo_data=bool(run.cards))]


def render(run: Run) -> str:
    title = escape(f"fedkg report: {run.task}, {run.method}")
    summary = str(run.guarantee or "No privacy") + (". All data is synthetic." if run.synthetic else "")
    body = "\n".join(map(_section, sections_of(run)))
    return f"{_HEAD}<title>{title}</title>\n<h1>{title}</h1>\n<p>{escape(summary)}</p>\n{body}\n</html>\n"


def write_report(path: Path, run: Run) -> None:
    write_private(path, render(run))


def _section(section: Section) -> str:
    parts = [f"<h2>{escape(section.title)}</h2>"]
    if section.figure is not None:
        parts.append(
            f'<img alt="{escape(section.title)}" src="data:image/png;base64,{_png(section.figure)}">'
        )
    if section.rows:
        parts.append(_table(section))
    return "\n".join(parts + [f"<p>{escape(paragraph)}</p>" for paragraph in section.paragraphs])


def _table(section: Section) -> str:
    styles = ["" if numeric else ' class="words"' for numeric in numeric_columns(section.rows)]

    def line(tag: str, cells: Sequence[str | int | float]) -> str:
        pairs = zip(styles, cells, strict=True)
        return "<tr>" + "".join(f"<{tag}{style}>{escape(cell_text(cell))}</{tag}>" for style, cell in pairs)

    body = "".join(line("td", row) for row in section.rows)
    return f"<div><table>{line('th', section.columns)}{body}</table></div>"


def _png(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110, metadata={"Software": None})
    return base64.b64encode(picture.getvalue()).decode()
