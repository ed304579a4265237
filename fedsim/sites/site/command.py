"""The commands of a site's owner. Each imports what it needs, so that --help answers at once."""

import math
import threading
from argparse import Namespace
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.sites.commands import Commands, compose_for_table, require_only

if TYPE_CHECKING:
    from fedsim.sites.site.folder import SiteFolder


def _folder(options: Namespace) -> "SiteFolder":
    from fedsim.sites.site.folder import SiteFolder

    return SiteFolder(options.folder)


def _reading(words: Sequence[str]) -> dict[str, Any]:
    from fedsim.sites.study_file import READING_KEYS

    keys = [f"dataset.{key}" for key in READING_KEYS]
    require_only(words, keys, f"The study fixes all but how your file is saved: {', '.join(keys)}.")
    return compose_for_table(words)[1]


def init(options: Namespace) -> str:
    """Make this site's folder, key and policy, from the hub's invitation."""
    from fedsim.sites.cards import Invitation, read_card
    from fedsim.sites.keys import fingerprint
    from fedsim.sites.site.folder import SiteFolder

    invitation = read_card(Path(options.invitation), Invitation, "hub init")
    folder = SiteFolder.create(options.folder, options.name, invitation)
    return (
        f"Send {folder.card_file} to the coordinator, and read {folder.policy_file}.\n"
        f"Compare by telephone: this site's key is {fingerprint(folder.card.key)}, and the hub's "
        f"({invitation.host}:{invitation.port}) is {fingerprint(invitation.authority)}."
    )


def describe(options: Namespace) -> str:
    """Show how a file is read and, in a site's folder, write the description that the coordinator needs."""
    from fedsim.sites import description
    from fedsim.sites.cards import write_card
    from fedsim.sites.site.policy import DEFAULT
    from fedsim.sites.site.review_text import reading_text

    require_only(options.words, ["dataset"], "It takes the `dataset` keys, such as dataset.target=outcome.")
    keys = compose_for_table(options.words)[1] | {"path": options.file}
    folder = _folder(options) if options.folder.exists() else None
    name, policy = (folder.card.name, folder.policy) if folder else ("", DEFAULT)
    found, dataset = description.describe(name, keys, policy.min_named)
    if not folder:
        return (
            f"{reading_text(dataset)}\nNo description is written, since there is no site in {options.folder}."
        )
    write_card(file := folder.path / "description.json", found)
    return (
        f"{reading_text(dataset)}\nRead {file}, and send it to the coordinator. It holds no feature's value."
    )


def check(options: Namespace) -> str:
    """Hold a study against a file and the policy, and say what would leave. Nothing is stored or sent."""
    from fedsim.sites.study_file import read_study_file

    folder, study_file, reading = (
        _folder(options),
        read_study_file(Path(options.study)),
        _reading(options.words),
    )

    from fedsim.runtime.progress import print_result
    from fedsim.sites.site.review import Review
    from fedsim.sites.site.review_text import review_text

    review = Review.of(study_file, folder.card.name, Path(options.file).expanduser(), reading, folder.policy)
    with closing(folder.ledger()) as book:
        print_result(review_text(review, book))
        if objections := [f"\n- {each}" for each in review.objections(book)]:
            raise SettingsError(f"This site would refuse the study.{''.join(objections)}")
    return "The policy allows it. To take part, run the same command with `approve` for `check`."


def approve(options: Namespace) -> str:
    """Let this study, exactly as it is, read this file, exactly as it is."""
    from fedsim.sites.study_file import read_study_file

    folder, study_file, reading = (
        _folder(options),
        read_study_file(Path(options.study)),
        _reading(options.words),
    )

    from fedsim.sites.site import answers

    answers.approve(folder, study_file, Path(options.file).expanduser(), reading)
    return f"Approved study {study_file.code}: {study_file.title}. `python -m fedsim.site serve` takes part."


def withdraw(options: Namespace) -> str:
    """Answer no more requests of the study with this code. What it has spent stays spent."""
    with closing(_folder(options).ledger()) as book:
        if not (found := [each.study for each in book.approvals() if each.study[:16] == options.code]):
            raise SettingsError(f"No approved study has the code '{options.code}'. `ledger` lists them.")
        book.withdraw(found[0])
    return f"Withdrew from study {options.code}."


def serve(options: Namespace) -> str:
    """Dial the hub and answer the approved studies' requests, until Ctrl-C."""
    folder = _folder(options)
    _ = folder.policy  # A mistake in it should show now.

    from fedsim.sites.site.serving import serve_site

    with suppress(KeyboardInterrupt):
        serve_site(folder, folder.invitation, threading.Event())
    return "Stopped. Serving again goes on where this left off."


def ledger(options: Namespace) -> str:
    """Show the approved studies, and the ε that this site has spent."""
    from fedsim.privacy.statement import epsilon_text

    folder = _folder(options)
    with closing(folder.ledger()) as book:
        charges, approved, spent = book.charges(), [each.study for each in book.approvals()], book.spent()
    lines = [
        f"{each.study[:16]}  {each.time[:16]} UTC  {each.title}: "
        + (
            f"ε = {epsilon_text(each.epsilon)}, δ = {each.delta:g}"
            if math.isfinite(each.epsilon)
            else "no noise"
        )
        + " (withdrawn)" * (each.study not in approved)
        for each in charges
    ]
    lines += [
        f"{each[:16]}  approved, and not begun" for each in approved if each not in {c.study for c in charges}
    ]
    policy, bare = folder.policy, sum(math.isinf(each.epsilon) for each in charges)
    lines.append(
        f"Spent ε = {epsilon_text(spent.epsilon)} of {policy.lifetime_epsilon:g}, and δ = {spent.delta:g} of "
        f"{policy.lifetime_delta:g}." + " No ε bounds what the studies without noise released." * bool(bare)
    )
    return "\n".join([*lines, f"Every reply is listed in {folder.log_file}."])


def main(arguments: Sequence[str] | None = None) -> int:
    commands = Commands("site", "Take part in studies with a file that stays here. See docs/sites.md.")
    commands.add(init, "name", "invitation")
    commands.add(describe, "file", words="dataset.KEY=VALUE")
    for each in (check, approve):
        commands.add(each, "study", "file", words="dataset.KEY=VALUE")
    commands.add(serve)
    commands.add(ledger)
    commands.add(withdraw, "code")
    return commands.run(arguments)
