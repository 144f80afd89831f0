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

from ddpm_trainer.config.lengths import steps_in_epoch
from ddpm_trainer.core.distributed import Distributed
from ddpm_trainer.core.randomness import Purpose, root_key, seed_globals
from ddpm_trainer.errors import TrainerError
from ddpm_trainer.storage.checkpoints import to_plain
from ddpm_trainer.training.feeds import Feed, MicroBatch
from ddpm_trainer.training.stops import shielded


def feed_for(loader: Iterable[Any], distributed: Distributed, accumulate: int, seed: int) -> Feed:
    """Return the feed that can resume this kind of loader most exactly."""
    if isinstance(loader, Tensor) or (isinstance(loader, Dataset) and not isinstance(loader, IterableDataset)):
        raise TrainerError("The data must yield batches. Wrap a dataset in a DataLoader.")
    if not isinstance(loader, Iterable) or isinstance(loader, str):
        raise TrainerError(f"The data must be a DataLoader or an iterator of batches, not {type(loader).__name__}.")
    if _length(loader) == 0:
        raise TrainerError("The loader is empty.")
    is_plain = type(loader).__iter__ is DataLoader.__iter__ and not hasattr(loader, "state_dict")
    if (
        isinstance(loader, DataLoader)
        and is_plain
        and _length(loader)
        and not isinstance(loader.dataset, IterableDataset)
    ):
        return SeekingFeed(loader, distributed, accumulate, seed)
    return IteratingFeed(loader, distributed, accumulate, seed)


class SeekingFeed(Feed):
    """An ordinary DataLoader, rebuilt so that any step's examples and augmentations follow from the step.

    Its sampler still decides the order, seeded anew for each epoch. Batches run on from one epoch into the next.
    """

    def __init__(self, loader: DataLoader[Any], distributed: Distributed, accumulate: int, seed: int) -> None:
        super().__init__(distributed, accumulate, seed)
        self._loader = loader
        self._sharers = 1 if _shards_itself(loader) else distributed.size
        """The number of processes that take turns at the sampler's items."""

        # The sampler's items are examples, or whole batches if the user does the batching.
        batch_sampler: Any = loader.batch_sampler
        self._items_are_examples = type(batch_sampler) is BatchSampler
        if self._items_are_examples:
            self._sampler = batch_sampler.sampler
            self._items_per_batch = batch_sampler.batch_size
            self.batch_size = self._items_per_batch * distributed.size * accumulate
        else:
            self._sampler = loader.sampler if batch_sampler is None else batch_sampler
            self._items_per_batch = 1

        self._order = lru_cache(maxsize=2)(self._list_epoch)
        self._items_per_epoch = len(self._order(0))
        self.epoch_length = steps_in_epoch(self._items_per_epoch, self._items_per_batch * self._sharers * accumulate)

    def steps_after(self, step: int) -> Iterator[list[MicroBatch]]:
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
        for following in itertools.count(step + 1):
            yield self._weigh(following, [next(batches) for _ in range(self._accumulate)])

    def _requests(self, steps_done: int) -> Iterator[tuple[int, Any]]:
        """Yield each of this process's later micro-batches as its number, counted from 0, and the indices to fetch."""
        for step in itertools.count(steps_done):
            for index in range(self._accumulate):
                number = self._number(step, index)
                turn = number if self._sharers > 1 else step * self._accumulate + index
                places = range(turn * self._items_per_batch, (turn + 1) * self._items_per_batch)
                items = [self._item_at(place) for place in places]
                yield number, items if self._items_are_examples else items[0]

    def _item_at(self, place: int) -> Any:
        epoch, place_in_epoch = divmod(place, self._items_per_epoch)
        order = self._order(epoch)
        return order[place_in_epoch % len(order)]  # a sampler that forms buckets may vary a little in length

    def _list_epoch(self, epoch: int) -> list[Any]:
        _begin_epoch(self._loader, self._seed, epoch)
        return list(self._sampler)


class _SeededFetch(Dataset[Any]):
    """A loader's dataset and collation, with the global generators seeded by each micro-batch's number."""

    def __init__(self, loader: DataLoader[Any], seed: int) -> None:
        self._dataset = loader.dataset
        self._collate = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._seed = seed

    def __getitem__(self, request: tuple[int, Any]) -> Any:
        number, indices = request
        seed_globals(self._seed, Purpose.LOADER, number)
        if not self._is_batched:
            return self._collate(self._dataset[indices])
        fetch_many = getattr(self._dataset, "__getitems__", None)
        return self._collate(fetch_many(indices) if fetch_many else [self._dataset[index] for index in indices])


