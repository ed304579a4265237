"""A site's answer to a request: the one door through which anything leaves it."""

import hashlib
import json
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from fedsim.clients.query import Query
from fedsim.data.cache import sha256
from fedsim.errors import FedsimError, TrainingError, cause_of
from fedsim.federation.flower.engines import open_engine
from fedsim.privacy.steps import BudgetSpent
from fedsim.runtime.process import borrowed_process
from fedsim.runtime.progress import notice
from fedsim.sites.keys import read_key
from fedsim.sites.messages import Code, Refusal, SiteReply, SiteRequest, bundle, unbundle
from fedsim.sites.roster import shared_secrets
from fedsim.sites.site.consent import NO_ROSTER, consent_to
from fedsim.sites.site.folder import SiteFolder
from fedsim.sites.site.ledger import Approval, Ledger
from fedsim.sites.site.ledger_file import LedgerError
from fedsim.sites.site.review import Review
from fedsim.sites.site.steps import Steps
from fedsim.sites.study_file import StudyFile, parse_study_file
from fedsim.store.files import strict
from fedsim.store.records import from_bytes, to_bytes
from fedsim.wording import study_code

_BEGAN_EARLIER = (
    "This study began under an earlier fedsim, whose stored replies tell of single patients. They are not "
    "sent again. Ask the coordinator for a new study, such as one with another seed."
)
_MASKS_NEED_ROSTER = (
    "Without noise only the masks protect this site's sums, and only among the true keys. Compare the "
    "fingerprint that `check` shows with the other owners, and give it as --roster. To take part without "
    f"that protection, give --roster {NO_ROSTER}."
)


def approve(
    folder: SiteFolder,
    study_file: StudyFile,
    file: Path,
    reading: dict[str, Any],
    fingerprint: str | None = None,
    small_groups: bool = False,
) -> Review:
    """Review a study and record its approval in the ledger. Raises any objection, or open questions.

    The owner may confirm the roster by its `fingerprint`, and allow `small_groups` in this study.
    """
    digest = sha256(file)
    with closing(folder.ledger()) as ledger:
        _require_resumable(ledger, study_file.digest)
        consent = consent_to(study_file, ledger, fingerprint, small_groups)
        review = Review.of(study_file, folder.card, file, reading, folder.policy, consent)
        for objection in review.objections(ledger):
            raise objection
        review.require_no_questions()
        if study_file.masked and not (review.noised or consent.roster or fingerprint == NO_ROSTER):
            raise Refusal(Code.ROSTER, _MASKS_NEED_ROSTER)
        plain = json.loads(json.dumps(reading))  # A recoding's keys may mix numbers and words.
        ledger.approve(study_file.digest, study_file.text, file.absolute(), digest, plain, consent)
        [approval] = ledger.approvals(study_file.digest)
    return review.with_secret(approval.secret)


