"""How many of our steps take as long as one of the tuned peer's, with the two timed in turns.

    python -m benchmarks.race.pace

A shared machine's speed drifts between the entrants of a race. This ratio does not, so it can correct for that.
"""

import tempfile
from pathlib import Path

import torch

from benchmarks.common import as_in_training, hide_gpus, new_parser, seconds_in_steps, trainer_for
from benchmarks.race.entrants import read_entrants
from benchmarks.race.peers import PEERS
from benchmarks.race.peers.base import Peer, Stopwatch
from benchmarks.race.sets import as_our_data

_OUR_JOB = {"steps": 1000, "save_every": 1000}  # a length that gets the 1-minute network


def peers_turn(peer: Peer, minutes: float, work: Path) -> tuple[int, float]:
    """Train the peer for that long, and return the steps that were timed and their seconds."""
    with as_in_training("cpu"):  # so that the allocator is tuned for both sides
        peer.train(Stopwatch([minutes], work), work)
    snapshot = torch.load(work / f"{minutes:g}.pt")
    return snapshot["steps"] - 1, snapshot["seconds"]


def main(arguments: list[str] | None = None) -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--turns", type=int, default=4, help="for each side")
    parser.add_argument("--minutes", type=float, default=0.08, help="in a turn")
    flags = parser.parse_args(arguments)
    hide_gpus()
    entrant = max(read_entrants(), key=lambda each: each.minutes)
    peer = PEERS[entrant.tool](entrant.images, entrant.options, "cpu")
    their_steps, their_seconds = 0, 0.0
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        places = {"data": str(as_our_data(entrant.images, work)), "out": str(work / "ours")}
        trainer = trainer_for({**_OUR_JOB, **places, "stop_after_minutes": flags.minutes})
        for _ in range(flags.turns):
            trainer.train()
            steps, seconds = peers_turn(peer, flags.minutes, work)
            their_steps += steps
            their_seconds += seconds
    ours = trainer.step / seconds_in_steps(trainer)
    theirs = their_steps / their_seconds
    print(f"Steps a second: ours {ours:.2f}, {entrant.name} {theirs:.2f}; a ratio of {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
