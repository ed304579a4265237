"""The sites of a rehearsal: for each file, a process that does by itself what an owner would.

This process starts them, and passes lines of JSON between them and the hub. It hears three: the sites' files,
the study, and the link's port. As at a real site, none tells a cell. All end when its input does.
"""

import gc
import json
import multiprocessing
import os
import sys
import threading
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NoReturn

from fedsim.errors import FedsimError
from fedsim.runtime.lifetime import collected_seldom, uncollected

_FORKS = sys.platform == "linux"
"""Windows cannot fork, and macOS's own libraries do not survive it."""
_SHARED_IMPORTS = ("fedsim.sites.site.serving", "fedsim.sites.description", "clevercsv", "httpcore")
_POLICY = """\
trust = ["local", "secagg", "none"]
allow_small_groups = true
lifetime_epsilon = inf
"""


def _rehearse(given: dict[str, Any], hub: Connection) -> None:
    """Describe the file, approve the study and serve it, as the hub's messages arrive."""
    from fedsim.sites.cards import Invitation
    from fedsim.sites.description import describe
    from fedsim.sites.roster import roster_fingerprint
    from fedsim.sites.site.answers import approve
    from fedsim.sites.site.folder import SiteFolder
    from fedsim.sites.site.policy import DEFAULT
    from fedsim.sites.site.serving import serve_site
    from fedsim.sites.study_file import FILE_KEYS, parse_study_file

    name, file, keys = given["name"], Path(given["file"]), given["keys"]
    description, dataset = describe(name, keys | {"path": file}, DEFAULT.min_named)
    invitation = Invitation(**given["invitation"])
    folder = SiteFolder.create(Path(given["folder"]), name, invitation)
    folder = replace(folder, durable=False, seen=given["kept"])
    folder.policy_file.write_text(_POLICY, "utf-8")
    hub.send({"description": asdict(description), "digest": dataset.file_sha256, "key": folder.card.key})

    study_file = parse_study_file(hub.recv()["text"], "of the rehearsal")
    reading = {key: value for key, value in keys.items() if key in FILE_KEYS}
    fingerprint = roster_fingerprint(study_file.roster) if study_file.roster else None
    # By the path that the ledger stores, so that serving finds the file already read.
    review = approve(folder, study_file, file.absolute(), reading, fingerprint)
    with closing(folder.ledger()) as ledger:
        objections = [refusal.code for refusal in replace(review, policy=DEFAULT).objections(ledger)]
    hub.send({"objections": objections})

    serve_site(folder, replace(invitation, port=hub.recv()["port"]), threading.Event())


def _run_site(given: dict[str, Any], hub: Connection) -> None:
    """Be one site's process: print to its log, and tell the hub what stops it."""
    with Path(given["log"]).open("ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    threading.Thread(target=_end_with_parent, daemon=True).start()

    from fedsim.data.doubts import OpenQuestions
    from fedsim.sites.description import CellError

    try:
        with collected_seldom():
            _rehearse(given, hub)
    except OpenQuestions as error:
        hub.send({"questions": list(dict.fromkeys(question.column for question in error.questions))})
    except FedsimError as error:
        cause = error if isinstance(error, CellError) else error.__cause__
        hub.send({"unreadable": cause.columns} if isinstance(cause, CellError) else {"error": str(error)})


def _end_with_parent() -> NoReturn:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)


@dataclass(frozen=True)
class _Site:
    name: str
    process: BaseProcess
    connection: Connection

    def hear(self) -> dict[str, Any]:
        try:
            return dict(self.connection.recv())
        except (EOFError, OSError):
            return self.ending()

    def ending(self) -> dict[str, Any]:
        self.process.join()
        return {"ended": self.name, "status": self.process.exitcode}


def _start(given: dict[str, Any]) -> _Site:
    context: Any = multiprocessing.get_context("fork" if _FORKS else "spawn")
    own_end, sites_end = context.Pipe()
    with sites_end:
        process = context.Process(target=_run_site, args=(given, sites_end))
        process.start()
    return _Site(given["name"], process, own_end)


def _import_for_all(modules: Sequence[str]) -> None:
    """Import once what the sites would each import, where they can inherit it."""
    with uncollected():
        for module in modules if _FORKS else ():
            import_module(module)
        gc.freeze()  # A collection would copy every page that the sites share.


def _pass_on_input(sites: Sequence[_Site]) -> NoReturn:
    """Give every site each of the hub's messages, and end when there are no more."""
    for line in sys.stdin:
        for site in sites:
            with suppress(OSError):  # `hear` finds that it has ended.
                site.connection.send(json.loads(line))
    _end(sites)


def _end(sites: Sequence[_Site]) -> NoReturn:
    for site in sites:
        site.process.kill()  # It has nothing to keep, and may be in the middle of a step.
    for site in sites:
        site.process.join()
    os._exit(0)


def main() -> None:
    """Start the sites, pass on their descriptions and approvals, and name the first whose process ends."""
    _import_for_all(_SHARED_IMPORTS)
    first = json.loads(sys.stdin.readline() or sys.exit())
    _import_for_all(first["imports"])
    sites = [_start(given) for given in first["sites"]]  # Before any thread, which a fork would not survive.
    threading.Thread(target=_pass_on_input, args=(sites,), daemon=True).start()
    try:
        for site in sites * 2:
            print(json.dumps(site.hear()), flush=True)
        by_sentinel: dict[Any, _Site] = {site.process.sentinel: site for site in sites}
        print(json.dumps(by_sentinel[wait(list(by_sentinel))[0]].ending()), flush=True)
    except BrokenPipeError:  # The hub is gone.
        pass
    _end(sites)


if __name__ == "__main__":
    main()
