"""What summary.json says of a run before it starts."""

import functools
import platform
from collections.abc import Sequence
from datetime import UTC, datetime
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from fedsim.federation.attacks import attackers
from fedsim.results import FORMAT
from fedsim.study.identity import Identity
from fedsim.study.source import fedsim_digest
from fedsim.training.design import Design

_PACKAGES = (
    "fedsim",
    "flwr",
    "torch",
    "numpy",
    "pandas",
    "scikit-learn",
    "shap",
    "opacus",
    "dp-accounting",
    "numba",
)


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


@functools.cache
def versions() -> dict[str, str | None]:
    """Return the versions of Python and of the packages that can change results."""
    return {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}}


def first_summary(
    design: Design, identity: Identity, notices: Sequence[str], warnings: Sequence[str]
) -> dict[str, Any]:
    """Make the summary of a run that is about to start."""
    dataset, experiment = design.dataset, design.experiment
    natural = experiment.partition.target == "natural"
    return {
        "format": FORMAT,
        "status": "running",
        "id": identity.id,
        "name": identity.name,
        "created": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "code": fedsim_digest(),
        "plugin_code": identity.plugin_code,
        "decided_by": identity.decided_by,
        "features": dataset.features,
        **dataset.task.to_json(),
        "client_names": dataset.site_names
        if natural
        else [str(client) for client in range(experiment.clients)],
        "attackers": [attackers(experiment.attack, fold.cohorts) for fold in design.folds],
        "warnings": warnings,
        "notices": notices,
        "settings": identity.settings,
        "chosen": design.resolved.chosen,
        "data": {
            "name": dataset.name,
            "kind": dataset.kind,
            "rows": len(dataset),
            "image_shape": dataset.image_shape,
            "checksum": dataset.checksum,
            "file_sha256": dataset.file_sha256,
            "reading": dataset.reading,
            "for_new_rows": dataset.for_new_rows,
            "warnings": dataset.warnings,
        },
        "data_checksum": dataset.checksum,
        "versions": versions(),
    }
