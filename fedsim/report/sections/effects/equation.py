"""A GLM's equation in print: the one that was fitted, or the one that was validated."""

from collections.abc import Iterator, Sequence

from fedsim.report.render.blocks import Block, Section, Shown, Text, tabulate
from fedsim.report.runs.effects import Effects
from fedsim.report.runs.groups import Group, settings_key
from fedsim.report.words import about
from fedsim.wording import file_name

_MOST_CHARACTERS, _MOST_EQUATIONS = 10_000, 6


def fitted(effects: Effects) -> Iterator[Text]:
    """Print the final model's linear predictor, if the run has model.json."""
    if not (printed := effects.document.get("equation")):
        return
    equations = tuple(printed.values()) if isinstance(printed, dict) else (printed,)
    if sum(map(len, equations)) > _MOST_CHARACTERS:
        yield Text("The equation is too long to print here. It is in model.json.")
        return
    stored = []
    if effects.facts["site_intercepts"]:
        stored.append("each site's shift from this mean of the sites")
    if effects.group.task == "survival":
        stored.append("the baseline hazard")
    if effects.document.get("knots"):
        stored.append("the splines' knots, which define their numbered terms")
    text = "The equation, for one unit of each number. A yes/no, or a category in brackets, is 1 or 0."
    if effects.facts["omitted"]:
        text += " A term that has no figure above may stand here for prediction alone."
    yield Text(
        f"{text} model.json has it in full" + (f", with {'; '.join(stored)}." if stored else "."), equations
    )


def validated_section(groups: Sequence[Group]) -> Section:
    """Build the section on the frozen equations that were scored."""
    equations: dict[str, Group] = {}
    for group in groups:
        if group.is_frozen and (equation := group.settings.get("model.equation")):
            equations.setdefault(settings_key(equation), group)
    blocks: list[Block] = []
    for group in list(equations.values())[:_MOST_EQUATIONS]:
        equation, label = group.settings["model.equation"], group.label if len(equations) > 1 else ""
        coefficients = equation["coefficients"]
        several = all(isinstance(value, dict) for value in coefficients.values())
        rows = [
            {"outcome": output, "term": term, "coefficient": Shown(value, f"{value:.6g}")}
            for output, terms in (coefficients if several else {"": coefficients}).items()
            for term, value in terms.items()
        ]
        caption = f"the coefficients as they were given, with the link {equation['link']}."
        if equation.get("sites"):
            caption += " A site that the equation names gets its own intercept, and any other their mean."
        blocks.append(tabulate(file_name("equation", label), about(label, caption), rows))
    done = "scored" if any(group.is_apparent for group in groups) else "validated"
    return Section(f"The equation that was {done}", [], blocks)
