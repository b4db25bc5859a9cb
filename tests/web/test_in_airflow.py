"""The dashboard inside a real Airflow, in Chromium. The data is made up: see lab.py."""

import json
import re
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from playwright.sync_api import expect

from gpubench_ops.airflow.names import NIGHTLY_DAG
from gpubench_ops.reports.links import dashboard_link
from gpubench_ops.warehouse import open_warehouse
from gpubench_ops.web.app import create_app
from tests.airflow_fixtures import logged_in_page, real_airflow
from tests.fake_machine import FakeMachine
from tests.web import lab

pytestmark = pytest.mark.airflow

expect.set_options(timeout=60_000)
PASSWORDS = {"admin": "one for a test", "reader": "another for a test"}


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, gdn_model):
    machine = FakeMachine(tmp_path_factory.mktemp("machine"), gdn_model)
    machine.add_environment("live")
    machine.write_config()
    folder = tmp_path_factory.mktemp("airflow")
    (folder / "home/airflow").mkdir(parents=True)
    (folder / "home/airflow/passwords.json").write_text(json.dumps(PASSWORDS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS", "admin:admin,reader:viewer")
        with real_airflow(machine.path, folder) as running:
            warehouse = open_warehouse()
            lab.fill(warehouse, gdn_model)
            warehouse.close()
            yield running


@pytest.fixture(scope="module")
def browser_tab(airflow):
    with logged_in_page(airflow) as page:
        yield page


@pytest.fixture
def page(airflow, browser_tab):
    """No test may leave a script error, a blocked resource or a request to another host."""
    faults, ours = [], ("http://127.0.0.1:", f"blob:{airflow.url}/")
    listeners = {
        "pageerror": lambda error: "/gpubench/" in (error.stack or "") and faults.append(error),
        "console": lambda message: "Content Security Policy" in message.text and faults.append(message.text),
        "request": lambda request: request.url.startswith(ours) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        browser_tab.on(event, listener)
    yield browser_tab
    for event, listener in listeners.items():
        browser_tab.remove_listener(event, listener)
    assert not faults


def visit(page, airflow, path):
    page.goto(dashboard_link(path, airflow.url))
    return page.frame_locator("iframe")


def test_anonymous_requests_get_401_on_every_route(airflow):
    routes = [(method, route.path) for route in create_app(lambda: None).routes for method in route.methods]
    assert len(routes) > 20
    with httpx.Client(base_url=f"{airflow.url}/gpubench", trust_env=False, timeout=60) as anonymous:
        for method, path in routes:
            assert anonymous.request(method, re.sub(r"{\w+}", "1", path)).status_code == 401, path
        assert anonymous.get("/openapi.json").status_code == 404


def test_a_viewer_reads_but_cannot_triage(airflow):
    with httpx.Client(base_url=airflow.url, trust_env=False, timeout=60) as client:
        login = client.post("/auth/token", json={"username": "reader", "password": PASSWORDS["reader"]})
        client.headers["Authorization"] = f"Bearer {login.json()['access_token']}"
        assert "<fieldset disabled>" in client.get("/gpubench/alerts/1").text
        refusal = client.post("/gpubench/alerts/1/accept")
    assert refusal.status_code == 403 and "right to edit" in refusal.text


def test_each_page_opens_from_the_navigation_bar_by_keyboard(page):
    page.goto("/")
    page.get_by_role("link", name="GPUs").click()
    frame = page.frame_locator("iframe")
    expect(frame.get_by_role("status")).to_contain_text("1 regression is open")
    for tab, words in {
        "Alerts": lab.SCRIPT,
        "Series": lab.SCRIPT,
        "Matrix": lab.LINK,
        "Compare": "Driver 580 against 570 on box",
        "Datasets": "on/another/host",
        "Results": "crasher",
        "VRAM": "800.0 + 150 x batch",
    }.items():
        frame.get_by_label("Pages", exact=True).get_by_role("link", name=tab).press("Enter")
        expect(page).to_have_url(re.compile(f"/plugin/gpubench/gpubench/{tab.lower()}$"))
        expect(frame.locator("main")).to_contain_text(words)
    frame.get_by_label("Budget, GB").fill("0.5")
    frame.get_by_label("Budget, GB").press("Enter")
    expect(page).to_have_url(re.compile("budget_gb=0.5"))
    page.reload()  # the address alone brings the answer back
    expect(frame.get_by_role("status")).to_contain_text("It fits in 512 MiB")
    expect(frame.get_by_role("img", name="against batch size")).to_contain_text(
        re.compile(r"batch \d+ within")
    )


def test_names_stay_text_in_a_chart_and_a_point_leads_to_its_result(page, airflow):
    frame = visit(page, airflow, "series/1")
    expect(frame.locator(".chart .legend")).to_contain_text(lab.LINK)
    expect(frame.get_by_role("heading", level=1)).to_contain_text(lab.SCRIPT)
    assert frame.locator(".chart a, main script").count() == 0
    frame.locator(".chart .subplot.xy .trace").last.locator(".point").nth(20).click(force=True, delay=100)
    expect(frame.locator("main")).to_contain_text("was 570")


def test_the_trace_follows_the_theme_and_the_log_downloads(page, airflow):
    frame = visit(page, airflow, f"results/{lab.TRACED}")
    line = frame.locator(".chart .js-line").first
    for scheme, background, stroke in (
        ("dark", "rgb(12, 18, 30)", "rgb(111, 176, 255)"),
        ("light", "rgb(245, 246, 248)", "rgb(22, 96, 208)"),
    ):
        page.emulate_media(color_scheme=scheme)
        expect(frame.locator("body")).to_have_css("background-color", background)
        expect(line).to_have_css("stroke", stroke)
    frame.get_by_role("link", name="log", exact=True).click()
    with page.expect_download() as download:
        frame.get_by_role("link", name="Download").click()
    assert download.value.path().read_text() == f"loading {lab.SCRIPT}\n"


def test_another_server_on_this_host_cannot_triage(page, airflow, tmp_path):
    form = f'<form method="post" action="{airflow.url}/gpubench/alerts/1/accept"><button>Go</button></form>'
    (tmp_path / "index.html").write_text(form)
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    page.get_by_role("button").click()
    expect(page.get_by_role("alert")).to_contain_text("did not come from the dashboard's own pages")


def test_triage(page, airflow):
    frame = visit(page, airflow, "alerts/1")
    expect(frame.locator("main")).to_contain_text("Bisection")
    frame.get_by_label("Note").fill("the vendor knows")
    for button, state in (("Acknowledge", "acknowledged"), ("Mute", "muted"), ("Reopen", "open")):
        frame.get_by_role("button", name=button).press("Enter")
        expect(frame.locator("#state")).to_have_text(state)
    expect(frame.locator("main")).to_contain_text(
        re.compile(r"acknowledged by admin on \S+ the vendor knows")
    )


def test_enter_mutes_and_a_note_outlives_an_expired_login(page, airflow):
    def log_in_again(within=page):
        within.get_by_role("link", name="Log in").click()
        within.locator("input[name=username]").fill("admin")
        within.locator("input[name=password]").fill(airflow.password)
        within.locator("button[type=submit]").click()

    frame = visit(page, airflow, "alerts/1")
    frame.get_by_label("Note").fill("until the next driver")
    # Airflow's own page polls, and would otherwise race the form to the login.
    page.route(polls := re.compile(r"/(ui|api/v2)/(?!auth/login)"), lambda route: route.abort())
    page.context.clear_cookies()
    frame.get_by_label("Mute until").press("Enter")
    expect(frame.locator("main")).to_contain_text("Nothing was changed")
    log_in_again(frame)
    expect(frame.get_by_label("Note")).to_have_value("until the next driver")
    frame.get_by_label("Mute until").press("Enter")
    expect(frame.locator("#state")).to_have_text("muted")
    expect(frame.locator("dl")).to_contain_text("until the next driver")
    expect(frame.get_by_label("Note")).to_have_value("")
    page.goto("/gpubench/")
    page.unroute(polls)
    page.context.clear_cookies()
    page.goto("/gpubench/results?q=crasher+failed&page=1")
    log_in_again()
    expect(page.get_by_label("Filter")).to_have_value("crasher failed")
    page.get_by_label("Filter").fill("absurd")
    page.get_by_label("Filter").press("Enter")
    expect(page.locator("tbody")).to_contain_text("absurd")
    page.go_back()
    expect(page.get_by_label("Filter")).to_have_value("crasher failed")


def test_nothing_is_off_a_phones_screen(page):
    sticking_out = """[...document.querySelectorAll("main :is(td, dd, button, a)")]
        .filter((one) => one.getBoundingClientRect().right > innerWidth).map((one) => one.textContent)"""
    size = page.viewport_size
    page.set_viewport_size({"width": 296, "height": 740})  # what Airflow's bar leaves of 360
    for path in (
        "",
        "alerts/1",
        "verdicts/upgrade",
        "results",
        f"results/{lab.TRACED}",
        "matrix",
        "series/1",
    ):
        page.goto(f"/gpubench/{path}")
        assert page.evaluate(sticking_out) == [], path
    page.goto("/gpubench/")
    expect(page.locator("#failed").get_by_role("link", name="log")).to_be_visible()
    page.set_viewport_size(size)


def test_a_task_links_to_its_result(page, airflow):
    """Last, since it adds a night."""
    airflow.unpause(NIGHTLY_DAG)
    (run,) = airflow.finished_runs(NIGHTLY_DAG)
    page.goto(f"/dags/{NIGHTLY_DAG}/runs/{run}/tasks/box.gpu0.gdn/mapped/0/details")
    link = page.get_by_role("link", name="Result", exact=True).get_attribute("href")
    page.goto(link)
    expect(page.frame_locator("iframe").get_by_role("heading", level=1)).to_have_text("gdn / live / qwen")


def test_a_task_process_does_not_import_the_dashboard(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    script = "import sys, gpubench_ops.airflow.plugin; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "gpubench_ops.airflow.dashboard" in loaded.split()
    assert not {"gpubench_ops.web", "gpubench_ops.warehouse", "scipy", "pandas", "plotly"} & set(
        loaded.split()
    )


def test_signed_out_the_page_is_styled_and_leads_to_the_login(airflow):
    with httpx.Client(trust_env=False, follow_redirects=True) as anonymous:
        page = anonymous.get(f"{airflow.url}/gpubench/matrix")
        login = anonymous.get(page.url.join(re.search(r'href="([^"]*)">Log in', page.text)[1]))
    assert page.status_code == 401 and "<style>" in page.text
    assert login.is_success and login.url.path.startswith("/auth/login")
