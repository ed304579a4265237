"""The sections on a GLM's effects: what its page opens with, and the detail."""

from collections.abc import Sequence

from fedsim.report.findings.effects import findings, main_effects
from fedsim.report.render.blocks import Block, Section, Text
from fedsim.report.runs.effects import Effects, effects_of
from fedsim.report.runs.groups import Group
from fedsim.report.sections.effects import curves, equation, forest, sites, table, widths
from fedsim.report.words import about

_MOST_DETAILED, _MOST_WORDED = 6, 3


def sections(groups: Sequence[Group], may_lead: bool = True) -> tuple[Section, Section]:
    """Build the section on the effects, which leads a page of GLMs alone, and that on their detail."""
    fits = effects_of(groups)
    leads = may_lead and len(fits) == len(groups)
    if len(fits) == 1:
        [effects] = fits
        printed = table.as_text(effects)
        first = Section("Effects", findings(effects), _estimates(effects), leads=leads, printed=printed)
        return first, Section("The effects in detail", [], _detail(effects))
    first = widths.section(fits, leads)
    if not first.findings:
        worded = [(fit.group.label, main_effects(fit)) for fit in fits[:_MOST_WORDED]]
        first = Section("Effects", [about(*pair) for pair in worded if pair[1]], leads=leads)
    blocks = [block for fit in fits[:_MOST_DETAILED] for block in _estimates(fit)]
    if len(fits) > _MOST_DETAILED:
        blocks.append(Text("The other settings' effects are in their runs' coefficients.csv."))
    if fits:
        blocks.append(Text("Joint tests, curves, the sites and the equation are in each run's own report."))
    return first, Section("The effects of each setting", [], blocks)


def _estimates(effects: Effects) -> list[Block]:
    """Build the forest plot and the table of all terms."""
    plot = [forest.figure(effects)] if effects.estimated else []
    return [*plot, table.of_terms(effects)] if effects.lines else []


def _detail(effects: Effects) -> list[Block]:
    return [
        *table.of_joint_tests(effects),
        *curves.figure(effects),
        *sites.own_estimates(effects),
        *sites.intercepts(effects),
        *equation.fitted(effects),
    ]
