"""Where a rehearsal takes place: a temporary folder, and the process that starts its sites.

It imports little, so that the sites' imports run beside the hub's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fedsim.errors import LinkError
from fedsim.runtime.children import ONE_THREAD, Child, child_process


@dataclass
class Stage:
    """The hub's end of `sites/site/rehearsed.py`. All folders of the rehearsal lie in `root`."""

    root: Path
    child: Child
    has_sites: bool = False

    def start_sites(self, sites: list[dict[str, Any]], imports: list[str]) -> None:
        self.has_sites = True
        self.child.tell({"sites": sites, "imports": imports})

    def hear(self) -> dict[str, Any]:
        """Read the next site's message, in the sites' order. Raises `LinkError` if a process has ended."""
        message = self.child.hear() or {"ended": "the sites", "status": self.child.process.wait()}
        if "ended" in message:
            raise LinkError(f"The process of {message['ended']} has ended, with status {message['status']}.")
        return dict(message)

    def require_sites(self) -> None:
        """Raise `LinkError` if the process of a site that was serving has ended."""
        if self.child.process.poll() is not None:
            self.hear()

    def end_sites(self) -> None:
        """End the sites' processes, and wait until none writes to its folder."""
        if not self.has_sites:
            self.child.process.kill()  # It reads its input only after its imports.
        self.child.dismiss()
        self.child.process.wait()


@contextmanager
def open_stage() -> Iterator[Stage]:
    with (
        TemporaryDirectory(prefix="fedsim-") as root,
        child_process("fedsim.sites.site.rehearsed", Path(root, "sites.log"), ONE_THREAD) as child,
    ):
        stage = Stage(Path(root), child)
        try:
            yield stage
        finally:
            stage.end_sites()
