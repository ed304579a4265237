"""Where a study's work runs and is kept."""

from dataclasses import dataclass, field

from fedsim.federation.flower.grids import Engine
from fedsim.store.checksums import Stamps
from fedsim.store.jobs import Jobs


@dataclass(frozen=True)
class Workspace:
    """Where a study's work runs and is kept. Studies that have an id in common share those models."""

    jobs: Jobs
    engine: Engine
    central_id: str = ""
    controls_id: str = ""
    earlier_files: Stamps = field(default_factory=dict)
    """What lay in the run's folder at the start, such as a user's notes. Any other file gets a checksum."""
