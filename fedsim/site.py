"""A site owner's commands: python -m fedsim.site"""

import sys

from fedsim.sites.site.command import main

if __name__ == "__main__":
    sys.exit(main())
