"""A model of the stop's SQL, function for function, that can restart and go back in time."""

import hashlib
import json
import pickle
import uuid
from dataclasses import dataclass, field
from datetime import UTC, datetime

from andon.errors import DatabaseError, NotFound

INSTALLATION = "installation"


def entry_id(head, epoch, id, scope):
    return str(uuid.UUID(hashlib.sha256(f"{head} {epoch} {id} {scope}".encode()).hexdigest()[:32]))


@dataclass
class Tables:
    epoch: int = 0
    head: str = INSTALLATION
    log: dict = field(default_factory=lambda: {0: (INSTALLATION, float("-inf"))})
    continued: dict = field(default_factory=dict)
    stops: dict = field(default_factory=dict)
    executors: dict = field(default_factory=dict)
    outcomes: dict = field(default_factory=dict)
    settled: int = 0


class Database:
    def __init__(self, wall_clock, longest_lease, on_acknowledged):
        self.tables = Tables()
        self.incarnation = 0
        self._wall_clock = wall_clock
        self._longest_lease = longest_lease
        self._on_acknowledged = on_acknowledged
        self._ids = 0

    def dump(self):
        return pickle.dumps(self.tables)

    def restart(self, dump=None):
        self.incarnation += 1
        if dump:
            self.tables = pickle.loads(dump)

    def _now(self):
        return datetime.fromtimestamp(1e9 + self._wall_clock(), UTC).isoformat()

    def _new_id(self):
        self._ids += 1
        return f"id{self._ids}"

    def _append(self, above=0, new_stop=None):
        tables = self.tables
        tables.epoch = max(tables.epoch, above) + 1
        if new_stop:
            tables.head = entry_id(tables.head, tables.epoch, *new_stop)
        else:
            tables.head = self._new_id()
        tables.log[tables.epoch] = (tables.head, self._wall_clock())
        return tables.epoch

    def _in_log(self, epoch, entry):
        return epoch in self.tables.log and self.tables.log[epoch][0] == entry

    def stop(self, scope, id=None, above=0):
        new_stop = None if id else (id := self._new_id(), scope)
        epoch = self._append(above, new_stop)
        stop = {"epoch": epoch, "id": id, "scope": scope, "lifted": False}
        self.tables.stops[epoch] = stop | {"stages": {}}
        self.tables.outcomes[epoch] = {}
        return stop

    def resume(self, epoch):
        self._append()
        self.tables.stops[epoch]["lifted"] = True

    def announcement(self):
        stop = self.tables.stops.get(self.tables.epoch)
        listed = stop and {key: stop[key] for key in ("epoch", "id", "scope")}
        return {"head": self.tables.head, "stop": listed}

    def recover(self, memory, who):
        memory, tables, found = json.loads(memory), self.tables, []
        if self._in_log(memory["epoch"], memory["head"]):
            return {"epoch": 0, "stops": []}
        if memory["head"] not in tables.continued:
            known = {stop["id"] for stop in tables.stops.values()}
            found = [
                self.stop(lost["scope"], lost["id"], memory["epoch"])
                for lost in memory["stops"]
                if lost["id"] not in known
            ]
            tables.continued[memory["head"]] = self._append(memory["epoch"])
        return {"epoch": tables.continued[memory["head"]], "stops": found}

    def _register(self, report):
        since = self.tables.epoch
        if report["epoch"] is not None:
            born = self._wall_clock() - report["age"]
            before = max(epoch for epoch, (_, at) in self.tables.log.items() if at < born)
            since = min(report["epoch"], before)
        row = report["identity"] | {"serial": 0, "acknowledged": since, "cleared": since}
        self.tables.executors[row["id"]] = row
        return row

    def record_renewal(self, report):
        row = self.tables.executors.get(report["identity"]["id"]) or self._register(report)
        if row["serial"] >= report["serial"]:
            raise DatabaseError("this renewal was overtaken by a later one")
        heard = report["epoch"]
        if heard is not None and heard > row["cleared"] and self._in_log(heard, report["head"]):
            work = {each["epoch"]: each["work"] for each in report["progress"] if each["work"]}
            for epoch, stop in self.tables.stops.items():
                if row["cleared"] < epoch <= heard:
                    self._acknowledge(row, stop, work.get(epoch, []))
                    self._on_acknowledged(row["id"], stop)
            row["acknowledged"] = max(row["acknowledged"], heard)
            row["cleared"] = max(row["cleared"], min([heard, *(epoch - 1 for epoch in work)]))
        row.update(serial=report["serial"], lapsed=False)

    def _acknowledge(self, row, stop, work):
        outcomes = self.tables.outcomes[stop["epoch"]]
        if not outcomes.get(row["id"], {}).get("stopped_at"):
            now = self._now()
            ended = None if work else now
            outcomes[row["id"]] = {"acknowledged_at": now, "stopped_at": ended, "work": work}

    def report_stopped(self, executor, epoch, entry):
        row = self.tables.executors.get(executor)
        if not (row and self._in_log(epoch, entry)) or executor in self.tables.outcomes[epoch]:
            return False
        self._acknowledge(row, stop := self.tables.stops[epoch], [])
        self._on_acknowledged(executor, stop)
        return True

    def sign_off(self, executor):
        if row := self.tables.executors.pop(executor, None):
            for epoch, stop in self.tables.stops.items():
                if epoch > row["cleared"]:
                    self._acknowledge(row, stop, [])

    def read_grant(self, executor, heard, entry):
        tables, since, diverged, listed = self.tables, heard, False, None
        if tables.head != entry:
            if heard is None or not self._in_log(heard, entry):
                since = tables.executors.get(executor, {}).get("acknowledged")
                diverged = since is None or (heard is not None and entry not in tables.continued)
            listed = [
                stop
                for epoch, stop in tables.stops.items()
                if not stop["lifted"] or (since is not None and epoch > since)
            ]
        grant = {"installation": INSTALLATION, "epoch": tables.epoch, "head": tables.head}
        return grant | {"stops": listed, "diverged": diverged}

    def read_receipt(self, epoch):
        tables, now = self.tables, self._now()
        if not (stop := tables.stops.get(epoch)):
            raise NotFound(f"there is no stop at epoch {epoch}")
        outcomes, sealed = tables.outcomes[epoch], "sealed_at" in stop["stages"]
        owing = {id: row for id, row in tables.executors.items() if row["cleared"] < epoch}
        listed = [
            {"id": id, "name": id, "host": "", "pid": 0, "serial": str(row.get("serial", 0))}
            | {"lease": row.get("lease", 60), "lapsed": row.get("lapsed", False)}
            | outcomes.get(id, {})
            for id in (outcomes if sealed else outcomes | owing)
            for row in [owing.get(id, {})]
        ]
        facts = {"epoch": epoch, "id": stop["id"], "scope": stop["scope"], "who": "", "reason": ""}
        facts |= {"now": now, "recorded_at": now, "executors": listed, "known": True}
        facts["incarnation"] = str(self.incarnation)
        if not sealed and tables.settled != self.incarnation:
            serial = str(self.incarnation)
            facts["unsettled"] = {"id": "database", "serial": serial, "lease": self._longest_lease}
        return facts | stop["stages"] | {"lifted_at": now if stop["lifted"] else None}

    def awaited(self, epoch):
        outcomes = self.tables.outcomes.get(epoch, {})
        for id, row in self.tables.executors.items():
            if row["cleared"] < epoch and not row.get("lapsed") and id not in outcomes:
                return 2
        return int(any(each.get("work") for each in outcomes.values()))

    def mark_expired(self, leases):
        for lease in json.loads(leases):
            if lease["id"] == "database" and lease["serial"] == str(self.incarnation):
                self.tables.settled = self.incarnation
            elif str(self.tables.executors.get(lease["id"], {}).get("serial")) == lease["serial"]:
                self.tables.executors[lease["id"]]["lapsed"] = True

    def note_receipt(self, epoch, stop_id, stages, expired):
        if (stop := self.tables.stops.get(epoch)) and stop["id"] == stop_id:
            stop["stages"] = json.loads(stages) | stop["stages"]
            for id in expired or ():
                if id in self.tables.executors:
                    self.tables.outcomes[epoch].setdefault(id, {"expired_at": self._now()})
