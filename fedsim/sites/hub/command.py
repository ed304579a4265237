"""The coordinator's commands. Each imports what it needs, so that --help answers at once."""

import atexit
import gc
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.keys import Place, keys_placed
from fedsim.runtime.progress import notice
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
from fedsim.validation import number

if TYPE_CHECKING:
    from fedsim.settings.experiment import Experiment
    from fedsim.sites.cards import Invitation
    from fedsim.sites.hub.folder import HubFolder


def _open_hub(folder: Path) -> "HubFolder":
    from fedsim.sites.hub.folder import HubFolder

    return HubFolder(folder)


def _checked_settings(words: Sequence[str]) -> tuple["Experiment", dict[str, Any]]:
    from fedsim.settings.glm_choice import with_implied_glm
    from fedsim.sites.hub.limits import refuse_at_sites
    from fedsim.study.validate import check_settings

    experiment, keys = compose_for_table(words)
    experiment = with_implied_glm(experiment)  # An equation travels in the study file.
    refuse_at_sites(experiment, keys)
    return check_settings(experiment), keys


def _hub_keys() -> list[str]:
    """List the keys that the hub sets for itself, which are in no study file."""
    from fedsim.settings.experiment import Experiment

    return keys_placed(Experiment, Place.HUB)


def _closing_text(folder: Path, report: bool) -> str:
    from fedsim.report.build import closing_summary

    return f"{closing_summary(folder)}\nReport: {folder / 'report.html'}" if report else f"Run: {folder}"


def rehearse(words: list[str], sites: Path | None, wait: float) -> str:
    """Run a whole study on this machine, with a process for each file. It needs no other set-up."""
    from fedsim.sites.hub.stage import open_stage

    files, words = files_and_keys(words)
    wait, sites_folder = number("--wait", wait), sites and sites.expanduser()
    with open_stage() as stage:
        experiment, keys = _checked_settings(words)

        from fedsim.data.table import Table
        from fedsim.sites.hub import rehearsal

        Table("each site's", **keys)
        folder = rehearsal.rehearse(stage, files, experiment, keys, words, wait, sites_folder)
    closing = _closing_text(folder, experiment.report)
    if experiment.privacy.noisy and not sites_folder:
        notice("Note: Under an ε exact scores stay at the sites. To see their reports, add --sites FOLDER.")
    return closing


def init(address: str, folder: Path) -> str:
    """Make the hub's folder and certificates, for the HOST:PORT that sites will dial."""
    from fedsim.sites.cards import parse_address
    from fedsim.sites.hub.folder import HubFolder
    from fedsim.sites.keys import fingerprint

    require_private_folders()
    hub = HubFolder.create(folder, *parse_address(address))
    return (
        f"Send {hub.invitation_file} to each site. The hub's key is {fingerprint(hub.invitation.authority)}."
    )


def move(address: str, folder: Path) -> str:
    """Give the hub new certificates, for a new HOST:PORT or the same. Its sites and studies stay."""
    from fedsim.sites.cards import parse_address
    from fedsim.sites.keys import fingerprint

    hub = _open_hub(folder)
    hub.move(*parse_address(address))
    return (
        f"Send {hub.invitation_file} to each site, whose owner gives it to `python -m fedsim.site move`. The "
        f"hub's new key is {fingerprint(hub.invitation.authority)}."
    )


def add(card_file: Path, folder: Path) -> str:
    """Add a site to the hub, from its card."""
    from fedsim.sites.cards import Card, read_card
    from fedsim.sites.keys import fingerprint

    _open_hub(folder).add(card := read_card(card_file, Card, "site init"))
    return f"Added {card.name}. Compare its key with its owner by telephone: {fingerprint(card.key)}."


def remove(name: str, folder: Path) -> str:
    """Remove the site with this name from the hub. A running hub shuts it out at once."""
    _open_hub(folder).remove(name)
    return f"Removed {name}. If a study with this site is running, it stops now."


def study(words: list[str], folder: Path, out: Path, event_rate: float | None) -> str:
    """Write the study file, from the sites' descriptions and the usual keys."""
    from fedsim.sites.study_file import FILE_KEYS

    if event_rate is not None:
        number("--event-rate", event_rate, high=1)
    files, words = files_and_keys(words)
    for word in (word for word in words if word.partition("=")[0] in _hub_keys()):
        raise SettingsError(f"{word} is not part of a study file. Give it to `run`.")
    experiment, keys = _checked_settings(words)
    for key in keys.keys() & set(FILE_KEYS):
        raise SettingsError(
            f"dataset.{key} says how one file is read. Its owner gives it to `describe` and `approve`."
        )

    from fedsim.data.table import Table
    from fedsim.sites.cards import read_card
    from fedsim.sites.description import Description
    from fedsim.sites.hub.drafting import draft
    from fedsim.sites.roster import roster_fingerprint
    from fedsim.store.files import write_bytes

    described = [read_card(file, Description, "site describe") for file in files]
    roster = _open_hub(folder).roster_of([description.site for description in described])
    study_file, notices = draft(experiment, keys, described, roster)
    Table("each site's", **keys | study_file.table)
    if out.exists() and out.read_bytes() != study_file.text.encode():
        raise SettingsError(f"{out} holds another study, which a resumed run needs. Choose another --out.")

    from fedsim.data.splitters import training_share
    from fedsim.sites.hub.advice import bounds_advice, default_refusals, trust_advice
    from fedsim.sites.hub.study import checked_study
    from fedsim.sites.hub.widths import planned_widths
    from fedsim.study.questions import require_no_questions

    checked = checked_study(study_file)
    design = checked.design
    require_no_questions(design.dataset, design.plan, design.folds[0])
    advice = (*bounds_advice(design), *trust_advice(design), *default_refusals(design, described))
    for note in (*notices, *checked.notices, *advice):
        notice(f"Note: {note}")
    for warning in checked.warnings:
        notice(f"Warning: {warning}")
    sizes = [site.rows * training_share(design.experiment.folds) for site in described]
    widths = "".join(f"{line}\n" for line in planned_widths(design, sizes, event_rate))
    if event_rate is not None and (not widths or design.dataset.task.name == "regression"):
        raise SettingsError("--event-rate applies only to a private logistic or hazard model (model=glm).")
    write_bytes(out, study_file.text.encode())
    closing = f"{widths}Send {out} to each site, for its owner to approve. Its code is {study_file.code}."
    if study_file.masked:
        closing += (
            f"\nIts roster's fingerprint is {roster_fingerprint(roster)}. The owners compare it with each "
            "other, and give it to `approve` as --roster. They need to do so only once for these sites."
        )
    return closing


