"""The tensors whose statistics stand out, by themselves or beside the same tensor in other layers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from statistics import median

from tensorsmith.base.text import figure
from tensorsmith.commands.numbering import kind_of
from tensorsmith.streaming.statistics import Summary

_TIMES_ITS_KIND = 10
_TIMES_ITS_RMS = 100  # a normal distribution stays under 7
_LEAST_OF_A_KIND = 3  # for a median that one outlier can't move


def _rms(summary: Summary) -> float:
    return math.hypot(summary.mean, summary.std)


def _remarks(summary: Summary, usual_largest: float, usual_rms: float) -> Iterator[str]:
    """The most telling first. A usual figure is 0 where there is none."""
    largest, rms = summary.max_abs, _rms(summary)
    if summary.nans or summary.infinities:
        yield "it has NaN" if summary.nans else "it has infinity"
    if usual_rms and not largest:
        yield "all zeros, unlike its kind"
    if usual_rms and not 1 / _TIMES_ITS_KIND <= rms / usual_rms <= _TIMES_ITS_KIND:
        yield f"its RMS is {figure(rms / usual_rms)} times its kind's"
    if usual_largest and largest > _TIMES_ITS_KIND * usual_largest:
        yield f"its largest value is {figure(largest / usual_largest)} times its kind's"
    if rms and largest > _TIMES_ITS_RMS * rms:
        yield f"its largest value is {figure(largest / rms)} times its RMS"


def outliers(summaries: Mapping[str, Summary]) -> dict[str, str]:
    """A remark for each. Tensors are of a kind if their names differ only in numbers."""
    kinds: dict[str, list[str]] = {}
    for name in summaries:
        kinds.setdefault(kind_of(name), []).append(name)
    found: dict[str, str] = {}
    for names in kinds.values():
        peers = [summaries[name] for name in names] if len(names) >= _LEAST_OF_A_KIND else [Summary()]
        usual = median(peer.max_abs for peer in peers), median(map(_rms, peers))
        found |= {name: remark for name in names if (remark := next(_remarks(summaries[name], *usual), None))}
    return found
