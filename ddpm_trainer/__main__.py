import sys

from ddpm_trainer.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
