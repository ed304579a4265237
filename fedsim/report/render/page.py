"""Writes report.html, its findings and methods as files, and a pair of files for each figure and table."""

import base64
import io
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from PIL import Image

from fedsim.errors import StoreError
from fedsim.report.findings.questions import Answered, as_json, as_lines
from fedsim.report.render.blocks import Block, Figure, Section, TableBlock, Text
from fedsim.report.render.latex import latex_table
from fedsim.report.render.style import SETTINGS
from fedsim.report.words import entry
from fedsim.runtime.helpers import from_helpers
from fedsim.runtime.progress import bar
from fedsim.store.checksums import checksums
from fedsim.store.files import read_json, write_bytes, write_json, write_table
from fedsim.store.folder import REPORT_FILES
from fedsim.wording import file_name, printable

PAGE, SUMMARY, METHODS = "report.html", "findings.txt", "methods.txt"
_ALWAYS = (PAGE, SUMMARY, METHODS, "findings.json")
_OWN_FILE = re.compile(r"figures/\w+\.(png|pdf)|tables/\w+\.(csv|tex)")
_FILES = {Figure: ("figures/{}.png", "figures/{}.pdf"), TableBlock: ("tables/{}.csv", "tables/{}.tex")}
_LACKS_GLYPHS = "The figures' font lacks some characters of your names; the tables have them all."
_COLLAPSE_ABOVE_ROWS = 30
_WIDE_CHARACTERS = 120  # In a wider row, each interval goes below its value.
DPI = 200


def write_page(
    out: Path,
    title: str,
    lead: str,
    answered: Sequence[Answered],
    sections: Sequence[Section],
    methods: str,
    warnings: Sequence[str],
    failed: Sequence[tuple[str, str]],
) -> Path:
    """Write the page and all its files into `out`, and return the page's path."""
    sections = [section for section in sections if section.findings or section.blocks]
    sections.sort(key=lambda section: not section.leads)  # Tables and figures are numbered in this order.
    leading = [section for section in sections if section.leads]
    names = _names([block for section in sections for block in section.blocks])
    files = [file.format(name) for block, name in names.items() for file in _FILES[type(block)]]
    _replace_manifest(out, files)
    views, numbers = {}, Counter[type]()
    figures = [block for block in names if isinstance(block, Figure)]
    by_helpers = from_helpers(lambda index: draw(figures[index]), len(figures))
    with bar("Report", len(names)) as advance:
        for block, name in names.items():
            paths = [out / file.format(name) for file in _FILES[type(block)]]
            if isinstance(block, Figure):
                view = _figure(block, next(by_helpers) or draw(block), *paths)
            else:
                view = _table(block, *paths)
            numbers[type(block)] += 1
            views[block] = {**view, "name": name, "caption": block.caption, "number": numbers[type(block)]}
            advance(1)
    if any(view.get("lacks_glyphs") for view in views.values()):
        warnings = [*warnings, _LACKS_GLYPHS]
    opening = [block for section in sections if section.opens_page for block in section.blocks]
    first = [answer for answer in answered if answer.question.of_a_grid or not opening]
    template = Environment(
        loader=PackageLoader("fedsim.report.render"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    ).get_template(PAGE)
    page = template.render(
        title=title,
        lead=lead,
        opening=opening,
        leading=leading,
        first=first,
        later=[answer for answer in answered if answer not in first],
        sections=[section for section in sections if not (section.opens_page or section.leads)],
        views=views,
        warnings=warnings,
        failed=failed,
    )
    write_json(out / "findings.json", as_json(answered))
    upfront = [finding for section in sections if section.upfront for finding in section.findings]
    tables = [_as_text(block) for block in opening if isinstance(block, TableBlock)]
    led = [line for section in leading for line in _leading_lines(section)]
    write_bytes(out / SUMMARY, _text_file([*led, *tables, *as_lines(first), *upfront, ""]))
    write_bytes(out / METHODS, _text_file([methods]))
    write_bytes(out / PAGE, page.encode())
    _seal(out, files)
    return out / PAGE


def _leading_lines(section: Section) -> list[str]:
    """Lay a section that leads out for the terminal."""
    return [section.title, *(f"  {finding}" for finding in section.findings), *section.printed]


def _text_file(texts: Sequence[str]) -> bytes:
    """Join texts into a file that is safe to print."""
    return "\n".join(printable(line) for text in texts for line in text.split("\n")).encode()


def _seal(out: Path, files: list[str]) -> None:
    """Record the report's files with their checksums."""
    write_json(out / REPORT_FILES, {"files": files, "checksums": checksums(out, [*files, *_ALWAYS])})


def _names(blocks: Sequence[Block]) -> dict[Figure | TableBlock, str]:
    """The name of each figure's and table's files. Names that clash are numbered."""
    names, taken = {}, set()
    for block in blocks:
        if not isinstance(block, Text):
            name, copy = file_name(block.name), 1
            while (type(block), name) in taken:
                copy += 1
                name = f"{file_name(block.name)}_{copy}"
            taken.add((type(block), name))
            names[block] = name
    return names


def _replace_manifest(out: Path, files: list[str]) -> None:
    """Remove what an earlier build listed and this one lacks. The user's own files were never listed."""
    earlier = []
    with suppress(StoreError):
        earlier = read_json(out / REPORT_FILES).get("files", [])
    for stale in (out / file for file in set(earlier) - set(files) if _OWN_FILE.fullmatch(file)):
        try:
            stale.unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"Cannot remove {stale}: {error.strerror}. Choose another folder.") from error
    write_json(out / REPORT_FILES, {"files": files})


