"""What an owner consents to beside the policy, for one study: its roster, and its small groups."""

from fedsim.errors import SettingsError
from fedsim.sites.roster import is_fingerprint_of
from fedsim.sites.site.ledger import Consent, Ledger
from fedsim.sites.study_file import StudyFile

NO_ROSTER = "none"


def consent_to(study_file: StudyFile, ledger: Ledger, fingerprint: str | None, small_groups: bool) -> Consent:
    """Work out an owner's consent from the options of `check` or `approve`, and from earlier approvals.

    Without a `fingerprint`, a roster is confirmed if each of its keys is in a roster confirmed before.
    """
    roster = study_file.roster
    if small_groups and study_file.experiment.privacy.noisy:
        raise SettingsError("--allow-small-groups is for a study without noise. This one has an ε.")
    if fingerprint is None:
        confirmed = bool(roster) and set(roster.items()) <= ledger.confirmed_keys()
    elif not roster:
        raise SettingsError("--roster is for a study with privacy.trust=secagg. This one has no roster.")
    elif fingerprint == NO_ROSTER:
        confirmed = False
    elif not (confirmed := is_fingerprint_of(roster, fingerprint)):
        raise SettingsError(
            "That is not the fingerprint of this study's roster, which `check` shows. If the other owners "
            "see another one, the study files differ in a site or in a key: do not approve this study."
        )
    begun = ledger.consent_when_begun(study_file.digest)
    if begun is None:
        return Consent(confirmed, small_groups)
    if fingerprint is not None and confirmed != begun.roster:
        raise SettingsError(
            f"This study has begun with its roster {'confirmed' if begun.roster else 'not confirmed'}, and "
            "its intervals count on that. Leave out --roster, or withdraw."
        )
    return Consent(begun.roster, small_groups)
