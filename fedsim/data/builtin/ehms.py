"""WUSTL-EHMS-2020: network flows and vital signs from a health monitoring testbed (Hady et al., 2020)."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedsim.data.builtin.download import Published, fetch, unlike_published
from fedsim.data.cache import cached, data_folder, sha256
from fedsim.data.dataset import Dataset
from fedsim.data.encoding.table_fitting import published_table
from fedsim.errors import DataError
from fedsim.store.checksums import checksum

FILE = "wustl-ehms-2020_with_attacks_categories.csv"
URLS = (
    f"https://www.cse.wustl.edu/~jain/ehms/ftp/{FILE}",
    f"https://research.engineering.wustl.edu/~jain/ehms/ftp/{FILE}",
)
SHA256 = "8359da96154fa60247df9d75e52d232077acb9886c09c36de2a0aaaee6cf2c25"
_SHA256_WITH_LF = "2d5e5fb2248d935d0e30fd2f93ae26c8d9391dc036bd0552a8911223e6b65f17"
ROWS = 16_318

# The features, with the rounded mean and SD of each over the published rows, for scaling under privacy.
CONSTANTS = {
    "Dport": (1111.0, 0.0),
    "SrcBytes": (496.7, 29.0),
    "DstBytes": (187.1, 19.0),
    "SrcLoad": (211800.0, 79000.0),
    "DstLoad": (71020.0, 45000.0),
    "SrcGap": (0.0, 0.0),
    "DstGap": (0.0, 0.0),
    "SIntPkt": (10.95, 100.0),
    "DIntPkt": (8.515, 53.0),
    "SIntPktAct": (1.287, 62.0),
    "DIntPktAct": (0.0, 0.0),
    "SrcJitter": (32.03, 1300.0),
    "DstJitter": (8.547, 50.0),
    "sMaxPktSz": (310.0, 0.021),
    "dMaxPktSz": (66.0, 0.047),
    "sMinPktSz": (60.06, 3.9),
    "dMinPktSz": (60.0, 0.0),
    "Dur": (0.03923, 0.25),
    "Trans": (1.0, 0.0),
    "TotPkts": (7.018, 0.34),
    "TotBytes": (683.7, 42.0),
    "Load": (282900.0, 110000.0),
    "Loss": (0.00239, 0.087),
    "pLoss": (0.01895, 0.63),
    "pSrcLoss": (0.01593, 0.53),
    "pDstLoss": (0.01804, 0.75),
    "Rate": (428.7, 220.0),
    "Temp": (26.91, 0.92),
    "SpO2": (97.81, 1.5),
    "Pulse_Rate": (76.72, 7.4),
    "SYS": (142.8, 8.5),
    "DIA": (80.09, 6.1),
    "Heart_rate": (75.44, 6.6),
    "Resp_Rate": (19.7, 7.3),
    "ST": (0.258, 0.1),
}


class Ehms(Published):
    """The WUSTL-EHMS-2020 data set: normal network flows and attacks."""

    name = "ehms"

    def load(self, seed: int, clients: int | None) -> Dataset:
        """Read the user's copy, or download the published file."""
        place = self.users_copy() or fetch(self.name, data_folder() / "ehms" / FILE, URLS, SHA256)
        file = place / FILE if place.is_dir() else place
        digest = sha256(file)
        return cached(lambda: self._read(file, digest), self.name, self.path, digest)

    def _read(self, file: Path, digest: str) -> Dataset:
        """Read and check the CSV file.

        Copies with other line ends circulate, so a file is checked by its content and not by its hash.
        """
        remedy = f"Replace it with {URLS[0]}, or read a table of your own with dataset=table."
        try:
            frame = pd.read_csv(file, usecols=[*CONSTANTS, "Label"], dtype=np.float64)
        except ValueError as error:
            raise DataError(f"{file} is damaged, or is not the EHMS file: {error}. {remedy}") from error
        if not np.isfinite(frame.to_numpy()).all() or set(frame["Label"]) != {0, 1}:
            raise DataError(f"{file} is damaged: it has gaps, or its labels are not 0 and 1. {remedy}")
        differs = f"{file.name} has {len(frame):,} rows, and the published EHMS file has {ROWS:,}."
        warnings = [] if len(frame) == ROWS else [differs]
        if self.path is None and digest != SHA256 and checksum(file) != _SHA256_WITH_LF:
            warnings.append(unlike_published(file))
        return published_table(
            self.name,
            frame,
            frame["Label"].to_numpy(),
            ("normal", "attack"),
            CONSTANTS,
            file_sha256=digest,
            class_weights=(1.0, 7.0),
            warnings=tuple(warnings),
        )
