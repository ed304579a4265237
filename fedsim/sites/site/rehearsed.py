"""A site in a rehearsal: a process that does by itself what an owner would. It ends when its input does.

It hears three lines of JSON: its file, the study, and the link's port. As at a real site, it tells no cell.
"""

import json
import os
import sys
import threading
from contextlib import closing, redirect_stdout
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from fedsim.data.doubts import OpenQuestions
from fedsim.errors import FedsimError
from fedsim.sites.cards import Invitation
from fedsim.sites.description import CellError, describe
from fedsim.sites.roster import roster_fingerprint
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.site.policy import DEFAULT
from fedsim.sites.study_file import FILE_KEYS, parse_study_file

_POLICY = """\
trust = ["local", "secagg", "none"]
allow_small_groups = true
lifetime_epsilon = inf
"""


def _receive() -> Any:
    return json.loads(sys.stdin.readline() or sys.exit())


def _send(**message: Any) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


def _rehearse() -> None:
    """Describe the file, approve the study and serve it, as the hub's three messages arrive."""
    given = _receive()
    name, file, keys = given["name"], Path(given["file"]), given["keys"]
    description, dataset = describe(name, keys | {"path": file}, DEFAULT.min_named)
    invitation = Invitation(**given["invitation"])
    folder = SiteFolder.create(Path(given["folder"]), name, invitation)
    folder.policy_file.write_text(_POLICY, "utf-8")
    _send(description=asdict(description), digest=dataset.file_sha256, key=folder.card.key)

    from fedsim.sites.site.answers import approve
    from fedsim.sites.site.serving import serve_site

    study_file = parse_study_file(_receive()["text"], "of the rehearsal")
    reading = {key: value for key, value in keys.items() if key in FILE_KEYS}
    fingerprint = roster_fingerprint(study_file.roster) if study_file.roster else None
    review = approve(folder, study_file, file, reading, fingerprint)
    with closing(folder.ledger()) as ledger:
        objections = [refusal.code for refusal in replace(review, policy=DEFAULT).objections(ledger)]
    _send(objections=objections)

    invitation = replace(invitation, port=_receive()["port"])
    threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
    serve_site(folder, invitation, threading.Event())


if __name__ == "__main__":
    try:
        with redirect_stdout(sys.stderr):
            _rehearse()
    except OpenQuestions as error:
        _send(questions=list(dict.fromkeys(question.column for question in error.questions)))
    except FedsimError as error:
        cause = error if isinstance(error, CellError) else error.__cause__
        if isinstance(cause, CellError):
            _send(unreadable=cause.columns)
        else:
            _send(error=str(error))
