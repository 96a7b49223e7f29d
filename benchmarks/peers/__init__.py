"""Each system under test: how to install it, fill it, run its worker, and read its record."""
