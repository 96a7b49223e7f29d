"""What the tests of the stop share."""

import contextlib
import textwrap
import threading

import pytest

import andon
from tests.support import sql, until

# Long enough to outlast the stalls of a busy machine, where no test waits for it to run out.
LONG_LEASE = 30
SHORT_LEASE = 1


@pytest.fixture
def make_app():
    with contextlib.ExitStack() as cleanup:

        def make_app(url, lease=LONG_LEASE, **options):
            return cleanup.enter_context(andon.App(url, lease=lease, **options))

        yield make_app


@pytest.fixture
def app(make_app, url):
    """An executor, once it has entered a guard."""
    return make_app(url, name="agent")


@pytest.fixture
def operator(make_app, url):
    return make_app(url)


def use(app, *scopes):
    with app.guard(*scopes) as permit:
        return permit


def refusal(permit):
    try:
        permit.check()
    except andon.Stopped as error:
        return error
    return None


def outcomes(receipt):
    return {each.name: each.outcome for each in receipt.executors}


def reaches(operator, epoch, state):
    """The receipt, once it is in that state."""

    def look():
        seen.append(operator.receipt(epoch, timeout=0))
        return seen[-1].state == state

    seen = []
    until(look, message=lambda: seen[-1])
    return seen[-1]


def executors(url):
    return sql(url, "SELECT name FROM andon.executors ORDER BY name")


@contextlib.contextmanager
def held(app, *scopes, **options):
    """A block that stays open on another thread, and ignores any stop."""
    permits, release = [], threading.Event()

    def hold():
        with app.guard(*scopes, **options) as permit:
            permits.append(permit)
            release.wait()

    thread = threading.Thread(target=hold)
    thread.start()
    try:
        yield until(lambda: permits)[0]
    finally:
        release.set()
        thread.join()


def program(spawn, url, source, lease=LONG_LEASE, **env):
    """Run Python that has an `app`."""
    head = f"import os, sys, time, andon\napp = andon.App(lease={lease})\n"
    code = head + textwrap.dedent(source)
    return spawn("python", "-c", code, env={"ANDON_DATABASE_URL": url, **env})