class Respondent:
    def __init__(self, folder: SiteFolder, ledger: Ledger) -> None:
        self._folder, self._ledger = folder, ledger
        self._open: tuple[Any, Steps] | None = None

    def answer_bundle(self, content: bytes) -> bytes:
        """Answer the requests that came together, in their order."""
        return bundle(map(self.answer, unbundle(content)))

    def answer(self, content: bytes) -> bytes:
        """Answer one request of the hub's, and log the reply before returning it.

        Whatever goes wrong, only a code leaves.
        """
        entry: dict[str, Any] = {}
        try:
            request = from_bytes(content)
            if not _well_formed(request):
                raise Refusal(Code.OUT_OF_PLAN)
            entry = {"study": study_code(request.study), "step": request.step, "fold": request.fold}
            entry["place"] = request.place
            reply = self._reply(request, hashlib.sha256(content).hexdigest(), entry)
        except LedgerError:
            raise  # Nothing leaves, and the site stops.
        except Exception as error:
            reply = to_bytes(SiteReply(code=(code := _code_of(error)).value))
            entry |= {"code": code.value, "reason": cause_of(error)}
            if not isinstance(error, FedsimError | BudgetSpent):
                entry["traceback"] = traceback.format_exc()
            notice(f"Refused a request, and told the hub only '{code}': {entry['reason']}")
        if self._folder.seen:
            self._folder.log(**entry, bytes=len(reply), sha256=hashlib.sha256(reply).hexdigest())
        return reply

    def _reply(self, request: SiteRequest, digest: str, entry: dict[str, Any]) -> bytes:
        """Check the policy, charge the study, and compute the reply or repeat the stored one."""
        ledger, study = self._ledger, request.study
        steps = self._steps_for(study)
        review, slot = steps.review, f"{request.step} {request.fold} {request.place}"
        for objection in review.objections(ledger):
            raise objection
        if request.step == "join":  # It tells only sizes, so a study that another site refuses costs nothing.
            entry["content"] = strict(answer := steps.take(request, digest))
            return to_bytes(SiteReply(answer))
        with ledger.transaction():
            ledger.charge(study, review.study_file.title, review.cost, review.policy)
            stored = ledger.claim(study, slot, digest)
        if stored:
            entry["repeated"] = True
            return stored
        try:
            answer = steps.take(request, digest)
        except TrainingError:
            if review.noised:  # It can follow from a noised value, which each new try would draw anew.
                ledger.settle(study, slot, to_bytes(SiteReply(code=Code.DIVERGED.value)), {})
            raise
        if self._folder.seen and not isinstance(answer, bytes):
            entry["content"] = strict(answer)
        reply = to_bytes(SiteReply(answer))
        ledger.settle(study, slot, reply, steps.kept)
        return reply

    def _steps_for(self, study: str) -> Steps:
        """Return the Steps of an approved study, and refuse any other.

        The approval and the policy are read for each request, so that a change holds at once.
        """
        with self._ledger.transaction():
            if not (approvals := self._ledger.approvals(study)):
                raise Refusal(Code.NOT_APPROVED, f"The study {study_code(study)!r} is not approved here.")
            _require_resumable(self._ledger, study)
        terms = approvals[0], self._folder.policy
        if self._open is None or self._open[0] != terms:
            self._open = terms, self._open_study(*terms)
        return self._open[1]

    def _open_study(self, approval: Approval, policy: Any) -> Steps:
        """Read an approved study's file and make its Steps. Refuses a file that has changed."""
        study_file, file = parse_study_file(approval.text, "in the ledger"), Path(approval.file)
        card = self._folder.card
        review = Review.of(study_file, card, file, approval.reading, policy, approval.consent)
        if review.design.dataset.file_sha256 != approval.file_sha256:
            raise Refusal(
                Code.FILE_CHANGED, f"{file} has changed since study {study_file.code} was approved."
            )
        notice(f"Taking part in study {study_file.code}: {study_file.title}.")
        recall = partial(self._ledger.state, approval.study)
        return Steps(
            review.with_secret(approval.secret),
            approval.secret,
            shared_secrets(read_key(self._folder.key_file), study_file.roster, card.name),
            recall,
            self._folder.results(study_file.code),
            self._folder.seen,
        )


def _require_resumable(ledger: Ledger, study: str) -> None:
    """Refuse a study whose replies cannot be repeated. To compute them anew would release them twice."""
    if ledger.began_in_first_format(study):
        raise Refusal(Code.VERSION, _BEGAN_EARLIER)
    if ledger.is_closed(study):
        raise Refusal(
            Code.CLOSED, f"The study {study_code(study)} is closed. Ask the coordinator for a new one."
        )


def _well_formed(request: Any) -> bool:
    """Return whether a request's fields have exactly the right types.

    1, 1.0 and True would be three slots for one draw of noise.
    """
    return (
        isinstance(request, SiteRequest)
        and (type(request.study), type(request.place)) == (str, list)
        and (request.query is None or isinstance(request.query, Query))
        and len(request.place) <= 2
        and all(type(number) is int and abs(number) < 2**63 for number in (request.fold, *request.place))
    )


def _code_of(error: Exception) -> Code:
    """Choose the code that the hub gets for an error."""
    if isinstance(error, Refusal):
        # To say that a small group is why would tell that there is one.
        return Code.NOT_APPROVED if error.code == Code.SMALL_GROUPS else error.code
    kinds = {BudgetSpent: Code.OUT_OF_PLAN, TrainingError: Code.DIVERGED}
    return next((code for kind, code in kinds.items() if isinstance(error, kind)), Code.FAILED)


@contextmanager
def open_site(folder: SiteFolder) -> Iterator[Respondent]:
    """Lock a site's folder, open its ledger, and yield its Respondent.

    The process is put in the state in which a simulation computes.
    """
    with (
        folder.locked(),
        closing(folder.ledger()) as ledger,
        borrowed_process(0, "cpu"),
        open_engine("local", 1),
    ):
        yield Respondent(folder, ledger)
