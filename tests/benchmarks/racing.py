"""Timing ours beside its peers: interleaved, as medians of ratios."""

import itertools
import statistics
import time

from longtail.data_prep.dataset.shard_set import ShardSet
from longtail.data_prep.sharding.job import ShardOptions, build_set
from longtail.data_prep.sources.reading import read_source

ROUNDS = 9


def race(contestants, rounds=ROUNDS, clock=time.process_time):
    """Each contestant does some work and returns how many images that was. Gives images per second, by round."""
    rates = {name: [] for name in contestants}
    for number in range(rounds + 1):
        for name, work in list(contestants.items())[:: 1 if number % 2 else -1]:
            started = clock()
            images = work()
            rates[name].append(images / (clock() - started))
    return {name: measured[1:] for name, measured in rates.items()}  # the first round warms up


def report(rates, ours, theirs):
    ratios = sorted(a / b for a, b in zip(rates[ours], rates[theirs], strict=True))
    speeds = " against ".join(f"{name} ({statistics.median(rates[name]):,.0f}/s)" for name in (ours, theirs))
    print(f"{statistics.median(ratios):.2f}× ({ratios[0]:.2f} to {ratios[-1]:.2f})  {speeds}", flush=True)


def some_batches(batches, count, size):
    return lambda: size * sum(1 for _ in itertools.islice(batches, count))


def sharded(source, out, **options):
    build_set(read_source(str(source), None, out), out, ShardOptions(holdout=0, **options))
    return ShardSet(out)
