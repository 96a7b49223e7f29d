"""URLs, durations and names, as people type them."""

from datetime import timedelta

import pytest

import andon
from andon.db.durations import seconds
from andon.db.names import SPACES, fold, lower_case
from andon.db.url import describe, resolve
from tests.support import sql

CLEAN = "postgresql://me:hunter2@db.invalid:6543/shop"


def test_urls():
    rest = CLEAN.partition("://")[2]
    for typed in [
        f" {CLEAN}\r\n",
        f"\ufeff{CLEAN}\xa0",
        f'"{CLEAN}"',
        f"'{CLEAN}'",
        f"postgres://{rest}",
        f"PostgreSQL://{rest}",
        f"postgresql+asyncpg://{rest}",
        f"postgis://{rest}",
        f"jdbc:{CLEAN}",
        f"{CLEAN}?pgbouncer=true&connection_limit=1",
    ]:
        assert resolve(typed) == CLEAN
    assert resolve(f"{CLEAN}?ssl=require&supa=base-pooler.x") == f"{CLEAN}?sslmode=require"
    keywords = "host=db.invalid port=6543 dbname=shop password='hunter2'"
    assert describe(resolve(keywords)) == describe(CLEAN) == "db.invalid:6543/shop"


@pytest.mark.parametrize(
    "typed",
    [
        "postgresql://me:hunter2@x@db.invalid/shop",
        "postgresql://me:12/hunter2@db.invalid/shop",
        "postgresql://me:hunter2%zz@db.invalid/shop",
        "postgresql://me:hunter2/shop",
        f"{CLEAN}?nonsense=1",
        f"{CLEAN}?ssl=true&x",
        "mysql://me:hunter2@db.invalid/shop",
        "me:hunter2@db.invalid/shop",
        f"DATABASE_URL={CLEAN}",
        CLEAN.encode(),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(typed):
    with pytest.raises(andon.UsageError, match="database URL") as refusal:
        resolve(typed)
    assert "hunter2" not in str(refusal.value)


def test_the_given_url_comes_first_and_there_is_no_default(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", CLEAN)
    with pytest.raises(andon.UsageError, match="no database is set"):
        resolve(None)
    monkeypatch.setenv("ANDON_DATABASE_URL", CLEAN)
    assert (resolve(None), resolve(CLEAN + "2")) == (CLEAN, CLEAN + "2")


def test_a_wrong_password_is_not_repeated(server):
    with pytest.raises(andon.SetupError, match="Check the user and password") as refusal:
        andon.App(server.url(password="hunter2")).status()
    assert "hunter2" not in str(refusal.value)


def test_durations():
    for typed in [
        5400,
        timedelta(minutes=90),
        " 5400\n",
        "5400s",
        "90 Min",
        "1.5h",
        "1h30m",
        "1 hour, 30 minutes",
        "1 hr and 30 mins",
        "PT1H30M",
        "01:30:00",
        "5400000ms",
    ]:
        assert seconds(typed) == 5400, typed
    assert seconds("1 day, 0:00:01.5") == 86401.5
    assert seconds("P1W") == seconds("7d")


def test_an_ambiguous_or_impossible_duration_is_refused():
    texts = ["", "1h30", "1:30", "1,5h", "1 month", "P1M", "-5s", "nan", "inf", "1" * 100_000 + "x"]
    for typed in [*texts, -1, True, None, 10**400, timedelta.max]:
        with pytest.raises(andon.UsageError, match="delay must be seconds"):
            seconds(typed, "delay")


def test_names_fold_the_same_in_python_and_sql(url):
    names = ["".join(map(chr, lower_case())), "E\u0301 İ ß ΟΔΟΣ", *(f"{s}A{s}" for s in SPACES)]
    folded = sql(url, "SELECT andon._fold(unnest(%s::text[]))", [names])
    assert [name for (name,) in folded] == list(map(fold, names))
