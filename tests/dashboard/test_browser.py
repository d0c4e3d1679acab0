"""Each page and action, in real Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.shed import PATIENCE

MARKUP = "<img src=x onerror=document.title=42><b>bold</b>"
QUIET = ("--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync")
POOL = {
    "apiVersion": "trainshed.dev/v1alpha1",
    "kind": "ResourcePool",
    "metadata": {"name": "spare"},
    "spec": {"description": MARKUP, "nodeSelector": {"rack": "none"}},
}

expect.set_options(timeout=PATIENCE * 500)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="module")
def lab(shared_shed):
    """Vision was preempted once and now borrows; speech uses half of its share; a guest waits."""
    shed = shared_shed
    for team in ("vision", "speech"):
        shed("queue", "create", team, "--gpus", 4)
    script = f"echo rank $RANK attempt $TRAINSHED_ATTEMPT '{MARKUP}'; echo > up; sleep 600"
    shed.submit("borrower", script, "--queue", "vision", "--nodes", 2, "--gpus", 3, "--time", "2h")
    shed.read("up")
    shed("run", "--name", "brief", "--queue", "speech", "--gpus", 4, "--", "true")
    shed.until("borrower", "Running", preemptions=1)
    shed.submit("owner", "sleep 600", "--queue", "speech", "--gpus", 1)
    for name in ("guest", "second-guest"):
        shed.submit(name, "sleep 600", "--gpus", 4)
    return shed


@pytest.fixture
def page(browser, lab):
    """Signed in. It must raise no error, and ask nothing of any other server."""
    link, faults = lab("dashboard", "--url").stdout.strip(), []
    with browser.new_context(ignore_https_errors=True) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("request", lambda r: r.url.startswith(link.partition("/dashboard")[0]) or faults.append(r.url))
        page.goto(link)
        yield page
    assert faults == []


def test_the_overview_shows_who_holds_each_gpu_and_who_lends_to_whom(page):
    expect(page.get_by_role("heading", level=1)).to_contain_text("7 of 8 GPUs in use")

    assert sorted(page.locator(".gpu b").all_inner_texts()) == ["Free", *["borrower"] * 6, "owner"]
    queues = page.locator(".tree ul .queue")
    expect(queues.filter(has_text="vision")).to_contain_text("uses 6, guaranteed 4, borrows 2")
    expect(queues.filter(has_text="speech")).to_contain_text("uses 1, guaranteed 4, lends 2")
    assert "pass=" not in page.url


def test_the_queue_is_in_order_with_reasons_and_ended_jobs_are_apart(page):
    page.get_by_role("link", name="Jobs", exact=True).click()

    expect(page.locator("tbody a")).to_have_text(["borrower", "owner", "guest", "second-guest"])
    expect(page.locator("tbody tr").nth(2)).to_contain_text("Waiting for quota")
    expect(page.locator("tbody tr").nth(2)).to_contain_text("in 1h5")
    page.get_by_role("link", name="Ended").click()
    expect(page.locator("tbody tr").filter(has_text="brief")).to_contain_text("Succeeded")


def test_a_jobs_page_has_its_attempts_and_each_ranks_log_as_text(page):
    page.get_by_role("link", name="borrower").first.click()

    expect(page.locator("tbody .state")).to_have_text(["Preempted", "Running"])
    expect(page.locator("tbody tr").first).to_contain_text("brief")
    expect(page.get_by_role("log")).to_have_text(f"rank 0 attempt 1 {MARKUP}")
    page.get_by_role("link", name="Rank 1 of attempt 1").click()
    expect(page.get_by_role("log")).to_have_text(f"rank 1 attempt 1 {MARKUP}")
    assert page.locator("main img, main b").count() == 0


def test_hold_release_and_cancel_work_from_the_keyboard_and_show_without_a_reload(page, lab):
    def press(locator):
        for _ in range(30):
            page.keyboard.press("Tab")
            if locator.evaluate("element => element === document.activeElement"):
                return page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reached {locator}")

    page.evaluate("window.sameDocument = true")
    lab.submit("mine", "sleep 600", "--gpus", 1)
    expect(page.get_by_role("heading", level=1)).to_contain_text("8 of 8")
    assert page.evaluate("window.sameDocument")

    press(page.get_by_role("link", name="mine"))
    for button, state in (("Hold", "Held"), ("Release", "Running")):
        expect(page.get_by_role("button", name=button)).to_be_visible()
        press(page.get_by_role("button", name=button))
        expect(page.locator(".heading .state")).to_have_text(state)
    press(page.get_by_text("Cancel…"))
    press(page.get_by_role("button", name="End this job for good"))

    expect(page.locator(".heading .state")).to_have_text("Cancelled")
    assert lab.job("mine")["state"] == "Cancelled"


def test_pools_and_usage(page, lab):
    lab.apply(POOL)

    page.get_by_role("link", name="Pools").click()
    expect(page.locator("section").first).to_contain_text(f"spare {MARKUP}")
    expect(page.locator("section").last).to_contain_text("7 of 8")
    page.get_by_role("link", name="Usage").click()
    expect(page.locator("tbody tr").filter(has_text="vision")).to_be_visible()
    expect(page.locator(".chart rect").first).to_be_attached()


def test_light_and_dark_follow_the_system(page):
    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return int(page.evaluate("getComputedStyle(document.body).backgroundColor")[4:].partition(",")[0])

    assert brightness("dark") < 50 < 200 < brightness("light")
