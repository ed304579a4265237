"""The coordinator's commands. Each imports what it needs, so that --help answers at once."""

from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.errors import SettingsError
from fedsim.keys import Place, keys_placed
from fedsim.runtime.progress import notice
from fedsim.sites.commands import Commands, compose_for_table, files_and_keys, require_only
from fedsim.validation import number

if TYPE_CHECKING:
    from fedsim.settings.experiment import Experiment
    from fedsim.sites.hub.folder import HubFolder


def _folder(options: Namespace) -> "HubFolder":
    from fedsim.sites.hub.folder import HubFolder

    return HubFolder(options.folder)


def _checked_settings(words: Sequence[str]) -> tuple["Experiment", dict[str, Any]]:
    from fedsim.sites.hub.limits import refuse_at_sites
    from fedsim.study.validate import check_settings

    experiment, keys = compose_for_table(words)
    refuse_at_sites(experiment, keys)
    check_settings(experiment)
    return experiment, keys


def _own_keys() -> list[str]:
    """The hub's own, which are in no study file."""
    from fedsim.settings.experiment import Experiment

    return keys_placed(Experiment, Place.HUB)


def _closing(folder: Path, report: bool) -> str:
    from fedsim.report.build import closing_summary

    return f"{closing_summary(folder)}\nReport: {folder / 'report.html'}" if report else f"Run: {folder}"


def rehearse(options: Namespace) -> str:
    """Run a whole study on this machine, with a process for each file. It needs no other set-up."""
    files, words = files_and_keys(options.words)
    experiment, keys = _checked_settings(words)

    from fedsim.data.table import Table
    from fedsim.sites.hub import rehearsal

    Table("each site's", **keys)
    wait = number("--wait", options.wait)
    kept = options.sites and options.sites.expanduser()
    closing = _closing(rehearsal.rehearse(files, experiment, keys, words, wait, kept), experiment.report)
    if experiment.privacy.noisy and not kept:
        notice("Note: Under an ε the scores stay at the sites. To see their reports, add --sites FOLDER.")
    return closing


def init(options: Namespace) -> str:
    """Make the hub's folder and certificates, for the HOST:PORT that sites will dial."""
    from fedsim.sites.cards import parse_address
    from fedsim.sites.hub.folder import HubFolder
    from fedsim.sites.keys import fingerprint

    folder = HubFolder.create(options.folder, *parse_address(options.address))
    return (
        f"Send {folder.invitation_file} to each site. The hub's key is "
        f"{fingerprint(folder.invitation.authority)}."
    )


def add(options: Namespace) -> str:
    """Let in the site of this card."""
    from fedsim.sites.cards import Card, read_card
    from fedsim.sites.keys import fingerprint

    _folder(options).add(card := read_card(Path(options.card), Card, "site init"))
    return f"Added {card.name}. Compare its key with its owner by telephone: {fingerprint(card.key)}."


def remove(options: Namespace) -> str:
    """Forget the key of the site with this name. A running hub shuts it out at once."""
    _folder(options).remove(options.name)
    return f"Removed {options.name}. If a study with this site is running, it stops now."


def study(options: Namespace) -> str:
    """Write the study file, from the sites' descriptions and the usual keys."""
    from fedsim.sites.study_file import READING_KEYS

    files, words = files_and_keys(options.words)
    for word in (word for word in words if word.partition("=")[0] in _own_keys()):
        raise SettingsError(f"{word} is not part of a study file. Give it to `run`.")
    experiment, keys = _checked_settings(words)
    for key in keys.keys() & set(READING_KEYS) - {"missing"}:
        raise SettingsError(f"dataset.{key} says how one file is saved. Its owner gives it to `approve`.")

    from fedsim.data.table import Table
    from fedsim.sites.cards import read_card
    from fedsim.sites.description import Description
    from fedsim.sites.hub.drafting import draft
    from fedsim.store.files import write_bytes

    described = [read_card(file, Description, "site describe") for file in files]
    _folder(options).keys_of([each.site for each in described])
    study_file, notices = draft(experiment, keys, described)
    Table("each site's", **keys | study_file.table)
    if options.out.exists() and options.out.read_bytes() != study_file.text.encode():
        raise SettingsError(
            f"{options.out} holds another study, which a resumed run needs. Choose another --out."
        )

    from fedsim.sites.hub.study import checked_study

    checked = checked_study(study_file)
    for each in (*notices, *checked.notices):
        notice(f"Note: {each}")
    for each in checked.warnings:
        notice(f"Warning: {each}")
    write_bytes(options.out, study_file.text.encode())
    return f"Send {options.out} to each site, for its owner to approve. Its code is {study_file.code}."


def run(options: Namespace) -> str:
    """Open the link, run a study that the sites have approved, and draw its report. It can resume."""
    from fedsim.sites.cards import parse_address
    from fedsim.sites.study_file import read_study_file

    require_only(options.words, _own_keys(), f"The study file fixes all but {', '.join(_own_keys())}.")
    own, _ = _checked_settings(options.words)
    folder, study_file, wait = (
        _folder(options),
        read_study_file(Path(options.study)),
        number("--wait", options.wait),
    )
    folder.keys_of(study_file.sites)  # A missing card should show now.
    invitation = folder.invitation
    address = parse_address(options.listen) if options.listen else (invitation.host, invitation.port)

    from fedsim.sites.hub.sites import Sites
    from fedsim.sites.hub.study import checked_study, run_at_sites

    @contextmanager
    def connect() -> Iterator[Sites]:
        with folder.link_for_sites(study_file.sites, address) as end:
            notice(f"Listening for the sites at {address[0]}:{end.port}.")
            yield Sites(study_file, end.exchange, wait)

    checked = checked_study(study_file, **{key: getattr(own, key) for key in _own_keys()})
    run_at_sites(checked, connect)
    return _closing(checked.folder, own.report)


def main(arguments: Sequence[str] | None = None) -> int:
    commands = Commands("hub", "Run a study across sites that keep their rows. See docs/sites.md.")
    rehearsing = commands.add(rehearse, words="FILE or KEY=VALUE", folder=False)
    rehearsing.add_argument(
        "--sites", type=Path, metavar="FOLDER", help="keep the sites' folders, with their reports, there"
    )
    commands.add(init, "address")
    commands.add(add, "card")
    commands.add(remove, "name")
    drafting = commands.add(study, words="DESCRIPTION or KEY=VALUE")
    drafting.add_argument("--out", type=Path, default=Path("study.json"), help="default: study.json")
    running = commands.add(run, "study", words="KEY=VALUE")
    running.add_argument(
        "--listen", metavar="HOST:PORT", help="this machine's address, if not the invitation's"
    )
    for each in (rehearsing, running):
        about = "how long a site may take over one request (default: 600)"
        each.add_argument("--wait", type=float, default=600, metavar="SECONDS", help=about)
    return commands.run(arguments)
