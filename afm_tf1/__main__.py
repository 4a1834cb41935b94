import sys

from afm_tf1.cli import main

sys.exit(main())
