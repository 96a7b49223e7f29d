"""Connections, drivers, migrations and the embedded server."""
