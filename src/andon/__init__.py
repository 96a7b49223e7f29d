"""Andon."""
