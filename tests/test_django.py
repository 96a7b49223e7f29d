"""Django's settings are global, so the project runs in processes of its own."""

from pathlib import Path

import pytest

SITE = Path(__file__).with_name("django_site")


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
