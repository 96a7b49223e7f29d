"""No everyday statement about calls may read a whole table, whatever the statistics say."""

import json
import uuid

import psycopg

from tests.support import sql

FILL = """
INSERT INTO andon.calls (id, name, scopes, executor, job, started_at, ended_at, outcome)
SELECT gen_random_uuid(), 'x', '{other}', '', 100 + n, now() - interval '2 h', now(), 'finished'
FROM generate_series(1, 5000) AS n;
INSERT INTO andon.budgets SELECT 'other:' || n, 'usd', 'day', 1 FROM generate_series(1, 5000) AS n;
INSERT INTO andon.accounts
SELECT andon._account_key(scope, meter, per, ''), 1, scope, meter, per, NULL, now(), 1, 0, 0, 0, 0,
       NULL, 'infinity' FROM andon.budgets WHERE scope LIKE 'other:%';
INSERT INTO andon.budget_warnings
SELECT key, 1, 80, now(), now(), true, true, false FROM andon.accounts WHERE scope LIKE 'other:%';
INSERT INTO andon.usage
SELECT 'other:' || n, span, date_bin(span, now(), 'epoch'), 'tool', 'x', 1, 0, 0, 0, 0, 0, 0, 0
FROM generate_series(1, 5000) AS n, unnest('{1 minute,1 hour,24 hours}'::interval[]) AS span;
INSERT INTO andon.prices SELECT 'other ' || n, 1, 1, 1 FROM generate_series(1, 5000) AS n
"""
READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid))::bigint FROM pg_class
          WHERE relnamespace = 'andon'::regnamespace"""


def life():
    id = uuid.uuid4()
    start = {"id": str(id), "kind": "model", "name": "m", "epoch": 0, "executor": "", "job": 1}
    start |= {"scopes": ["all", "tenant:a", "model:m"], "names": ["model:m"], "hold": 1}
    start |= {"price_names": ["m"]}
    end = {"id": str(id), "event": "finished", "cost": 9, "price_names": ["m"]}
    end["step"] = {"job": 1, "attempt": 1, "name": "m", "kind": "reply", "result": "1"}
    return [
        "set_budget('tenant:*', usd => 10, failures => 5, per => 'run')",
        "set_budget('all', calls => 100)",
        f"begin_calls('{json.dumps([start])}')",
        f"renew_calls('{{{id}}}', true, true)",
        f"end_calls('{json.dumps([end])}')",
        f"replace_call('{id}')",
        "close_vanished_calls()",
        "take_budget_warnings(true)",
        "stop_spent_scopes(false)",
        "wake_parked_jobs()",
        "spent_budgets()",
        "read_budgets('{all,tenant:a,other:7}')",
        "read_usage('other:7', now() - interval '1 day', 'model')",
        "read_usage('other:7', now() - interval '1 minute')",
        "sum_usage()",
        "read_calls(1)",
        "read_job_usage(1)",
    ]


def rows_read(conn):
    read = {}
    with conn.transaction(force_rollback=True):
        for call in life():
            before = conn.execute(READ).fetchone()[0]
            conn.execute(f"SELECT andon.{call}")
            read[call] = conn.execute(READ).fetchone()[0] - before
    return read


def test_plans_made_for_empty_tables_and_for_full_ones_read_few_rows(url):
    sql(url, "SELECT andon.set_limit('model:*', 100, 100, '1 minute')")
    sql(url, "VACUUM ANALYZE")
    with psycopg.connect(url, autocommit=True) as early:
        for _ in range(7):
            rows_read(early)
        sql(url, FILL)
        assert [call for call, rows in rows_read(early).items() if rows > 500] == []
    for statistics in ("SELECT 'stale'", "ANALYZE"):
        sql(url, statistics)
        with psycopg.connect(url, autocommit=True) as late:
            assert [call for call, rows in rows_read(late).items() if rows > 500] == []
