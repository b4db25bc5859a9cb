"""`python -m gpubench_ops` is the gpubench command."""

import sys

from gpubench_ops.cli.main import main

sys.exit(main())
