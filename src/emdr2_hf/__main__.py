"""`python -m emdr2_hf` is the emdr2 command."""

import sys

from emdr2_hf.cli.main import main

sys.exit(main())
