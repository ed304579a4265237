"""The whole explainability study, from the start of the process to its end, beside a plain script."""

from process import command, python

from fedsim.data.cache import data_folder

FOLDS = 5
SETTINGS = "+experiment=ehms_nonuni patience=null rounds=30 central_epochs=50 explain.floors=false"


def measure() -> dict[str, list[float]]:
    """Whole studies by fedsim take turns with the peer's folds, each of which counts for five."""
    command(f"{SETTINGS} folds=1 rounds=1 central_epochs=1 explain.rows=9")  # may download and compile
    [table] = (data_folder() / "ehms").glob("*.csv")
    ours, theirs = [], []
    for fold in range(FOLDS):
        ours.append(command(SETTINGS).seconds)
        printed = python("study_a_peer.py", table.absolute(), fold).printed
        theirs.append(FOLDS * float(printed.rpartition("seconds")[2]))
    return {"fedsim": ours, "PyTorch and shap": theirs}
