"""Errors that a user can fix. Each is shown as one message, with no traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class FedsimError(Exception):
    """A failure that the user can fix. Its message names the cause and the remedy.

    fedsim raises it for mistakes in the settings, the data or a run folder, and for a training that other
    settings would save. An error in your own plug-in keeps its own type and traceback.

    Examples
    --------
    >>> import fedsim
    >>> try:
    ...     fedsim.Experiment(clients=0)
    ... except fedsim.FedsimError as error:
    ...     print(error)
    clients must be a whole number of at least 1, not 0.
    """


class SettingsError(FedsimError):
    """A setting, or a combination of settings, cannot be used."""


class DataError(FedsimError):
    """A data set is missing, damaged or ambiguous."""


class TrainingError(FedsimError):
    """Training went wrong in a way that other settings can fix."""


class StoreError(FedsimError):
    """A run folder cannot be read or written."""


class LinkError(FedsimError):
    """A hub and its sites cannot reach each other, or a site refuses what it is asked."""


def suggestion(name: str, options: Iterable[str]) -> str:
    """Make a sentence that offers the option nearest to a misspelt name, or lists the options."""
    by_lower_case = {option.casefold(): option for option in options}
    close = get_close_matches(name.casefold(), by_lower_case, n=1)
    if close:
        return f"Did you mean '{by_lower_case[close[0]]}'?"
    shown = list(by_lower_case.values())
    return f"Choose from: {', '.join(shown[:30])}{', ...' if len(shown) > 30 else ''}."


@contextmanager
def memory_explained() -> Iterator[None]:
    """Turn a lack of memory within the block into an error that names the remedies.

    torch has no error type for a lack of main memory, so its message is matched.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("allocate memory|out of memory", str(error)):
            raise
        raise TrainingError(
            "This run needs more memory than is free. Use a smaller model or fewer rows, or lower "
            f"optimizer.batch_size, explain.samples or workers; stored work is kept. {error}".strip()
        ) from error


def cause_of(error: BaseException) -> str:
    """Describe a failure in one line. An error in a user's own code is named by its type too."""
    return str(error) if isinstance(error, FedsimError) else f"{type(error).__name__}: {error}"


class Unstorable(Exception):
    """Names an attribute that plain data cannot hold."""
