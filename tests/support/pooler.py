import os
import shutil
import signal
import tempfile
from pathlib import Path

from andon.dev.embedded import process
from andon.dev.fault_proxy import with_port
from tests.support.waiting import until

PROGRAM = shutil.which("pgbouncer", path=f"{os.environ.get('PATH', '')}:/usr/sbin")

SETTINGS = """\
[databases]
* = host=127.0.0.1 port={target}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
pool_mode = transaction
; Consecutive transactions get different backends where there are several, which exposes state.
server_round_robin = 1
default_pool_size = {size}
max_client_conn = 500
; By default it turns clients away for 15 s after a restart, and `andon run` waits 10 s to start.
server_login_retry = 1
auth_type = scram-sha-256
auth_file = {home}/users
auth_user = postgres
ignore_startup_parameters = extra_float_digits
"""


class PgBouncer:
    """A transaction-mode pooler in front of a server, for any of its roles and databases."""

    def __init__(self, server, pool_size=10):
        self.port = process.free_port()
        self._directory = directory = Path(tempfile.mkdtemp(prefix="andon-pgbouncer-"))
        self.log = directory / "log"
        (directory / "users").write_text(f'"postgres" "{server.password}"\n')
        with process.reachable(directory) as (home, descriptors):
            (directory / "ini").write_text(
                SETTINGS.format(target=server.port, port=self.port, size=pool_size, home=home)
            )
            for path in (*directory.iterdir(), directory):
                process.give_to_server(path)
            self._process = process.ServerProcess(
                [PROGRAM, f"{home}/ini"], self.log, inherit=descriptors, scratch=directory
            )
        until(lambda: "process up" in self.log.read_text(), message=self.log.read_text)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.end(signal.SIGKILL)
        shutil.rmtree(self._directory)

    def url(self, url):
        return with_port(url, self.port)
