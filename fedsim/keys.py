"""What each setting says of itself: its check, which results it decides, and what it means at real sites.

A run's ids, the study file and the hub's refusals all follow from these facts, so a new key cannot be left
out of any of them.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from operator import attrgetter
from typing import Any

from fedsim.validation import Check, is_auto, validate


class Decides(Enum):
    """The results that a key can change. A sweep's studies share a model that no differing key decides."""

    NOTHING = "no result"
    NOISE = "only the amount or the source of the noise"
    FEDERATED = "the federated model, or what is worked out from it"
    BASELINE = "also the central model, which takes the key's value without privacy"
    ALL_MODELS = "every model"


@dataclass(frozen=True)
class Agreed:
    """At real sites the study file holds the key. With a `reason`, it can have only the values `allowed`."""

    allowed: tuple[Any, ...] = ()
    reason: str = ""


@dataclass(frozen=True)
class Only:
    """Real sites take only this value beside "auto", for that `reason`."""

    value: Any
    reason: str


class Place(Enum):
    """Where else a key of a study at real sites belongs."""

    HUB = "the hub's own, since it changes no result"
    SITE = "each site's own, since it says how its file is saved"
    DRAFT = "read when the study file is written, and in effect through that"


AGREED = Agreed()
NOT_YET = "only simulations have it"
AtSites = Agreed | Only | Place


@dataclass(frozen=True)
class Facts:
    """What one key says of itself."""

    decides: Decides
    at_sites: AtSites
    check: Check | None


def key(default: Any, decides: Decides, at_sites: AtSites, check: Check | None = None) -> Any:
    """Declare a field of a settings class. A `default` that is a class makes a group of keys.

    `check` is for a key whose annotation does not say all that it takes.
    """
    metadata = {"facts": Facts(decides, at_sites, check)}
    if isinstance(default, type):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def facts_of(settings: Any) -> dict[str, Facts]:
    """The facts of each key of a settings class, or of its instance."""
    return {member.name: member.metadata["facts"] for member in fields(settings)}


def keys_deciding(settings: Any, decides: Decides) -> list[str]:
    return [name for name, facts in facts_of(settings).items() if facts.decides == decides]


def agreed_keys(settings: Any) -> list[str]:
    """The keys that a study file holds."""
    return [name for name, facts in facts_of(settings).items() if isinstance(facts.at_sites, Agreed)]


def keys_placed(settings: Any, place: Place) -> list[str]:
    return [name for name, facts in facts_of(settings).items() if facts.at_sites == place]


def conflicting_keys(settings: Any, only_values: Mapping[str, Any]) -> dict[str, Any]:
    """Give the dotted keys that are neither "auto" nor at their only value, with the values they have."""
    values = {name: attrgetter(name)(settings) for name in only_values}
    return {
        name: value for name, value in values.items() if not is_auto(value) and value != only_values[name]
    }


def refusals_at_sites(settings: Any, prefix: str, values: Mapping[str, Any]) -> Iterator[str]:
    """Give the reason for each of these `values` of a settings class that real sites cannot take."""
    for name, value in values.items():
        rule = facts_of(settings)[name].at_sites
        if isinstance(rule, Only) and not is_auto(value) and value != rule.value:
            yield f"{prefix}{name} cannot be set at real sites: {rule.reason}. Leave it out."
        elif isinstance(rule, Agreed) and rule.reason and value not in rule.allowed:
            yield f"{prefix}{name}={str(value).lower()} cannot run at real sites: {rule.reason}."


def check_keys(settings: Any, prefix: str) -> None:
    """Check frozen settings: each key by its own check if it has one, and else by its annotation."""
    checks = {name: facts.check for name, facts in facts_of(settings).items() if facts.check}
    validate(settings, prefix, **checks)
