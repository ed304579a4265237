"""Figures as PNG and PDF, whatever the caller's matplotlib settings are, and without touching them."""

import io
import warnings
from functools import partial
from typing import NamedTuple

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure as Canvas
from PIL import Image

from fedsim.report.render.blocks import Figure
from fedsim.report.render.style import SETTINGS
from fedsim.runtime.threads import spread

DPI = 200


class Drawn(NamedTuple):
    """A figure's two files, and whether the font lacked some of its characters."""

    png: bytes
    pdf: bytes
    lacks_glyphs: bool


def draw(figure: Figure, workers: int) -> Drawn:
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
        savers = [
            partial(image.save, png, "png", compress_level=3, dpi=(DPI, DPI)),
            partial(canvas.savefig, pdf, format="pdf", metadata={"CreationDate": None}),
        ]
        spread(lambda save: save(), savers, min(workers, len(savers)))
    others = [warning for warning in caught if not str(warning.message).startswith("Glyph")]
    for warning in others:
        warnings.warn_explicit(warning.message, warning.category, warning.filename, warning.lineno)
    return Drawn(png.getvalue(), pdf.getvalue(), len(others) < len(caught))
