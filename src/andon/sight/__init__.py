"""Sight: can this connection see and claim every row?"""
