"""The coordinator's commands: python -m fedsim.hub"""

import sys

from fedsim.sites.hub.command import main

if __name__ == "__main__":
    sys.exit(main())
