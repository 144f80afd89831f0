"""`accelerate launch train.py --help` lists the flags."""

import sys

from ddpm_trainer.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
