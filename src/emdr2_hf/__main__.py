import sys

from emdr2_hf.cli.main import main

sys.exit(main())
