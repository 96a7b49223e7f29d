"""Follows receipts in the background, as proving that a lease expired outlasts a request."""

import asyncio
import contextlib

import msgspec

from andon.app import App
from andon.errors import AndonError, Unreachable
from andon.stop.receipt import Receipt, ReceiptState

# Above the longest lease.
WATCH_SECONDS = 90.0
FIRST_LOOK_SECONDS = 3.0
REMEMBERED = 100


class Observation:
    """One run of `app.areceipt`, and the latest that it has found."""

    def __init__(self, app: App, epoch: int, earlier: Receipt | None) -> None:
        self.receipt: Receipt | None = None
        self.error: AndonError | None = None
        self.reported = asyncio.Event()
        self._earlier = earlier
        self.task = asyncio.create_task(self._follow(app, epoch))

    async def _follow(self, app: App, epoch: int) -> None:
        try:
            self.receipt = await app.areceipt(epoch, timeout=WATCH_SECONDS, on_change=self._note)
        except AndonError as error:
            self.error = error
        finally:
            self.reported.set()

    def _note(self, receipt: Receipt) -> None:
        # A final one does not yet say whether anything carries the scope: a typo would look quiet.
        # So it is shown only if that takes too long to learn, and then as unknown.
        if receipt.final:
            self.receipt = self.receipt or msgspec.structs.replace(receipt, known=False)
            return
        # A viewer's role cannot store what it established, so each observation begins anew.
        earlier = self._earlier
        if earlier and earlier.recorded_at == receipt.recorded_at:
            receipt = earlier if receipt.state is ReceiptState.RECORDED else receipt
        self.receipt = receipt
        self.reported.set()


class Observers:
    """Keeps one observation of each stop, which all requests for its receipt share."""

    def __init__(self, app: App) -> None:
        self._app = app
        self._observations: dict[int, Observation] = {}

    def watch(self, epoch: int) -> Observation:
        """Join the stop's observation, or begin one. A final receipt is always read afresh."""
        last = self._observations.get(epoch)
        if last and not last.task.done():
            return last
        if len(self._observations) > REMEMBERED:
            self._observations = {
                key: each for key, each in self._observations.items() if not each.task.done()
            }
        earlier = last.receipt if last and last.receipt and last.receipt.final else None
        self._observations[epoch] = Observation(self._app, epoch, earlier)
        return self._observations[epoch]

    async def receipt(self, epoch: int, wait: float = 0) -> Receipt:
        """How the stop stands, after waiting up to `wait` for it to be final."""
        observation = self.watch(epoch)
        if wait:
            await asyncio.wait([observation.task], timeout=wait)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(observation.reported.wait(), FIRST_LOOK_SECONDS)
        if observation.error or not observation.receipt:
            raise observation.error or Unreachable("the database gave no receipt in time")
        return observation.receipt
