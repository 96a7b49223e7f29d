"""The supervisor, its runners and their process trees."""
