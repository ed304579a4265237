"""A site's policy: the limits that its owner sets once, for every study."""

import tomllib
from dataclasses import dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import Annotated

from annotated_types import Ge, Gt, Interval

from fedsim.errors import SettingsError, suggestion
from fedsim.validation import PositiveInt, choice, validate

TEMPLATE = """\
# The limits of this site, for every study. A change holds from the next request on.

# The fewest rows with which this site takes part. Where rows are grouped, here and below, groups count.
min_rows = 20

# The fewest rows behind a count, a mean or a score that leaves without noise.
min_cell = 3

# The fewest rows that must have a category or a class before its name leaves.
min_category = 5

# The kinds of study that this site accepts:
#   "local"   this site adds all the noise before anything leaves;
#   "secagg"  its sums are masked, so that the hub sees only the total of all sites. Once you have confirmed a
#             study's roster it adds a share of the noise, and until then all of it;
#   "none"    no noise. Sums over rows and trained weights leave as they are, and no ε bounds them.
trust = ["local", "secagg"]

# Without noise, training sends sums from which the rows of a group under min_cell can be worked out, such as
# those of the one patient with no blood pressure. false refuses a study in which this file has such a group,
# unless you approve that one study with --allow-small-groups. true allows it in every study.
allow_small_groups = false

# Whether a study without noise may have scores and summed explanations of the test rows. Under an ε only
# noised ones leave, whatever this says.
exact_scores = true

# What all studies with noise may spend together, for one row or group, for as long as this folder is kept.
# Studies compose to far less than the sum of their ε: these two buy eight studies at ε = 3.
lifetime_epsilon = 10.0
lifetime_delta = 1e-4

# The size at which the ledger takes no more. It stores every reply, so that a study can resume, until you
# `close` that study.
ledger_gigabytes = 4.0

# The only columns that a study may use. Left out, it allows all.
# columns = ["age", "sex", "outcome"]
"""


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The limits in a site's policy.toml. `TEMPLATE` explains each key."""

    min_rows: Annotated[int, Ge(5)]
    min_cell: PositiveInt
    min_category: PositiveInt
    trust: tuple[str, ...]
    allow_small_groups: bool
    exact_scores: bool
    lifetime_epsilon: Annotated[float, Ge(0)]
    lifetime_delta: Annotated[float, Interval(ge=0, lt=1)]
    ledger_gigabytes: Annotated[float, Gt(0)]
    columns: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        validate(self, "The policy's ")
        for kind in self.trust:
            choice("The policy's trust", kind, ("local", "secagg", "none"))

    @property
    def min_named(self) -> int:
        return max(self.min_cell, self.min_category)


DEFAULT = Policy(**tomllib.loads(TEMPLATE))


def read_policy(path: Path) -> Policy:
    """Read a policy file. A key that it leaves out has its default."""
    try:
        return _parsed_policy(path, path.read_text("utf-8-sig"))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as error:
        raise SettingsError(f"Cannot read the policy {path}: {error}") from error


@lru_cache(8)  # A site reads its policy for each request.
def _parsed_policy(path: Path, text: str) -> Policy:
    given = tomllib.loads(text)
    known = [field.name for field in fields(Policy)]
    for key in given.keys() - known:
        raise SettingsError(f"The policy {path} has the unknown key '{key}'. {suggestion(key, known)}")
    return Policy(**(vars(DEFAULT) | given))
