import sys

from dynfuse.cli.app import main

sys.exit(main())