def _invited_address(invitation: "Invitation") -> tuple[str, int]:
    """Return the address that sites dial, unless listening there would keep them out."""
    from fedsim.sites.cards import is_loopback

    host, port = invitation.host, invitation.port
    try:
        meant = str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0])
    except OSError:
        meant = "unknown"
    # Debian and Ubuntu map a machine's own name to 127.0.1.1.
    if meant == "unknown" or (is_loopback(meant) and not is_loopback(host)):
        raise SettingsError(
            f"On this machine the name {host} is {meant}, so no other machine could reach a hub that listens "
            f"there. Add --listen ADDRESS:{port}, with the address at which the sites' connections arrive; "
            "0.0.0.0 stands for all of this machine's."
        )
    return host, port


def run(study_path: Path, words: list[str], folder: Path, listen: str | None, wait: float) -> str:
    """Open the link, run a study that the sites have approved, and draw its report. It can resume."""
    from fedsim.sites.cards import address_text, parse_address
    from fedsim.sites.study_file import read_study_file

    require_only(words, _hub_keys(), f"The study file fixes all but {', '.join(_hub_keys())}.")
    hub_settings, _ = _checked_settings(words)
    hub, study_file, wait = _open_hub(folder), read_study_file(study_path), number("--wait", wait)
    for name, key in hub.roster_of(study_file.sites).items():  # A missing card should show now, too.
        if study_file.roster.get(name, key) != key:
            raise SettingsError(
                f"The site '{name}' has a new key since this study was written. Write it again."
            )
    address = parse_address(listen) if listen else _invited_address(hub.invitation)

    from fedsim.sites.hub.replay import SentRequests
    from fedsim.sites.hub.sites import Sites
    from fedsim.sites.hub.study import checked_study, run_at_sites

    sent = SentRequests(hub.requests_folder(study_file))

    @contextmanager
    def connect() -> Iterator[Sites]:
        with hub.link(hub.listed(study_file.sites), address) as end:
            notice(f"Listening for the sites at {address_text(address[0], end.port)}.")
            yield Sites(study_file, end.exchange, wait, sent)

    checked = checked_study(study_file, **{key: getattr(hub_settings, key) for key in _hub_keys()})
    run_at_sites(checked, connect)
    return _closing_text(checked.folder, hub_settings.report)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one of the hub's commands, and return the exit status."""
    about = "Run a study across sites that keep their rows. See docs/sites.md."
    parser = Parser("python -m fedsim.hub", description=about)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    folder, wait = folder_option("hub"), Parser(add_help=False)
    wait_help = "how long a site may be silent, as when it computes (default: 600)"
    wait.add_argument("--wait", type=float, default=600, metavar="SECONDS", help=wait_help)

    command = add_command(commands, rehearse, wait)
    command.add_argument("words", nargs="*", metavar="FILE or KEY=VALUE")
    command.add_argument(
        "--sites", type=Path, metavar="FOLDER", help="keep the sites' folders, with their reports, there"
    )
    add_command(commands, init, folder).add_argument("address", metavar="ADDRESS")
    add_command(commands, move, folder).add_argument("address", metavar="ADDRESS")
    add_command(commands, add, folder).add_argument("card_file", type=Path, metavar="CARD")
    add_command(commands, remove, folder).add_argument("name", metavar="NAME")

    command = add_command(commands, study, folder)
    command.add_argument("words", nargs="*", metavar="DESCRIPTION or KEY=VALUE")
    command.add_argument("--out", type=Path, default="study.json", help="default: %(default)s")
    rate_help = "the expected share of rows with the event, for a private GLM's planned intervals"
    command.add_argument("--event-rate", type=float, metavar="SHARE", help=rate_help)

    command = add_command(commands, run, folder, wait)
    command.add_argument("study_path", type=Path, metavar="STUDY")
    command.add_argument("words", nargs="*", metavar="KEY=VALUE")
    command.add_argument(
        "--listen", metavar="HOST:PORT", help="this machine's address, if not the invitation's"
    )
    atexit.register(gc.freeze)  # Spares the second that Python takes to dismantle the libraries.
    return run_command(parser, arguments)
