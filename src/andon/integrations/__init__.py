"""Adapters that put agent frameworks under the stop."""
