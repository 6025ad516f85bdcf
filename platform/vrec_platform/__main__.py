import sys

from vrec_platform.cli import main

sys.exit(main())
