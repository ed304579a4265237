"""A whole study on one machine: a link and a process for each file, which talk over loopback."""

import shlex
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsim.data.doubts import OpenQuestions, Question
from fedsim.data.tables.cells import key_of
from fedsim.data.tables.files import check_file
from fedsim.data.tables.repairs import sites_named
from fedsim.errors import DataError, SettingsError, suggestion
from fedsim.keys import Place, keys_placed
from fedsim.runtime.progress import notice
from fedsim.settings.experiment import Experiment
from fedsim.settings.plugins import Plugin
from fedsim.sites.cards import check_name
from fedsim.sites.description import Description
from fedsim.sites.hub.declaring import declare
from fedsim.sites.hub.drafting import draft, study_order
from fedsim.sites.hub.folder import HubFolder
from fedsim.sites.hub.stage import Stage
from fedsim.sites.link.gate import ListedSite
from fedsim.sites.messages import MEANINGS
from fedsim.store.files import make_private_folder
from fedsim.store.folder import JOBS
from fedsim.wording import file_name, listed

if TYPE_CHECKING:
    from fedsim.training.design import Design

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class _Site:
    """One rehearsed site's process. `command` shows the file's owner the cells that it may not send."""

    name: str
    command: str
    stage: Stage

    def receive(self) -> dict[str, Any]:
        """Read the site's next message, and raise the error that it reports, if any."""
        message = self.stage.hear()
        if "unreadable" in message:
            raise DataError(
                f"{self.name} cannot read some values of "
                f"{listed([repr(name) for name in message['unreadable']])}. As at a real site, they are not "
                f"shown here; this names them: {self.command}"
            )
        if "error" in message:
            raise DataError(f"{self.name}: {message['error']}")
        return message


def site_names(files: Sequence[Path]) -> list[str]:
    """Name each site after its file, adding the folder or the suffix where two names would be equal."""
    paths = [check_file(file).resolve() for file in files]
    if len(set(paths)) < max(len(paths), 2):
        raise SettingsError("rehearse takes two or more different files, one for each site.")
    for name_of in (_stem, lambda path: f"{path.parent.name}/{_stem(path)}", lambda path: path.name):
        if len(set(names := [name_of(file.absolute()) for file in files])) == len(files):
            for name in names:
                check_name(name)
            return names
    raise SettingsError("The sites take their names from the files. Give each file a name of its own.")


def _stem(path: Path) -> str:
    return Path(path.stem).stem if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zip") else path.stem


