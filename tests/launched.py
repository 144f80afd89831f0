"""Trains several runs in turn under one launch, which spares the imports of each. Its argument is their flags."""

import json
import sys
from pathlib import Path

from tests.helpers import trainer_for

if __name__ == "__main__":
    for flags in json.loads(Path(sys.argv[1]).read_text()):
        trainer_for(**flags).train()
