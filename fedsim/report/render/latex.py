"""Tables as LaTeX. They need the packages booktabs, graphicx and longtable."""

import re
from collections.abc import Sequence

_PAGE_ROWS = 40
_WRAPPED_WIDTH = 45
_NUMERIC = re.compile(r"[-+–∞±\d\s.,%\[\]]*")
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's \\, a bare [ or * would be read as its argument.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
    "ε": r"$\varepsilon$",
    "δ": r"$\delta$",
    "σ": r"$\sigma$",
    "χ": r"$\chi$",
    "α": r"$\alpha$",
    "ℓ": r"$\ell$",
    "∞": r"$\infty$",
    "±": r"$\pm$",
    "×": r"$\times$",
    "≈": r"$\approx$",
    "\u00a0": "~",
    "≥": r"$\geq$",
    "≤": r"$\leq$",
    "−": "$-$",
    "–": "--",
    "…": r"\ldots{}",
}


def escape(text: str) -> str:
    """Escape plain text for LaTeX."""
    line = re.sub(r"(?:[^\S\u00a0]|[\x00-\x1f\x7f])+", " ", text)
    line = re.sub(r"(?<![^\s\[(])-(?=\d)", "−", line)  # A minus sign, not a hyphen.
    return re.sub("-(?=-)", "-\0", line).translate(str.maketrans({**_ESCAPES, "\0": "{}"}))


def _alignment(texts: Sequence[str]) -> str:
    """Choose a column's type: wrapped if wide, right for numbers, and else left."""
    if max(map(len, texts), default=0) > _WRAPPED_WIDTH:
        return r"p{0.35\linewidth}"
    return "r" if all(_NUMERIC.fullmatch(text) for text in texts) else "l"


def latex_table(name: str, caption: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Write a table as LaTeX: a float, or a longtable if it is longer than a page."""
    columns = "".join(_alignment([row[at] for row in rows]) for at in range(len(header)))
    head, *body = (" & ".join(map(escape, row)) + r" \\" for row in (header, *rows))
    title, top = rf"\caption{{{escape(caption)}}}\label{{tab:{name}}}", [r"\toprule", head, r"\midrule"]
    if len(rows) > _PAGE_ROWS:
        opening = [rf"\begin{{longtable}}{{{columns}}}", title + r" \\", *top, r"\endhead"]
        closing = [r"\end{longtable}"]
    else:
        opening = [r"\begin{table}", r"\centering\small", title, _SHRINK_TO_FIT]
        opening += [rf"\begin{{tabular}}{{{columns}}}", *top]
        closing = [r"\end{tabular}}", r"\end{table}"]
    return "\n".join([*opening, *body, r"\bottomrule", *closing, ""])
