"""The commands of a site's owner. Each imports what it needs, so that --help answers at once."""

import math
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.runtime.progress import notice, print_result
from fedsim.sites.commands import (
    Parser,
    add_command,
    compose_for_table,
    files_and_keys,
    folder_option,
    require_only,
    run_command,
)
from fedsim.store.files import require_private_folders
from fedsim.wording import study_code

if TYPE_CHECKING:
    from fedsim.sites.site.folder import SiteFolder
    from fedsim.sites.site.ledger import Ledger


def _open_folder(folder: Path) -> "SiteFolder":
    from fedsim.sites.site.folder import SiteFolder

    return SiteFolder(folder)


def _reading(words: Sequence[str]) -> dict[str, Any]:
    from fedsim.sites.study_file import OWNER_KEYS

    keys = [f"dataset.{key}" for key in OWNER_KEYS]
    require_only(words, keys, f"The study fixes all but how your file is read: {', '.join(keys)}.")
    return compose_for_table(words)[1]


def init(name: str, invitation_file: Path, folder: Path) -> str:
    """Make this site's folder, key and policy, from the hub's invitation."""
    from fedsim.sites.cards import Invitation, read_card
    from fedsim.sites.keys import fingerprint
    from fedsim.sites.site.folder import SiteFolder

    require_private_folders()
    invitation = read_card(invitation_file, Invitation, "hub init")
    site = SiteFolder.create(folder, name, invitation)
    return (
        f"Send {site.card_file} to the coordinator, and read {site.policy_file}.\n"
        f"Compare by telephone: this site's key is {fingerprint(site.card.key)}, and the hub's "
        f"({invitation.host}:{invitation.port}) is {fingerprint(invitation.authority)}."
    )


def move(invitation_file: Path, folder: Path) -> str:
    """Take the hub's new invitation. The site's key, policy, approvals and ledger stay."""
    from fedsim.sites.cards import Invitation, read_card
    from fedsim.sites.keys import fingerprint

    site, invitation = _open_folder(folder), read_card(invitation_file, Invitation, "hub move")
    site.move(invitation)
    return (
        f"This site will dial {invitation.host}:{invitation.port}, which can then run every approved study.\n"
        f"Before you serve, compare the hub's key by telephone: {fingerprint(invitation.authority)}."
    )


def describe(file: str, words: list[str], folder: Path) -> str:
    """Show how a file is read and, in a site's folder, write the description that the coordinator needs."""
    from fedsim.data.doubts import OpenQuestions
    from fedsim.sites import description
    from fedsim.sites.cards import write_card
    from fedsim.sites.site.policy import DEFAULT
    from fedsim.sites.site.review_text import reading_text

    require_only(words, ["dataset"], "It takes the `dataset` keys, such as dataset.target=outcome.")
    keys = compose_for_table(words)[1] | {"path": file}
    site = _open_folder(folder) if folder.exists() else None
    name, policy = (site.card.name, site.policy) if site else ("", DEFAULT)
    described, dataset = description.describe(name, keys, policy.min_named)
    reading = reading_text(dataset)
    if dataset.questions:
        opening = "The file raises {}, which `check` and `approve` will ask again."
        reading += f"\n{OpenQuestions(dataset.questions, dataset.given or {}, opening)}"
    if not site:
        return f"{reading}\nNo description is written, since there is no site in {folder}."
    write_card(written := site.path / "description.json", described)
    return f"{reading}\nRead {written}, and send it to the coordinator. It holds no rare value."


def _file_and_reading(site: "SiteFolder", words: Sequence[str]) -> tuple[Path, dict[str, Any]]:
    """Return the file that a command names and how it is read, or else those of the last approval."""
    files, keys = files_and_keys(words)
    reading = _reading([*map(str, files[1:]), *keys])
    if files:
        return files[0], reading
    with closing(site.ledger()) as site_ledger:
        approvals = site_ledger.approvals()
    if not approvals:
        raise SettingsError(
            "Name your file after the study. Later studies then take the same one by themselves."
        )
    notice(f"Taking {approvals[-1].file}, read as for study {study_code(approvals[-1].study)}.")
    return Path(approvals[-1].file), approvals[-1].reading | reading


def check(
    study_path: Path, words: list[str], folder: Path, roster: str | None, allow_small_groups: bool
) -> str:
    """Check a study against a file and the policy, and say what would leave. Nothing is stored or sent."""
    from fedsim.sites.study_file import read_study_file

    site, study_file = _open_folder(folder), read_study_file(study_path)
    file, reading = _file_and_reading(site, words)

    from fedsim.data.doubts import OpenQuestions
    from fedsim.sites.site.consent import consent_to
    from fedsim.sites.site.review import Review
    from fedsim.sites.site.review_text import review_text

    with closing(site.ledger()) as site_ledger:
        consent = consent_to(study_file, site_ledger, roster, allow_small_groups)
        review = Review.of(study_file, site.card, file, reading, site.policy, consent)
        print_result(review_text(review, site_ledger))
        objections = [f"\n- {objection}" for objection in review.objections(site_ledger)]
    try:
        review.require_no_questions()
    except OpenQuestions as questions:
        if not objections:
            raise
        objections.append(f"\n{questions}")
    if objections:
        raise SettingsError(f"This site would refuse the study.{''.join(objections)}")
    return "The policy allows it. To take part, run the same command with `approve` in place of `check`."


