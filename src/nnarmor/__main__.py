import sys

from nnarmor.cli import main

sys.exit(main())
