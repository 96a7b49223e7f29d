import inspect
import time


def until(condition, timeout=20, message=None):
    """Poll until `condition()` is truthy, and return that value. `message` may be a function."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    pause = 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            said = message() if callable(message) else message
            raise AssertionError(f"still {value!r} after {timeout} s: {said or _source(condition)}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return value


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
