"""The board in headless Chromium, with a real worker."""

import re
import shutil
import signal

import pytest

from andon.stop import commands
from tests.web.tls_proxy import tls_proxy

playwright = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed")
expect = playwright.expect
expect.set_options(timeout=20_000)

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
PHONE = {"width": 375, "height": 740}
MARKUP = '<img src=x onerror="alert(1)"></pre><b id="injected">'


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not on the PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=OFFLINE)
        yield browser
        browser.close()


@pytest.fixture
def page(browser, board):
    """Signed in. It fails the test on a script error, a broken policy or a foreign request."""
    page, faults = browser.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda sent: sent.url.startswith(board.url) or faults.append(sent.url))
    page.goto(board.link)
    yield page
    page.close()
    assert not faults


def headline(page):
    return page.get_by_role("heading", level=1)


def press(page, text):
    """Reach a link or a button with Tab alone, and press Enter."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent.trim()") == text:
            with page.expect_navigation():
                return page.keyboard.press("Enter")
    raise AssertionError(f"Tab never reached {text!r}")


def test_a_night_s_incident_by_keyboard(page, board, start_worker, app, sql, url, until):
    expect(headline(page)).to_have_text("No executor is running")
    assert "token" not in page.url
    tasks = start_worker("--name", "night-1", "--scope", "zone:eu-1").module
    expect(headline(page)).to_have_text("All is well")
    tile = page.locator(".zone", has_text="eu-1").locator("li", has_text="night-1")
    expect(tile).to_contain_text("idle")

    sql(url, "ALTER TABLE andon.jobs ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    expect(tile).to_contain_text("blind")
    expect(page.locator(".banner.bad")).to_be_visible()
    expect(page.locator(".problem").first).to_contain_text("row-level security applies")
    sql(url, page.locator(".problem pre").first.inner_text())
    expect(headline(page)).to_have_text("All is well")

    running = tasks.browse.enqueue(site="shop.example")
    until(lambda: sql(url, "SELECT 1 FROM andon.calls WHERE action IS NOT NULL"))
    later = tasks.browse.using(delay="1h").enqueue()
    press(page, "Stop…")
    press(page, "agent:aria")
    expect(page.locator(".stats")).to_contain_text(re.compile(r"1\s*running"))
    expect(page.get_by_label("Reason")).to_be_focused()
    page.keyboard.type("looping\n")
    expect(headline(page)).to_have_text("Quiet: agent:aria has stopped")
    expect(page.locator(".timeline")).to_contain_text("night-1 has none of the work left")
    expect(page.locator("li", has_text="shop.example")).to_contain_text("interrupted")
    until(lambda: running.state == "stopped")

    press(page, "Resume…")
    expect(page.locator(".stats")).to_contain_text(
        re.compile(r"1\s*job will run when due.*1\s*interrupted job\b", re.S)
    )
    page.get_by_label("Also run").press("Space")
    press(page, "Resume agent:aria")
    expect(headline(page)).to_contain_text("Lifted")
    until(lambda: running.state == "running")
    assert later.state == "queued"
    assert [entry.reason for entry in app.database.run(commands.log(None, 5))] == ["", "looping"]

    refund = tasks.refund.enqueue(amount=40)
    press(page, "Approvals")
    expect(page.locator(".details")).to_contain_text('"amount": 40')
    # Enter in the reason's field is no answer.
    page.get_by_label("Reason").press_sequentially("checked\n")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    press(page, "Approve")
    expect(headline(page)).to_contain_text("is done")
    assert refund.result(1) is True
    assert refund.approvals[0].reason == "checked"


def test_a_receipt_fills_in_and_a_lost_board_says_so(page, board, app):
    page.set_viewport_size(PHONE)
    with app.guard("agent:aria"):
        page.goto(f"{board.url}/stop?scope=agent:aria")
        page.get_by_label("Reason").fill("looping")
        page.get_by_role("button", name="Stop agent:aria").click()
        expect(headline(page)).to_contain_text("Sealed")
        expect(page.locator(".timeline")).to_contain_text("is ending its work")
    expect(headline(page)).to_contain_text("Quiet")
    app.resume("agent:aria", 1)

    page.goto(board.url)
    icon, lost = page.locator(".banner .icon"), page.get_by_role("alert")
    expect(headline(page)).to_have_text("All is well")
    green = icon.evaluate("icon => getComputedStyle(icon).backgroundColor")
    board.process.signal(signal.SIGSTOP)
    expect(lost).to_contain_text("not live")
    expect(icon).not_to_have_css("background-color", green)
    board.process.signal(signal.SIGCONT)
    expect(lost).to_be_hidden()
    expect(icon).to_have_css("background-color", green)


def test_users_text_stays_text_and_fits_a_phone(page, board, start_worker, app, until):
    tasks = start_worker("--name", MARKUP, "--scope", f"zone:{MARKUP}").module
    scope = f"tenant:{MARKUP}\u200d&" + "x" * 100
    job = tasks.fail.using(scopes=[scope]).enqueue(message=f"{MARKUP}\0\ud800\u202e" + "y" * 500)
    until(lambda: job.state == "failed")
    page.set_viewport_size(PHONE)

    def check():
        assert page.locator("#injected, img").count() == 0
        assert "<img src=x" in page.locator("main").inner_text()
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], page.url

    page.goto(f"{board.url}/stop")
    page.get_by_label("Scope").fill(scope)
    page.get_by_role("button", name="Continue").click()
    page.get_by_label("Reason").fill(MARKUP)
    check()
    page.get_by_label("Reason").press("Enter")
    expect(headline(page)).to_contain_text("Quiet")
    assert app.status().stops[0].scope == scope
    app.budget(scope, usd=1, per="day")
    app.limit(scope, concurrency=5)
    pages = ["/", "/stop", "/stops/1", "/stops/1/resume", "/log", "/budgets", "/limits", "/jobs"]
    for path in [*pages, "/jobs/all?action=retry", f"/runs/{job.id}", f"/jobs/{job.id}"]:
        page.goto(board.url + path)
        check()
    assert "\\u202e" in page.locator("#why").inner_text()

    page.get_by_role("button", name="Retry").click()
    expect(page.locator("#why")).to_contain_text("was stopped by")
    page.get_by_text("Cancel…").click()
    # A refresh leaves open what a person has opened.
    app.stop("all", timeout=0)
    expect(page.locator("#why")).to_contain_text("1 more stop")
    page.get_by_role("button", name="Cancel it").click()
    expect(headline(page)).to_contain_text("was cancelled")


def centre(button):
    expect(button).to_be_enabled()
    box = button.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_click_answers_only_the_request_that_it_was_aimed_at(
    page, board, start_worker, app, until
):
    tasks = start_worker().module
    job, approve = tasks.pay_twice.enqueue(), page.get_by_role("button", name="Approve")
    until(lambda: job.state == "waiting")
    page.goto(f"{board.url}/jobs/{job.id}")
    aim = centre(approve)
    app.approve(job, who="bob")
    first, second = page.locator(".request").nth(0), page.locator(".request").nth(1)
    expect(second.get_by_text("This is a new request")).to_be_visible()
    expect(first).to_contain_text(re.compile(r'"amount": 10\b.*Approved by bob at 20', re.S))
    expect(approve).to_have_count(0)
    page.mouse.click(*aim)
    second.get_by_role("button", name="I have read it").click()
    page.get_by_role("button", name="Deny").dblclick()
    expect(second).to_contain_text("Denied by")
    assert job.result(20) == [True, False]

    # In the list, the next request does not move up under the pointer.
    jobs = []
    for amount in (10, 9000):
        jobs.append(tasks.refund.enqueue(amount=amount))
        until(lambda: jobs[-1].state == "waiting")
    page.goto(f"{board.url}/approvals")
    aims = centre(approve.nth(0)), centre(approve.nth(1))
    app.approve(jobs[0])
    expect(first.get_by_text("no longer pending")).to_be_visible()
    assert centre(approve) == aims[1]
    assert page.evaluate("([x, y]) => document.elementFromPoint(x, y).tagName", aims[0]) != "BUTTON"


def test_behind_tls_every_page_is_live_or_says_that_it_is_not(
    browser, board, app, sql, url, tmp_path
):
    sql(url, "SELECT andon.cancel(andon.enqueue('report')), andon.stop('all')")
    context = browser.new_context(ignore_https_errors=True)
    page = context.new_page()
    with tls_proxy(board.url, tmp_path) as address:
        page.goto(f"{address}/stop?scope=task:report")
        page.get_by_label("Token").fill(board.token())
        page.get_by_role("button", name="Sign in").click()
        assert [cookie["secure"] for cookie in context.cookies()] == [True]
        page.get_by_label("Reason").fill("typed early")
        app.stop("task:report", who="bob", timeout=0)
        expect(page.locator("main")).to_contain_text("bob already stopped it")
        page.get_by_role("button", name="Stop task:report").click()
        expect(page.locator(".facts")).to_contain_text("typed early")

        for path in ("/stop", "/stops/1/resume", "/jobs/1", "/approvals", "/jobs"):
            page.goto(address + path)
            assert page.locator("main[data-every]").count() == 1, path
        app.retry(1)
        expect(page.locator(".badge")).to_have_text("queued")
        board.process.signal(signal.SIGKILL)
        expect(page.get_by_role("alert")).to_contain_text(re.compile("not live.*502", re.S))
    context.close()
