"""The scores of a study at real sites: each site's own, and all sites' together, from what they sent."""

from functools import cached_property

import numpy as np
import pandas as pd

from fedsim.analyses.scores.bootstrap import Scores
from fedsim.analyses.scores.parts import Site
from fedsim.analyses.scores.pooling import RealSite, overall_scores, read_sites
from fedsim.analyses.scores.summaries import ALL_FOLDS, stand_in_rows
from fedsim.report.runs.groups import Group
from fedsim.report.runs.scores import Scored
from fedsim.results import Run
from fedsim.stats.resampling import Predictions, Training
from fedsim.tasks import metrics as known
from fedsim.tasks.metrics import Metric
from fedsim.types import FEDERATED, LOCAL_ONLY, ModelId


def _stored_bins(run: Run) -> pd.DataFrame:
    if (groups := run.table("risk_groups")) is not None:  # An earlier release stored means, in place of bins.
        flagged = np.rint(groups["flagged"] * groups["rows"])
        return groups.assign(low=groups["log_odds"], high=groups["log_odds"], flagged=flagged)
    return _table(run, "risk_bins")


def _table(run: Run, name: str) -> pd.DataFrame:
    return pd.DataFrame({"client": []}) if (table := run.table(name)) is None else table


class ScoredAtSites(Scored):
    """As the findings and sections take a simulation's scores. There is no central model, and no row."""

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self._binary = len(group.classes) == 2
        self._spreads, self._bins = _table(group.runs[0], "site_scores"), _stored_bins(group.runs[0])

    @property
    def has_bins(self) -> bool:
        return not self._bins.empty

    def has(self, model: ModelId) -> bool:
        return model == FEDERATED or (model == LOCAL_ONLY and bool(self.group.settings["alone"]))

    @cached_property
    def sites(self) -> list[Site]:
        summary = self.group.summary
        numbered = {summary["client_names"].index(each["name"]): each for each in summary["sites"]}
        found = read_sites(numbered, self.group.task, self._binary, self._spreads, self._bins)
        return sorted(found, key=lambda site: -site.rows)

    def scores(self, model: ModelId = FEDERATED) -> Scores:
        if model not in self._scores:
            sites = [site for site in self.sites if isinstance(site, RealSite)]
            self._scores[model] = overall_scores(sites, self._binary, self._bins)
        return self._scores[model]

    def predictions(self, model: ModelId = FEDERATED) -> dict[Training, Predictions]:
        return {ALL_FOLDS: stand_in_rows(self._bins)}

    def guessed_for(self, metric: Metric) -> str:
        return "all rows" if self._binary or metric is known.RMSE else "each site"
