"""Follows the links for the watch: when they have changed enough for a new check, and what to tell it."""

import polars as pl

from fabricscope.analytics.capacity.outlook import LinkNews

WHOLE = pl.DataFrame(schema={"device": pl.String, "port": pl.String, "gbps": pl.Float64})
"""The links that are down or slow, each with the Gb/s that it runs at, on a fabric that has none."""

# A switch's links are heard of over a whole poll, so changes get up to this many intervals to settle.
_MOST_SETTLING = 3


class LinkChanges:
    def __init__(self, interval_s: float, cabling: int | None) -> None:
        """`cabling` is the version of the `links` table."""
        self._interval_s, self._cabling = interval_s, cabling
        self._broken = self._told = WHOLE
        self._first_s: float | None = None
        self._last_s = 0.0
        """When the first and the last change came that no check has been told of."""

    @property
    def untold(self) -> bool:
        """Whether there are changes that no check has been told of."""
        return self._first_s is not None

    def follow(self, broken: pl.DataFrame, cabling: int | None, now_s: float) -> None:
        if cabling != self._cabling or not broken.equals(self._broken):
            self._broken, self._cabling, self._last_s = broken, cabling, now_s
            self._first_s = now_s if self._first_s is None else self._first_s

    def have_settled(self, now_s: float) -> bool:
        if self._first_s is None:
            return True
        return now_s >= min(self._last_s + self._interval_s, self._first_s + _MOST_SETTLING * self._interval_s)

    def take_news(self) -> list[LinkNews]:
        """The broken links, and those that have come up since the last time."""
        mended = self._told.filter(gbps=0).drop("gbps").join(self._broken, ["device", "port"], "anti")
        self._told, self._first_s = self._broken, None
        return pl.concat([self._broken, mended], how="diagonal").rows()
