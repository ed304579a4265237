import os
from pathlib import Path

import pytest

os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FEDSIM_OFFLINE"] = "1"


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("FEDSIM_DATA")
    if not folder:
        pytest.skip("set FEDSIM_DATA to run the tests on the real data sets")
    return Path(folder)