def rehearse(
    stage: Stage,
    files: Sequence[Path],
    experiment: Experiment,
    keys: Mapping[str, Any],
    words: Sequence[str],
    wait: float,
    kept: Path | None = None,
) -> Path:
    """Run the study, and give the hub's run folder.

    The sites' folders, with their owners' reports and their logs, are temporary unless they are `kept` there.
    """
    if kept and kept.exists() and not (kept.is_dir() and next(kept.iterdir(), None) is None):
        raise SettingsError(f"--sites needs a new or empty folder, and {kept} is not one.")
    names, shown = site_names(files), [word for word in words if word.lstrip("+").startswith("dataset.")]
    for key, name in sites_named(keys):
        if key_of(name) not in map(key_of, names):
            raise SettingsError(f"There is no site '{name}' (dataset.{key}). {suggestion(name, names)}")
    order = study_order(names)
    names, files = [names[place] for place in order], [files[place] for place in order]
    with ExitStack() as stack:
        root, sites, given = stage.root, [], []
        hub = HubFolder.create(root / "hub", _LOOPBACK, 0)
        for number, (name, file) in enumerate(zip(names, files, strict=True)):
            folder = root / f"site{number}"
            own = {"name": name, "file": str(file), "folder": str(folder), "log": f"{folder}.log"}
            given.append(own | {"keys": keys, "invitation": asdict(hub.invitation), "kept": bool(kept)})
            command = shlex.join(["python", "-m", "fedsim.site", "describe", str(file), *shown])
            sites.append(_Site(name, command, stage))
        stage.start_sites(given, _model_imports(experiment))

        # Imported only now, while the sites read their files.
        from fedsim.sites.hub.advice import bounds_advice
        from fedsim.sites.hub.sites import Sites, Waiting
        from fedsim.sites.hub.study import checked_study, run_at_sites

        described = [site.receive() for site in sites]
        descriptions = [Description(**reply["description"]) for reply in described]
        roster = {name: reply["key"] for name, reply in zip(names, described, strict=True)}
        study_file, notices = draft(experiment, keys, descriptions, roster)
        differences = declare(descriptions, study_file.columns, study_file.table).differences
        stage.child.tell({"text": study_file.text})
        hub_settings = {key: getattr(experiment, key) for key in keys_placed(Experiment, Place.HUB)}
        study = checked_study(study_file, " ".join(reply["digest"] for reply in described), **hub_settings)
        import_module("fedsim.report.build")  # Now, while the sites work, and not alone at the end.
        approved = [site.receive() for site in sites]
        study.notices.extend(notices)
        _require_no_questions(study.design, sites, approved, differences, keys)
        study.notices.extend(bounds_advice(study.design))
        if kept and study.computed:
            raise SettingsError(
                f"This rehearsal is already stored in {study.folder}, and its sites' folders are gone. For "
                "--sites, remove that folder or give another output."
            )
        if kept:
            make_private_folder(kept)
            stack.callback(_keep_site_folders, names, root, kept)

        @contextmanager
        def connect() -> Iterator[Sites]:
            """Open the link on loopback, send each site's process its port, and yield the sites."""
            shutil.rmtree(study.folder / JOBS, ignore_errors=True)  # The sites of an earlier start are gone.
            _print_objections(sites, approved)
            with hub.link([ListedSite(name, key) for name, key in roster.items()], (_LOOPBACK, 0)) as end:

                def carry(requests: Mapping[int, bytes], waiting: Waiting) -> Mapping[int, bytes]:
                    def watching(silent: list[int], seconds: float) -> None:
                        stage.require_sites()
                        waiting(silent, seconds)

                    return end.exchange(requests, watching)

                stage.child.tell({"port": end.port})
                yield Sites(study_file, carry, wait)

        run_at_sites(study, connect)
    return study.folder


def _model_imports(experiment: Experiment) -> list[str]:
    """Name the heavy modules that the sites will need for this model, as far as the settings tell."""
    name, noisy = Plugin.of(experiment.model).target, experiment.privacy.noisy
    if name == "glm":
        return []
    return ["fedsim.models.trees.model" if name == "trees" and not noisy else "fedsim.models.neural.model"]


def _keep_site_folders(names: Sequence[str], root: Path, kept: Path) -> None:
    """Copy each site's folder with what its process printed, and name the reports in it."""
    for number, name in enumerate(names):
        folder = shutil.copytree(root / f"site{number}", kept / f"{number}-{file_name(name)}")
        shutil.copyfile(root / f"site{number}.log", folder / "terminal.txt")
        for page in folder.glob("models/*/report.html"):
            notice(f"The report for the owner of {name}: {page}")


def _require_no_questions(
    design: "Design",
    sites: Sequence[_Site],
    replies: Sequence[Mapping[str, Any]],
    differences: Sequence[Question],
    keys: Mapping[str, Any],
) -> None:
    """Raise the sites' questions and the hub's. A site tells only which columns it asks about.

    The `differences` between the descriptions are public, so the hub can word those questions itself.
    """
    from fedsim.study.questions import target_range_questions

    asked = [
        (site, column)
        for site, reply in zip(sites, replies, strict=True)
        for column in reply.get("questions", ())
    ]
    questions = [question for question in differences if question.column in {column for _, column in asked}]
    worded = {question.column for question in questions}
    questions += [
        Question(
            column,
            f"{site.name} has a question about '{column}'. It may quote a cell, so it stays at the site.",
            f"To see it, with the keys that answer it, run `{site.command}`",
        )
        for site, column in asked
        if column not in worded
    ]
    if questions := [*questions, *target_range_questions(design.dataset, design.plan, design.folds[0])]:
        raise OpenQuestions(questions, keys, "The files raise {}, so nothing was trained.")


def _print_objections(sites: Sequence[_Site], approved: Sequence[Mapping[str, Any]]) -> None:
    for code, meaning in MEANINGS.items():
        if names := [
            site.name for site, reply in zip(sites, approved, strict=True) if code in reply["objections"]
        ]:
            notice(
                f"Note: A real site with the default policy would refuse this ({listed(names)}): {meaning}."
            )