class IteratingFeed(Feed):
    """Anything else that yields batches. Only its own `state_dict` can say where it was."""

    def __init__(self, loader: Any, distributed: Distributed, accumulate: int, seed: int) -> None:
        super().__init__(distributed, accumulate, seed)
        shield_workers(loader)
        self._loader = loader
        self._is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
        # If every process reads the same batches, each keeps only those of its own turn.
        is_shared = isinstance(loader, DataLoader | Sequence) and not _shards_itself(loader)
        self._sharers: int = distributed.size if is_shared else 1
        self._turn: int = distributed.rank if is_shared else 0
        if length := _length(loader):
            self.epoch_length = steps_in_epoch(length, self._sharers * accumulate)
        self._epoch = 0
        self._taken = 0
        self._just_resumed = False
        self._batches = self._cycle()
        self._peeked: list[MicroBatch] | None = None

    def peek(self) -> list[MicroBatch]:
        self._peeked = self._peeked or self._take(step=1)
        return self._peeked

    def steps_after(self, step: int) -> Iterator[list[MicroBatch]]:
        first = self._peeked or self._take(step + 1)
        self._peeked = None
        to_plain(self.state_dict())  # better to learn now that it cannot be saved
        yield first
        for following in itertools.count(step + 2):
            yield self._take(following)

    def _take(self, step: int) -> list[MicroBatch]:
        batches = [next(self._batches) for _ in range(self._sharers * self._accumulate)]
        return self._weigh(step, batches[self._turn * self._accumulate : (self._turn + 1) * self._accumulate])

    def _cycle(self) -> Iterator[Any]:
        """Yield the loader's batches, epoch after epoch, each fetched under a seed of its own."""
        size = self._distributed.size
        own_stream = self._distributed.rank if self._sharers == 1 else 0
        while True:
            _begin_epoch(self._loader, self._seed, self._epoch)
            taken_before = self._taken
            batches = iter(self._loader)
            with suppress(StopIteration):
                while True:
                    seed_globals(self._seed, Purpose.LOADER, self._taken * size + own_stream)
                    batch = next(batches)
                    self._taken += 1
                    yield batch
            # A loader that was saved at the very end of an epoch has one empty pass left.
            if isinstance(self._loader, Iterator) or (self._taken == taken_before and not self._just_resumed):
                raise TrainerError(
                    f"The data ran dry after {self._taken} batches. An iterator must be endless; a loader is cycled."
                )
            self._epoch += 1
            self._just_resumed = False

    def state_dict(self) -> Any:
        own = self._loader.state_dict() if self._is_stateful else None
        return {"lap": self._epoch, "taken": self._taken, "own": own}

    def restore(self, states: Sequence[Any] | None) -> str | None:
        states = states or [None]
        state = states[self._distributed.rank % len(states)]
        self._batches = self._cycle()
        self._peeked = None
        if state:
            self._taken = state["taken"]
            if self._is_stateful and state["own"] is not None and len(states) == self._distributed.size:
                self._loader.load_state_dict(state["own"])
                self._epoch = state["lap"]
                self._just_resumed = True
                return None
            self._epoch = state["lap"] + 1  # at least, do not repeat the same order
        reason = "was not saved for this number of processes" if self._is_stateful else "has no state_dict"
        return f"The loader {reason}, so from here on the batches may differ from an unbroken run's."


def shield_workers(loader: Any) -> None:
    """Keep a loader's workers alive through a signal to the whole launch, until the loop has saved."""
    inner = loader.base_dataloader if isinstance(loader, DataLoaderAdapter) else loader
    if isinstance(inner, DataLoader) and inner.num_workers:
        inner.worker_init_fn = shielded(inner.worker_init_fn)


def _samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def _shards_itself(loader: Any) -> bool:
    has_distributed_sampler = any(isinstance(sampler, DistributedSampler) for sampler in _samplers(loader))
    return has_distributed_sampler or isinstance(loader, DataLoaderAdapter)


def _begin_epoch(loader: Any, seed: int, epoch: int) -> None:
    """Make whatever shuffles do so alike on every process, and anew for each epoch."""
    seed_globals(seed, Purpose.ORDER, epoch)
    for member in (loader, getattr(loader, "dataset", None), *_samplers(loader)):
        if hasattr(member, "set_epoch"):
            member.set_epoch(epoch)  # type: ignore[union-attr]
        generator = getattr(member, "generator", None)
        if isinstance(generator, torch.Generator) and not hasattr(loader, "state_dict"):
            generator.manual_seed(root_key(seed, Purpose.ORDER, epoch) % 2**32)


def _length(loader: Any) -> int | None:
    with suppress(TypeError):  # a DataLoader over an iterable dataset has __len__, which may raise
        return len(loader) if isinstance(loader, Sized) else None
    return None


def _unchanged(batch: Any) -> Any:
    return batch
