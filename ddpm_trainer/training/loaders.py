"""Feeds made of a user's DataLoader or iterator. One `next()` is one micro-batch."""

import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from functools import lru_cache
from typing import Any

import torch
from accelerate.data_loader import DataLoaderAdapter
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler, IterableDataset

from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.randomness import Purpose, root_key, seed_globals
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import to_plain
from ddpm_trainer.training.feeds import Feed, MicroBatches, weigh
from ddpm_trainer.training.schedule import steps_in_epoch
from ddpm_trainer.training.signals import shielded


def feed_for(loader: Iterable[Any], distributed: Distributed, accumulate: int, seed: int) -> Feed:
    if isinstance(loader, Tensor) or (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)):
        raise TrainerError("The data must yield batches. Wrap a dataset in a DataLoader.")
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise TrainerError(f"The data must be a DataLoader or an iterator of batches, not {type(loader).__name__}.")
    if _length(loader) == 0:
        raise TrainerError("The loader is empty.")
    plain = type(loader).__iter__ is DataLoader.__iter__ and not hasattr(loader, "state_dict")
    if plain and _length(loader) and isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        return SeekingFeed(loader, distributed, accumulate, seed)
    return IteratingFeed(loader, distributed, accumulate, seed)


class SeekingFeed(Feed):
    """An ordinary DataLoader, rebuilt so that any step's examples and augmentations follow from the step.

    Its sampler still decides the order, seeded anew for each pass. Batches run on from one pass into the next.
    """

    def __init__(self, loader: DataLoader[Any], distributed: Distributed, accumulate: int, seed: int) -> None:
        self._loader, self._distributed, self._accumulate, self._seed = loader, distributed, accumulate, seed
        self._sharers = 1 if _shards_itself(loader) else distributed.size
        # The sampler's items are examples, or whole batches if the user does the batching.
        self._batching = type(loader.batch_sampler) is BatchSampler
        sampler: Any = loader.batch_sampler
        self._sampler = sampler.sampler if self._batching else loader.sampler if sampler is None else sampler
        self._items_per_batch = sampler.batch_size if self._batching else 1
        self._order = lru_cache(maxsize=2)(self._draw_order)
        self._items = len(self._order(0))
        if self._batching:
            self.batch_size = self._items_per_batch * distributed.size * accumulate
        self.epoch_length = steps_in_epoch(self._items, self._items_per_batch * self._sharers * accumulate)

    def _draw_order(self, epoch: int) -> list[Any]:
        _begin_pass(self._loader, self._seed, epoch)
        return list(self._sampler)

    def _requests(self, first_step: int) -> Iterator[tuple[int, Any]]:
        distributed, count = self._distributed, self._accumulate
        for step, micro in ((step, micro) for step in itertools.count(first_step) for micro in range(count)):
            number = (step * distributed.size + distributed.rank) * count + micro
            first = (number if self._sharers > 1 else step * count + micro) * self._items_per_batch
            places = range(first, first + self._items_per_batch)
            items = [self._item(*divmod(place, self._items)) for place in places]
            yield number, items if self._batching else items[0]

    def _item(self, epoch: int, place: int) -> Any:
        order = self._order(epoch)
        return order[place % len(order)]  # a sampler that forms buckets may vary a little in length

    def steps_after(self, step: int) -> Iterator[MicroBatches]:
        loader = self._loader
        batches = iter(
            DataLoader(
                _SeededFetch(loader, self._seed),
                batch_size=None,
                sampler=self._requests(step),
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                pin_memory=loader.pin_memory and self._distributed.device.type == "cuda",
                timeout=loader.timeout,
                worker_init_fn=shielded(loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                prefetch_factor=loader.prefetch_factor,
            )
        )
        while True:
            yield weigh([next(batches) for _ in range(self._accumulate)], self._distributed)


class _SeededFetch(Dataset[Any]):
    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._dataset, self._collate, self._seed = loader.dataset, loader.collate_fn, seed
        self._batched = loader.batch_sampler is not None

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        number, indices = request
        seed_globals(self._seed, Purpose.LOADER, number)
        if not self._batched:
            return self._collate(self._dataset[indices])
        fetch_many = getattr(self._dataset, "__getitems__", None)
        return self._collate(fetch_many(indices) if fetch_many else [self._dataset[index] for index in indices])


class IteratingFeed(Feed):
    """Anything else that yields batches. Only its own `state_dict` can say where it was."""

    def __init__(self, loader: Any, distributed: Distributed, accumulate: int, seed: int) -> None:
        self._stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        shield_workers(loader)
        self._loader, self._distributed, self._accumulate, self._seed = loader, distributed, accumulate, seed
        shared = isinstance(loader, DataLoader | Sequence) and not _shards_itself(loader)
        self._sharers: int = distributed.size if shared else 1
        self._turn: int = distributed.rank if shared else 0
        if length := _length(loader):
            self.epoch_length = steps_in_epoch(length, self._sharers * accumulate)
        self._epoch, self._taken, self._resumed = 0, 0, False
        self._batches = self._cycle()
        self._peeked: list[MicroBatches] = []

    def _cycle(self) -> Iterator[Any]:
        while True:
            _begin_pass(self._loader, self._seed, self._epoch)
            batches, before = iter(self._loader), self._taken
            with suppress(StopIteration):
                while True:
                    own_stream = self._distributed.rank if self._sharers == 1 else 0
                    seed_globals(self._seed, Purpose.LOADER, self._taken * self._distributed.size + own_stream)
                    batch = next(batches)
                    self._taken += 1
                    yield batch
            # A loader that was saved at the very end of a pass has one empty pass left.
            if isinstance(self._loader, Iterator) or (self._taken == before and not self._resumed):
                raise TrainerError(
                    f"The data ran dry after {self._taken} batches. An iterator must be endless; a loader is cycled."
                )
            self._epoch, self._resumed = self._epoch + 1, False

    def _draw(self) -> MicroBatches:
        batches = [next(self._batches) for _ in range(self._sharers * self._accumulate)]
        return weigh(batches[self._turn * self._accumulate : (self._turn + 1) * self._accumulate], self._distributed)

    def peek(self) -> MicroBatches:
        self._peeked = self._peeked or [self._draw()]
        return self._peeked[0]

    def steps_after(self, step: int) -> Iterator[MicroBatches]:
        first = self._peeked.pop() if self._peeked else self._draw()
        to_plain(self.state_dict())  # better to learn now that it cannot be saved
        yield first
        while True:
            yield self._draw()

    def state_dict(self) -> Any:
        return {"lap": self._epoch, "taken": self._taken, "own": self._loader.state_dict() if self._stateful else None}

    def restore(self, states: Sequence[Any] | None) -> str | None:
        state = states[self._distributed.rank % len(states)] if states else None
        self._batches, self._peeked = self._cycle(), []
        if state and self._stateful and state["own"] is not None and len(states or ()) == self._distributed.size:
            self._loader.load_state_dict(state["own"])
            self._epoch, self._taken, self._resumed = state["lap"], state["taken"], True
            return None
        if state:
            self._epoch, self._taken = state["lap"] + 1, state["taken"]  # at least, do not repeat the same order
        reason = "was not saved for this number of processes" if self._stateful else "has no state_dict"
        return f"The loader {reason}, so from here on the batches may differ from an unbroken run's."


def shield_workers(loader: Any) -> None:
    inner = loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader
    if isinstance(inner, DataLoader) and inner.num_workers:
        inner.worker_init_fn = shielded(inner.worker_init_fn)


def _samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def _shards_itself(loader: Any) -> bool:
    return isinstance(loader, DataLoaderAdapter) or any(isinstance(s, DistributedSampler) for s in _samplers(loader))


def _begin_pass(loader: Any, seed: int, epoch: int) -> None:
    """Make whatever shuffles do so alike on every process, and anew for each pass."""
    seed_globals(seed, Purpose.ORDER, epoch)
    for part in (loader, getattr(loader, "dataset", None), *_samplers(loader)):
        if hasattr(part, "set_epoch"):
            part.set_epoch(epoch)  # type: ignore[union-attr]
        generator = getattr(part, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(loader, "state_dict"):
            generator.manual_seed(root_key(seed, Purpose.ORDER, epoch) % 2**32)


def _length(loader: Any) -> int | None:
    with suppress(TypeError):  # a DataLoader over an iterable dataset has __len__, which may raise
        return len(loader) if isinstance(loader, Sized) else None
    return None


def _unchanged(batch: Any) -> Any:
    return batch
