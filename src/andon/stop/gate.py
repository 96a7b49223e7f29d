"""The gate: what an executor may do, given the grants that it has received.

It is pure. It does no I/O and is given its clock, so a simulator can drive it.
"""

from collections.abc import Callable, Iterable, Sequence

import msgspec

from andon.errors import LeaseExpired, Stopped

# Where the gate's two numbers stand in its page.
DEADLINE, EPOCH = 0, 1

# Two machines' clocks are taken to differ in rate by less than this.
DRIFT = 0.01
MARGIN = 0.02


class Stop(msgspec.Struct, frozen=True):
    epoch: int
    id: str
    scope: str
    lifted: bool = False


class Grant(msgspec.Struct, frozen=True):
    """The database's whole state, as of one epoch."""

    installation: str
    epoch: int
    head: str
    # Those in force, and all since the epoch that was asked about. None if that is this epoch.
    stops: list[Stop] | None
    # The database has no trace of the epoch that was asked about.
    diverged: bool = False


class View(msgspec.Struct, frozen=True):
    """What a gate knows at one epoch. It is replaced, never changed, so it needs no lock."""

    installation: str = ""
    epoch: int = -1
    head: str | None = None
    in_force: tuple[Stop, ...] = ()
    # For each scope under a stop, the epoch of that stop.
    stopped: dict[str, int] = {}
    # For each scope that was ever stopped: the epoch at which this gate heard, and the stop's.
    revoked: dict[str, tuple[int, int]] = {}

    def refusal(self, scopes: Iterable[str], since: int) -> Stopped | None:
        """Why work with these scopes, begun at epoch `since`, may not act."""
        for scope in scopes:
            if (last := self.revoked.get(scope)) and (last[0] > since or scope in self.stopped):
                epoch = self.stopped.get(scope, last[1])
                return Stopped(f'"{scope}" was stopped at epoch {epoch}', scope, epoch)
        return None


class Gate:
    """What a permit checks itself against.

    A check reads the clock, then the deadline, then the epoch. A new grant is written in the
    opposite order, so whoever sees the longer deadline also sees the stops that came with it.
    """

    clock: Callable[[], float]
    page: Sequence[float]

    def view(self) -> View:
        """At least as new as the epoch in the page."""
        raise NotImplementedError

    @property
    def granted(self) -> bool:
        return self.clock() < self.page[DEADLINE]

    def lapsed(self) -> None:
        """Called by a check that found no grant. It returns only if there is one by now."""
        if not self.granted:
            raise LeaseExpired("the grant has expired, so a stop may have gone unheard")


class LeasedGate(Gate):
    """The gate of the process that receives the grants. One thread at a time may change it."""

    page: list[float]

    def __init__(self, lease: float, clock: Callable[[], float]) -> None:
        self.lease = lease
        self.clock = clock
        self.page = [float("-inf"), -1]
        self._view = View()

    def view(self) -> View:
        return self._view

    def apply(self, grant: Grant, sent_at: float | None) -> list[Stop]:
        """Take in a reply, and return the stops that are news.

        `sent_at` is when the renewal was sent. It is None for a mere read, which extends nothing.
        """
        view, news = self._view, []
        if grant.diverged or grant.epoch < view.epoch:
            return []
        if grant.epoch > view.epoch and grant.stops is not None:
            # A recovered stop keeps its id, but has a new epoch and a new receipt to answer.
            known = {(stop.id, stop.epoch) for stop in view.in_force}
            # A lifted stop that is listed was made and lifted unheard. It revokes all the same.
            news = [stop for stop in grant.stops if (stop.id, stop.epoch) not in known]
            in_force = tuple(stop for stop in grant.stops if not stop.lifted)
            self._view = View(
                grant.installation,
                grant.epoch,
                grant.head,
                in_force,
                {stop.scope: stop.epoch for stop in in_force},
                view.revoked | {stop.scope: (grant.epoch, stop.epoch) for stop in news},
            )
            self.page[EPOCH] = grant.epoch
        if sent_at is not None and grant.head == self._view.head:
            # From before the request: a slow reply must shorten the lease, never lengthen it.
            deadline = sent_at + self.lease * (1 - DRIFT) - MARGIN
            self.page[DEADLINE] = max(self.page[DEADLINE], deadline)
        return news

    def close(self) -> None:
        """No check passes until the next grant."""
        self.page[DEADLINE] = float("-inf")
