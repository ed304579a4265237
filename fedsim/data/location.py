"""Where downloaded data sets live."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def data_folder() -> Path:
    return Path(os.environ.get("FEDSIM_DATA") or user_cache_path("fedsim")).expanduser()
