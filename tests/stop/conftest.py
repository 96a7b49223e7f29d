from tests.stop.helpers import app, make_app, operator  # noqa: F401
