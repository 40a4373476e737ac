"""`python -m halfstep`"""

import sys

from halfstep.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
