"""What an owner reads before approving a study. It stays at the site, and may quote cells."""

import textwrap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from fedsim.data.dataset import Dataset
from fedsim.privacy.statement import epsilon_text
from fedsim.sites.keys import fingerprint
from fedsim.sites.messages import Refusal
from fedsim.sites.roster import roster_fingerprint
from fedsim.sites.site.ledger import Ledger, budget_text
from fedsim.wording import counted, listed

if TYPE_CHECKING:
    from fedsim.sites.site.review import Review


def _points(texts: Iterable[str]) -> list[str]:
    return [textwrap.fill(text, 110, initial_indent="- ", subsequent_indent="  ") for text in texts]


def reading_text(dataset: Dataset) -> str:
    lines = [f"  {entry['column']}: {entry['read_as']} ({entry['detail']})" for entry in dataset.reading]
    return "\n".join([f"Your file has {counted(len(dataset), 'usable row')}:", *lines])


def review_text(review: "Review", ledger: Ledger) -> str:
    """Write what `site check` prints: the study, the file, what would leave and what it costs."""
    from fedsim.sites.disclosure import what_leaves  # It imports Flower, which `describe` does not need.

    study_file = review.study_file
    at_this_site = _with_noise(review, ledger) if review.noised else _without_noise(review)
    return "\n".join(
        [
            f"Study {study_file.code}: {study_file.title} ({listed(study_file.sites, 50)}).",
            reading_text(review.design.dataset),
            "What would leave:",
            *_points(what_leaves(review.design)),
            "At this site:",
            *_points(at_this_site),
            *_roster_lines(review, ledger),
        ]
    )


def _tolerated(review: "Review") -> str:
    """Say how many sites may side with the hub, where the noise is shared."""
    return counted(review.design.plan.known_shares, "other site")


def _roster_lines(review: "Review", ledger: Ledger) -> list[str]:
    """Show the roster of a study that masks its sums, and say what follows from confirming it."""
    roster = review.study_file.roster
    if not roster:
        return []
    heading = f"The roster, with the fingerprint {roster_fingerprint(roster)}:"
    keys = [f"  {name}: {fingerprint(key)}" for name, key in roster.items()]
    if review.consent.roster:
        return [heading, *keys, "You have confirmed these keys."]
    known = ledger.confirmed_keys()
    replaced = [name for name, key in roster.items() if name in dict(known) and (name, key) not in known]
    points = [
        f"The key of {name} is not the one that you confirmed before. Ask its owner why." for name in replaced
    ]
    if review.noised:
        points.append(
            "Until you confirm it, this site adds the whole noise, and the results are less precise. "
            "Afterwards it adds a share, and ε holds if the hub has the help of at most "
            f"{_tolerated(review)}."
        )
    else:
        points.append(
            "With other keys the hub could pose as the other sites, and unmask your sums. So `approve` needs "
            "--roster."
        )
    points.append(
        "Compare the fingerprint with the owner of every site in this list, by telephone or in a meeting, "
        "and not through the coordinator. If you know them all, and all see the same, give it to `approve` "
        "as --roster."
    )
    return [heading, *keys, *_points(points)]


def _with_noise(review: "Review", ledger: Ledger) -> Iterator[str]:
    """Yield the sentences on what a study with noise costs this site."""
    grouped = review.design.plan.grouped
    protected = "one group with all its rows" if grouped else "one row"
    holds = "whatever the hub and the other sites do"
    if review.consent.roster:
        holds = f"whatever the hub does, with the help of at most {_tolerated(review)}"
    yield (
        f"By this site's own count it costs ε = {epsilon_text(review.cost.epsilon)} and δ = "
        f"{review.cost.delta:g} for {protected}, {holds}."
    )
    with suppress(Refusal):  # It is among the objections.
        lifetime = ledger.require_room(review.study_file.digest, review.cost, review.policy)
        yield f"With this study, the ledger would read: {budget_text(lifetime)}"
    yield f"The hub would learn that the file has {counted(review.size, 'group' if grouped else 'row')}."
    if not grouped:
        yield "If a patient can have several rows, ask for a study with dataset.group_column."


def _without_noise(review: "Review") -> Iterator[str]:
    policy = review.policy
    yield "It has no noise, so no ε bounds what its sums and weights tell of single rows."
    yield f"A category or class is named only if {policy.min_named} rows have it."
    if review.small_groups:
        small = "; ".join(review.small_groups)
        yield f"Sums over fewer than {policy.min_cell} rows would leave, for {small}."
    if review.withheld:
        yield "No score and no explanation would leave. They would go into a report for this site's owner."
