"""Which tokens the models of text lean on."""

import pandas as pd
from matplotlib.figure import Figure as Canvas

from fedsim.report.render.blocks import Block, Figure, tabulate
from fedsim.report.render.style import BLUE, VERMILION, name_rows, safe_text
from fedsim.report.runs.explanations import Explained
from fedsim.report.sections.explanations.importance import TOP
from fedsim.report.words import about
from fedsim.stats.comparisons import FEDERATED_POOLED, SCENARIOS
from fedsim.wording import file_name, listed


def _by_token(setting: Explained, scenario: str) -> pd.DataFrame:
    """Read the first seed's tokens, the most important first."""
    return setting.table("token_importance", seed=setting.first_seed, scenario=scenario)


def leading_tokens(setting: Explained) -> list[str]:
    """Word the federated model's three leading tokens."""
    top = _by_token(setting, FEDERATED_POOLED).head(3)
    names = listed([f"“{token}”" for token in top["token"]])
    return [about(setting.label, f"the federated model leans most on the tokens {names}.")] if names else []


def token_blocks(setting: Explained) -> list[Block]:
    """Build the figure and the table of the leading tokens."""
    top = _by_token(setting, FEDERATED_POOLED).head(TOP)
    if top.empty:
        return []

    def draw(canvas: Canvas) -> None:
        axes = canvas.add_subplot()
        colours = [VERMILION if value > 0 else BLUE for value in top["mean_value"]]
        axes.barh(range(len(top)), top["importance"], color=colours)
        axes.set_xlabel(f"|{setting.term}| in a text, on average")
        name_rows([axes], [safe_text(token, 30) for token in top["token"]])

    caption = (
        f"the tokens that the federated model leans on most, in {setting.facts['unit']}. They describe the "
        f"{setting.facts['rows_explained']:,} texts explained (seed {setting.first_seed}), and no others."
    )
    rows = [
        {"Model": name, "Token": row.token, "Importance": row.importance}
        | {"Mean value": row.mean_value, "Texts": row.rows}
        for scenario, name in SCENARIOS.items()
        for row in _by_token(setting, scenario).head(TOP).itertuples()
    ]
    name, colours = file_name("tokens", setting.label), " Red ones raise the output, and blue ones lower it."
    return [
        Figure(name, about(setting.label, caption + colours), draw, (5.0, 1.0 + 0.22 * len(top))),
        tabulate(name, about(setting.label, caption), rows, collapsed=True),
    ]
