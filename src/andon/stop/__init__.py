"""The stop: epochs, grants, permits and receipts."""
