"""Learn from the reviewed questions of a feedback file, and replace the model if the new one is no worse."""

import argparse

import emdr2_hf
from emdr2_hf.cli.flags import add_device_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="folder of a saved model")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--feedback", metavar="FILE", help="the file that `emdr2 review` has written to")
    action.add_argument("--undo", action="store_true", help="bring back the model from before")
    add_device_flags(parser)


def run(flags: argparse.Namespace) -> None:
    if flags.undo:
        emdr2_hf.restore_previous(flags.model)
        print("The previous model is back. Doing this again undoes that.")
    else:
        print(emdr2_hf.learn(flags.model, flags.feedback, device=flags.device, precision=flags.precision))
