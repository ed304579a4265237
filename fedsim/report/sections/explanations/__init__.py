"""The report's sections on SHAP explanations. docs/reading-explanations.md says how to read them."""

from collections.abc import Sequence

from fedsim.report.render.blocks import Block, Section, Text
from fedsim.report.runs.explanations import Explained
from fedsim.report.runs.groups import Group
from fedsim.report.runs.series import by_data
from fedsim.report.sections.explanations.attributions import attribution_maps, importance_maps, shap_figures
from fedsim.report.sections.explanations.distributions import class_table, client_table, distribution_figures
from fedsim.report.sections.explanations.drift import drift_section
from fedsim.report.sections.explanations.faithfulness import faithfulness_section
from fedsim.report.sections.explanations.importance import (
    base_value_tables,
    importance_across,
    importance_blocks,
    leading_sentence,
    rank_blocks,
)
from fedsim.report.sections.explanations.shared_backgrounds import shared_background_section
from fedsim.report.sections.explanations.sweeps import (
    heterogeneity_section,
    narrowing_section,
    privacy_section,
)
from fedsim.report.sections.explanations.tokens import leading_tokens, token_blocks
from fedsim.report.sections.explanations.verdicts import (
    cause_blocks,
    method_texts,
    overview_figure,
    verdict_blocks,
    verdict_findings,
)
from fedsim.report.words import about

# Up to this many settings get panels of their own; more are compared in compact form.
_SIDE_BY_SIDE = 3
_COMPACT = Text(
    "With this many settings the report compares them in compact form. For the distributions, base values, "
    "shap's plots and every setting's clients, give python -m fedsim.report the folders of up to "
    f"{_SIDE_BY_SIDE} settings."
)


def sections(groups: Sequence[Group]) -> list[Section]:
    """Build all sections on single rows' explanations."""
    explained = {group: Explained(group) for group in groups if group.has_explained_rows}
    if not explained:
        return []
    settings = list(explained.values())
    detailed = len(settings) <= _SIDE_BY_SIDE
    by_source = [(label, [explained[group] for group in same]) for label, same in by_data(list(explained))]
    return [
        _differences(settings, by_source, detailed),
        _reasons(by_source, detailed),
        *faithfulness_section(settings),
        *privacy_section(settings),
        *heterogeneity_section(settings),
        *narrowing_section(settings),
        *shared_background_section(settings, detailed),
        *drift_section(settings, detailed),
    ]


def _differences(
    settings: Sequence[Explained], by_source: Sequence[tuple[str, list[Explained]]], detailed: bool
) -> Section:
    """Build the section on whether the explanations differ."""
    blocks = [*method_texts(settings), *cause_blocks(settings), *overview_figure(settings)]
    blocks += verdict_blocks(settings, detailed)
    if detailed:
        blocks += [figure for _, same in by_source for figure in distribution_figures(same)]
        blocks += [*client_table(settings), *class_table(settings)]
    else:
        blocks += client_table([setting for setting in settings if not setting.group.noisy][:_SIDE_BY_SIDE])
        blocks.append(_COMPACT)
    return Section(
        "Do the explanations differ?", verdict_findings(settings), blocks, questions=("explanations",)
    )


def _reasons(by_source: Sequence[tuple[str, list[Explained]]], detailed: bool) -> Section:
    """Build the section on which features the models lean on."""
    findings: list[str] = []
    blocks: list[Block] = []
    for label, same in by_source:
        if same[0].image_shape:
            shown = same[:_SIDE_BY_SIDE]
            for setting in shown:
                blocks += attribution_maps(setting, setting.first_seed_rows(), setting.label)
            blocks.append(importance_maps(shown))
        elif len(same[0].table("token_importance")):
            for setting in same[:_SIDE_BY_SIDE]:
                findings += leading_tokens(setting)
                blocks += token_blocks(setting)
        else:
            findings += [about(label, sentence) for sentence in leading_sentence(same)]
            blocks += importance_blocks(same) if detailed else importance_across(label, same)
            blocks += rank_blocks(same) if detailed else []
            blocks += [figure for setting in same if detailed for figure in shap_figures(setting)]
        blocks += base_value_tables(same) if detailed else []
    return Section("What the models lean on", findings if len(by_source) == 1 else [], blocks, upfront=True)
