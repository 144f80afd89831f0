"""How many of our steps take as long as one of the tuned peer's, with the two timed in turns.

    python -m benchmarks.race.pace

A shared machine's speed drifts between the entrants of a race. This ratio does not, so it can correct for that.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.race.entrants import read_entrants
from benchmarks.race.peers import PEERS, Stopwatch
from benchmarks.race.sets import FASHION
from ddpm_trainer.commands.train import assemble

TURNS, MINUTES = 4, 0.08

if __name__ == "__main__":
    entrant = max(read_entrants(), key=lambda each: each.minutes)
    peer, theirs = PEERS[entrant.tool](entrant.images, entrant.options, "cpu"), [0.0, 0.0]
    with tempfile.TemporaryDirectory() as work:
        flags = {"data": str(FASHION), "steps": 1000, "save_every": 1000, "stop_after_minutes": MINUTES}
        trainer = assemble([flags | {"out": f"{work}/ours"}])  # which tunes the allocator for the peer too
        for _ in range(TURNS):
            trainer.train()
            peer.train(Stopwatch([MINUTES], Path(work)), Path(work))
            turn = torch.load(Path(work) / f"{MINUTES:g}.pt")
            theirs = [theirs[0] + turn["steps"] - 1, theirs[1] + turn["seconds"]]
    ours, peers = trainer.step / trainer._state.record.seconds, theirs[0] / theirs[1]
    print(f"Steps a second: ours {ours:.2f}, {entrant.name} {peers:.2f}; a ratio of {ours / peers:.2f}")
