"""A site owner's commands: python -m fedsim.site"""

import os
import sys

from fedsim.runtime.children import ONE_THREAD
from fedsim.sites.site.command import main

if __name__ == "__main__":
    os.environ.update(ONE_THREAD)  # A site imports torch only when a study needs it.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Arrow's own keeps what pandas has freed.
    sys.exit(main())
