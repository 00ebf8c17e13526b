"""Training for `accelerate launch` or `torchrun`. It takes the flags of `emdr2 train`.

accelerate launch examples/train.py --config examples/recipes/sleepqa-cpu.yaml --passages ... --output-dir ...
"""

import sys

from emdr2_hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
