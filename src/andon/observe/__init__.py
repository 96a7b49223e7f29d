"""Logs, alerts, metrics and traces."""
