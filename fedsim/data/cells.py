"""What a cell means, however it was typed."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


def fold(text: str) -> str:
    return " ".join(text.split()).casefold()


@dataclass(frozen=True)
class Column:
    name: str
    kind: str

    def numbers(self, cells: pd.Series) -> np.ndarray:
        return cells.to_numpy(np.float64)
