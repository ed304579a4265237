"""What the coordinator should know before a study file goes out: refusals to expect, and bounds to give."""

from collections.abc import Iterator, Sequence

from fedsim.data.encoding.table_fitting import TablePreparation
from fedsim.privacy.lifetime import Lifetime, study_cost
from fedsim.privacy.statement import epsilon_text
from fedsim.settings.families import family_class
from fedsim.sites.description import Description
from fedsim.sites.site.policy import DEFAULT
from fedsim.study.questions import hides_ranges
from fedsim.training.design import Design
from fedsim.wording import listed


def default_refusals(design: Design, sites: Sequence[Description]) -> Iterator[str]:
    """Say what a site with the default policy will refuse, as far as the study and the descriptions show."""
    refuses, privacy = "A site with the default policy will refuse this study", design.experiment.privacy
    if small := [site.site for site in sites if site.rows < DEFAULT.min_rows]:
        yield f"{refuses} at {listed(small)}: its min_rows is {DEFAULT.min_rows}."
    if not privacy.noisy:
        yield f'{refuses}: it has no noise. Give privacy.epsilon, or have "none" added to its trust.'
        always = design.dataset.task.name == "survival" or design.plan.enabled
        certain = always or family_class(design.experiment.model).small_sums
        yield (
            f"Each owner {'must' if certain else 'will probably have to'} approve it with "
            f"--allow-small-groups, since sums over fewer than {DEFAULT.min_cell} rows "
            f"{'will' if certain else 'may'} leave."
        )
        return
    folds = []
    for fold in design.folds:
        rows, turns = int(fold.sizes[0]), int(fold.cohorts.budgets(design.experiment.rounds).max())
        folds.append((design.plan.for_client(rows, turns), rows, turns))
    cost, unused = study_cost(folds), Lifetime(DEFAULT.lifetime_epsilon, DEFAULT.lifetime_delta)
    if unused.after(cost) is None:
        yield (
            f"{refuses}: all folds together cost ε = {epsilon_text(cost.epsilon)} and δ = {cost.delta:g}, "
            f"and its lifetime limits are {unused.epsilon:g} and {unused.delta:g}."
        )


def trust_advice(design: Design) -> Iterator[str]:
    """Say how much less noise the sites' sums would hold if they added it in shares."""
    privacy, sites = design.experiment.privacy, design.experiment.clients
    if privacy.noisy and (privacy.mechanism, privacy.trust) == ("gaussian", "local") and sites > 2:
        yield (
            f"Each of the {sites} sites adds the whole noise. With privacy.trust=secagg they add it in "
            f"shares, and a sum over all has {(sites - 1) ** -0.5:.0%} of that noise."
        )


def bounds_advice(design: Design) -> Iterator[str]:
    """Advise bounds for the columns of a private study that have none."""
    table, task = design.dataset.preparation, design.dataset.task.to_json()
    assert isinstance(table, TablePreparation)
    if not design.experiment.privacy.noisy:
        return
    numbers = [column.name for column in table.unbounded]
    if ranged := numbers + ([task["target"]] if "target" in task and not task["bounds"] else []):
        advice = (
            f"Give ranges for {listed([repr(name) for name in ranged], 12)}, from knowledge and not from "
            f'the rows, as in "dataset.bounds={{{ranged[0]}:[LOW,HIGH]}}". They cost no ε, and let each site '
            "check its units before it approves."
        )
        if numbers and hides_ranges(numbers, design.plan, design.folds[0]):
            advice += " Without them, noise will hide much of these columns."
        yield advice
    if hashed := [c.name for c in table.columns if c.kind == "category" and c.name not in table.public]:
        yield (
            f"List the categories of {listed([repr(name) for name in hashed], 12)} in dataset.bounds, so "
            "that each gets an input of its own."
        )
