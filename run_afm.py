"""Train, score and explain from the command line. With no flags it runs the demo; see --help."""

import sys

from afm_tf1.cli import main

if __name__ == "__main__":
    sys.exit(main())
