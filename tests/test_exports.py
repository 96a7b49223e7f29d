import inspect
import subprocess
import sys

import andon
from andon import errors


def test_all_is_sorted_and_complete():
    assert andon.__all__ == sorted(set(andon.__all__))
    raised = {name for name, kind in vars(errors).items() if inspect.isclass(kind)} - {"timedelta"}
    assert set(andon.__all__) == raised | andon._MODULES.keys()
    assert [getattr(andon, name).__name__ for name in andon.__all__] == andon.__all__


def test_every_blocking_method_has_an_async_twin():
    for kind in (*andon.App.__mro__, andon.Job, andon.CurrentJob):
        for name, method in vars(kind).items():
            if inspect.isgeneratorfunction(getattr(method, "__wrapped__", None)):
                twin = name[1:] if inspect.iscoroutinefunction(method) else f"a{name}"
                assert hasattr(kind, twin), name


def test_the_package_and_its_pytest_plugin_import_nothing_heavy():
    program = "import sys, andon.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"psycopg", "msgspec", "uvloop", "andon.app"} & set(loaded)
