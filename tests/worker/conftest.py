from tests.worker.helpers import pulses, start  # noqa: F401
