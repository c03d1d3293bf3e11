"""When an incident showed, so that its failures and its loss can be shared out between periods."""

from typing import NamedTuple

from fabricscope.model.incident import Episode, Incident


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    """Outside it."""


class _Stretch(NamedTuple):
    start_ns: int
    end_ns: int
    episodes: int = 1

    def share_in(self, span: Span) -> float:
        inside_ns = min(self.end_ns, span.end_ns) - max(self.start_ns, span.start_ns)
        return max(inside_ns, 0) / (self.end_ns - self.start_ns)


class Stretches:
    """Episodes that an incident no longer lists are taken to be spread evenly over the time that they leave."""

    def __init__(self, incident: Incident) -> None:
        episodes = incident.episodes or (Episode(start_ns=incident.start_ns, end_ns=incident.end_ns),)
        self._all = [
            _Stretch(one.start_ns, max(one.end_ns or incident.last_seen_ns, one.start_ns + 1)) for one in episodes
        ]
        self._lengths_ns = [float(one.end_ns - one.start_ns) for one in self._all]
        self.start_ns, self.end_ns = self._all[0].start_ns, max(one.end_ns for one in self._all)
        if unlisted := incident.episode_count - len(episodes):
            until_ns = self._all[1].start_ns if episodes[1:] else self.end_ns
            self._all.append(_Stretch(self.start_ns, max(until_ns, self.start_ns + 1), unlisted))
            self._lengths_ns.append(unlisted * sum(self._lengths_ns) / len(episodes))

    @property
    def spans(self) -> list[Span]:
        return [Span(one.start_ns, one.end_ns) for one in self._all]

    def share_in(self, span: Span) -> float:
        """Of all the time that it showed."""
        inside_ns = sum(length * one.share_in(span) for one, length in zip(self._all, self._lengths_ns, strict=True))
        return inside_ns / sum(self._lengths_ns)

    def begun_in(self, span: Span) -> int:
        """How many episodes began then."""
        return sum(
            span.start_ns <= one.start_ns < span.end_ns
            if one.episodes == 1
            else round(one.episodes * one.share_in(span))
            for one in self._all
        )