def _figure(figure: Figure, drawn: "Drawn", png: Path, pdf: Path) -> dict[str, Any]:
    """Write a figure's files, and return what the template shows of it."""
    write_bytes(png, drawn.png)
    write_bytes(pdf, drawn.pdf)
    return {
        "kind": "figure",
        "png": base64.b64encode(drawn.png).decode(),
        "width": round(figure.size[0] * 120),
        "lacks_glyphs": drawn.lacks_glyphs,
    }


def _table(table: TableBlock, csv: Path, tex: Path) -> dict[str, Any]:
    """Write a table's files, and return what the template shows of it."""
    header, rows = _texts(table)
    paper = table.for_paper or table
    write_table(csv, table.frame if table.numbers is None else table.numbers)
    write_bytes(tex, latex_table(tex.stem, paper.caption, *_texts(paper)).encode())
    return {
        "kind": "table",
        "header": header,
        "rows": rows,
        "wide": sum(len(text) for text in rows[0]) > _WIDE_CHARACTERS if rows else False,
        "collapsed": table.collapsed or len(rows) > _COLLAPSE_ABOVE_ROWS,
    }


def _as_text(table: TableBlock) -> str:
    """Lay a table out for the terminal, below its caption."""
    return f"{table.caption}\n{table.frame.to_string(index=False)}\n"


def _texts(table: TableBlock) -> tuple[list[str], list[list[str]]]:
    """Format a table's header and cells."""
    rows = [[entry(value) for value in row] for row in table.frame.itertuples(index=False, name=None)]
    return [str(column) for column in table.frame.columns], rows


class Drawn(NamedTuple):
    """A figure's two files, and whether the font lacked some of its characters."""

    png: bytes
    pdf: bytes
    lacks_glyphs: bool


def draw(figure: Figure) -> Drawn:
    """Draw a figure as PNG and PDF, leaving the caller's matplotlib settings alone."""
    png, pdf = io.BytesIO(), io.BytesIO()
    with matplotlib.style.context(["default", SETTINGS]), warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "Glyph .* missing")
        canvas = Canvas(figsize=figure.size, dpi=DPI, layout="constrained")
        pixels = FigureCanvasAgg(canvas)
        figure.draw(canvas)
        pixels.draw()
        image = Image.frombuffer("RGBA", pixels.get_width_height(), pixels.buffer_rgba()).convert("RGB")
        canvas.set_layout_engine(None)  # The layout is done: savefig would draw it all twice to repeat it.
        image.save(png, "png", compress_level=3, dpi=(DPI, DPI))
        canvas.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph")]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return Drawn(png.getvalue(), pdf.getvalue(), len(others) < len(caught))