def approve(
    study_path: Path,
    words: list[str],
    folder: Path,
    roster: str | None,
    allow_small_groups: bool,
    serving: bool,
) -> str:
    """Approve this study for this file, and say what will leave. A change to either voids the approval."""
    from fedsim.sites.study_file import read_study_file

    site, study_file = _open_folder(folder), read_study_file(study_path)
    file, reading = _file_and_reading(site, words)

    from fedsim.sites.site import answers
    from fedsim.sites.site.review_text import review_text

    review = answers.approve(site, study_file, file, reading, roster, allow_small_groups)
    with closing(site.ledger()) as site_ledger:
        print_result(review_text(review, site_ledger))
    approved = f"Approved study {study_file.code}: {study_file.title}."
    if not serving:
        return f"{approved} `python -m fedsim.site serve` takes part, also if it is running already."
    print_result(approved)
    return serve(folder)


def _approved_study(site_ledger: "Ledger", code: str) -> str:
    """Find the digest of the study with this code, among those that are approved or have begun."""
    approved = [approval.study for approval in site_ledger.approvals()]
    for study in approved + [charge.study for charge in site_ledger.charges()]:
        if study_code(study) == code:
            return study
    raise SettingsError(f"No approved study has the code '{code}'. `ledger` lists them.")


def withdraw(code: str, folder: Path) -> str:
    """Answer no more requests of the study with this code. What it has spent stays spent."""
    with closing(_open_folder(folder).ledger()) as site_ledger:
        site_ledger.withdraw(_approved_study(site_ledger, code))
    return f"Withdrew from study {code}."


def close(code: str, folder: Path) -> str:
    """Delete a finished study's replies from the ledger. It can never resume, and its ε stays spent."""
    with closing(_open_folder(folder).ledger()) as site_ledger:
        site_ledger.close_study(_approved_study(site_ledger, code))
    return f"Closed study {code}. Its models stay, and the log still lists its replies."


def serve(folder: Path) -> str:
    """Dial the hub and answer the approved studies' requests, until Ctrl-C."""
    site = _open_folder(folder)
    _ = site.policy  # A mistake in it should show now.

    from fedsim.sites.site.serving import serve_site

    with suppress(KeyboardInterrupt):
        serve_site(site, site.invitation, threading.Event())
    return "Stopped. Serve again to resume."


def ledger(folder: Path) -> str:
    """Show the approved studies, and the ε that this site has spent."""
    from fedsim.privacy.statement import epsilon_text
    from fedsim.sites.site.ledger import budget_text

    site = _open_folder(folder)
    with closing(site.ledger()) as site_ledger:
        charges = site_ledger.charges()
        approved = [approval.study for approval in site_ledger.approvals()]
        closed = {charge.study for charge in charges if site_ledger.is_closed(charge.study)}
        lifetime = site_ledger.lifetime(site.policy)
    lines = []
    for charge in charges:
        if math.isfinite(charge.epsilon):
            cost = f"ε = {epsilon_text(charge.epsilon)}, δ = {charge.delta:g}"
        else:
            cost = "no noise"
        ended = "" if charge.study in approved else " (withdrawn)"
        if charge.study in closed:
            ended = " (closed)"
        lines.append(f"{study_code(charge.study)}  {charge.time[:16]} UTC  {charge.title}: {cost}{ended}")
    begun = {charge.study for charge in charges}
    lines += [f"{study_code(study)}  approved, and not begun" for study in approved if study not in begun]
    lines.append(budget_text(lifetime))
    if any(math.isinf(charge.epsilon) for charge in charges):
        lines[-1] += " No ε bounds what the studies without noise released."
    return "\n".join([*lines, f"Every reply is listed in {site.log_file}."])


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one of the site's commands, and return the exit status."""
    about = "Take part in studies with a file that stays here. See docs/sites.md."
    parser, folder = Parser("python -m fedsim.site", description=about), folder_option("site")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = add_command(commands, init, folder)
    command.add_argument("name", metavar="NAME")
    command.add_argument("invitation_file", type=Path, metavar="INVITATION")

    add_command(commands, move, folder).add_argument("invitation_file", type=Path, metavar="INVITATION")

    command = add_command(commands, describe, folder)
    command.add_argument("file", metavar="FILE")
    command.add_argument("words", nargs="*", metavar="dataset.KEY=VALUE")

    study = Parser(add_help=False)
    study.add_argument("study_path", type=Path, metavar="STUDY")
    file_help = "your file, and how it is read (default: as for the last approval)"
    study.add_argument("words", nargs="*", metavar="FILE or dataset.KEY=VALUE", help=file_help)
    roster_help = "confirm the study's roster, once all owners see this fingerprint; `none` confirms nothing"
    study.add_argument("--roster", metavar="FINGERPRINT", help=roster_help)
    small_help = "let sums without noise single out a few rows, in this study alone"
    study.add_argument("--allow-small-groups", action="store_true", help=small_help)
    add_command(commands, check, folder, study)
    command = add_command(commands, approve, folder, study)
    command.add_argument("--serve", dest="serving", action="store_true", help="then take part, until Ctrl-C")

    add_command(commands, serve, folder)
    add_command(commands, ledger, folder)
    add_command(commands, withdraw, folder).add_argument("code", metavar="CODE")
    add_command(commands, close, folder).add_argument("code", metavar="CODE")
    return run_command(parser, arguments)
