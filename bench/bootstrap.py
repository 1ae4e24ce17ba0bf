"""Confidence intervals by resampling whole rounds, which keeps each round's pairs together."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import TypeVar

RESAMPLES = 4000

T = TypeVar("T")


@dataclass(frozen=True)
class Estimate:
    """A figure and its 95% confidence interval."""

    value: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


def bootstrap(rounds: Sequence[T], statistic: Callable[[Sequence[T]], float]) -> Estimate:
    generator = random.Random(0)
    values = [statistic(generator.choices(rounds, k=len(rounds))) for _ in range(RESAMPLES)]
    return with_interval(statistic(rounds), values)


def with_interval(value: float, resampled: Sequence[float]) -> Estimate:
    values, tail = sorted(resampled), len(resampled) // 40
    return Estimate(value, values[tail], values[-1 - tail])


def change(
    before: Sequence[float], after: Sequence[float], average: Callable[[Sequence[float]], float]
) -> Estimate:
    """By what share the average grew, between samples that are not paired."""
    generator = random.Random(0)

    def resampled(values: Sequence[float]) -> float:
        return average(generator.choices(values, k=len(values)))

    values = [resampled(after) / resampled(before) - 1 for _ in range(RESAMPLES)]
    return with_interval(average(after) / average(before) - 1, values)


def median_of(values: Sequence[float]) -> Estimate:
    return bootstrap(values, median)


def ratio_of_medians(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    def ratio(pairs: Sequence[tuple[float, float]]) -> float:
        divisor = median(b for _, b in pairs)
        # A peer that seems to add nothing is noise, and must not pass for a low ratio.
        return median(a for a, _ in pairs) / divisor if divisor > 0 else math.inf

    return bootstrap(list(zip(ours, theirs, strict=True)), ratio)
