"""Django's settings are global, so the project runs in processes of its own."""

import re
from pathlib import Path

import django
import pytest

import andon

SITE = Path(__file__).with_name("django_site")
TASKS = "django.tasks" if django.VERSION >= (6,) else "django_tasks"


@pytest.fixture
def start(url, spawn):
    # Andon's database comes from Django's settings alone.
    env = {"DJANGO_SETTINGS_MODULE": "settings", "SHOP_DATABASE": url}
    return lambda *argv: spawn(*argv, env=env, cwd=SITE)


def test_a_projects_tasks_are_enqueued_in_its_transactions_and_run_by_a_worker(start):
    start("andon", "worker", "site_worker", "--concurrency", 1)
    scenario = start("python", "scenario.py")
    assert scenario.wait(90) == 0
    assert "all well" in scenario.output


def test_the_docs_settings_and_worker_run_a_task_that_is_enqueued_by_name(url, spawn, tmp_path):
    page = (SITE.parents[1] / "docs" / "django.md").read_text()
    settings, worker = re.findall(r"(?ms)^```python\n(.*?)^```", page)
    files = {
        "mysite/settings.py": (SITE / "settings.py").read_text() + settings,
        "mysite/worker.py": worker,
        "shop/tasks.py": f"from {TASKS} import task\n@task\ndef confirm(order): return order",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    spawn("andon", "worker", "mysite.worker:app", env={"SHOP_DATABASE": url}, cwd=tmp_path)
    with andon.App(url) as app:
        job = app.enqueue("shop.tasks.confirm", {"args": [], "kwargs": {"order": 7}})
        assert job.result(60) == 7


def test_bad_settings_are_named(start):
    program = """
import settings, django
django.setup()
from django.conf import settings
from andon.integrations.django import AndonBackend, get_app

try:
    AndonBackend("default", {"OPTIONS": {"retrys": 1}})
except Exception as error:
    print(error)
settings.TASKS["default"]["OPTIONS"]["tasks"]["shop.tasks.gone"] = {}
get_app()
"""
    process = start("python", "-c", program)
    assert process.wait(60) == 1
    assert "has the option 'retrys'" in process.output
    assert "'shop.tasks.gone', which is no task" in process.output
