"""Watches the dashboard while runs and servers come and go: `changes.py SCENE BROOD RUN_FLAGS`, in a sandbox."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

from browser import figure, page_at, readout_at
from playwright.sync_api import expect

SCENE, BROOD, RUN = sys.argv[1:]
ENDLESS = f"{RUN} --steps 50000000 --worker-timeout 600"
MISSING = "–"
started = []


def start(arguments):
    with open(f"{len(started)}.log", "w") as log:
        started.append(subprocess.Popen([BROOD, *arguments.split()], stdout=log, stderr=log))
    return started[-1]


def serve(arguments):
    """Starts a command that listens, and gives its address too."""
    log = Path(f"{len(started)}.log")
    process = start(arguments)
    while not (found := re.search(r"127\.0\.0\.1:\d+(?=\D)", log.read_text())):
        assert process.poll() is None, log.read_text()
        time.sleep(0.01)
    return process, found[0]


def train(flags):
    assert start(f"train {RUN} --steps 10 {flags}").wait() == 0


def endings():
    """Three runs take one port in turn. The first is stopped, the second killed, and the third finishes."""
    first, address = serve(f"train {ENDLESS} --threads 1 --out first --sample-every 0.05")
    with page_at(f"http://{address}/") as page:
        expect(figure(page, "Step")).to_have_text(re.compile(r"\d\d"))
        expect(page.locator("#sample-slider")).to_be_visible()
        page.locator("#sample-slider").fill("0")
        expect(page.locator("#sample-step")).to_have_text(re.compile(r"\d$"))
        readout_at(page, 0.1)
        page.mouse.down()
        readout_at(page, 0.6)
        page.mouse.up()
        expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
        first.send_signal(signal.SIGINT)
        assert first.wait() == 130
        page.wait_for_event("requestfailed", lambda request: request.url.endswith("/state"))
        expect(page.locator("#phase")).to_have_text("stopped")
        expect(page.locator("#events-list li").first).to_contain_text("Stopped and saved")
        expect(page).to_have_title("stopped · first · brood")

        second = start(f"train {ENDLESS} --threads 1 --out second --seed 2 --listen {address}")
        expect(page).to_have_title("0% · second · brood")
        expect(page.get_by_role("button", name="Reset zoom")).to_be_hidden()
        expect(page.locator("#sample-step")).not_to_have_text(re.compile(r"\d$"))
        expect(figure(page, "Time left")).to_have_text(re.compile(r"\d"))
        expect(page.locator("#workers")).to_contain_text("healthy")
        second.kill()
        second.wait()
        expect(page).to_have_title("offline · second · brood")
        expect(page.locator("#notice")).to_contain_text("The server cannot be reached.")
        expect(page.locator("#workers")).to_be_hidden()
        for name in ["Speed", "Time left"]:
            expect(figure(page, name)).to_have_text(MISSING)

        third = start(f"coordinator {RUN} --steps 30 --out third --listen {address}")
        expect(page).to_have_title("waiting · third · brood")
        start(f"worker --coordinator {address} --threads 1")
        assert third.wait() == 0
        page.wait_for_event("requestfailed", lambda request: request.url.endswith("/state"))
        expect(page).to_have_title("finished · third · brood")
        loss = json.loads(Path("third/summary.json").read_text())["valid_bits_per_byte"]
        expect(figure(page, "Held-out loss")).to_have_text(f"{loss:.4f}")
        expect(page.locator("#figures")).to_contain_text("100% done")
        expect(readout_at(page, 1)).to_contain_text(re.compile(f"step 30.*Held-out{loss:.4f}"))


def sweep():
    """Runs on two texts, of which one starts and one is deleted while the page is open."""
    long_name = "a-name-that-goes-on-" * 7 + "and-ends-here"
    Path("other.txt").write_text(Path("text.txt").read_text().upper())
    train("--out runs/a")
    train("--out runs/b --init-from runs/a")
    assert start(f"train {RUN.replace('text.txt', 'other.txt')} --steps 10 --out runs/{long_name}").wait() == 0
    Path("runs/damaged").mkdir()
    Path("runs/damaged/run.json").write_text("{")
    _, address = serve("dashboard runs")
    with page_at(f"http://{address}/") as page:
        rows = page.locator("#runs tbody tr")
        expect(page.locator("#runs th")).to_contain_text(["Tokens/s", "data", "init-from"])
        expect(rows).to_contain_text(["text.txt (", "other.txt (", "runs/a (", "unreadable" + 6 * MISSING])
        expect(page.locator("#unranked")).to_be_visible()
        expect(rows.filter(has=page.locator(".best"))).to_contain_text(["text.txt"])
        expect(page.locator("#runs .best")).to_have_count(1)
        assert rows.nth(1).locator("td").first.evaluate("cell => cell.scrollWidth <= cell.clientWidth")

        box = page.get_by_label("Chart b", exact=True)
        box.focus()
        start(f"train {ENDLESS} --threads 1 --out runs/new")
        expect(rows.last).to_contain_text("newtraining")
        expect(box).to_be_focused()
        # A refresh comes between the press and the release.
        box.hover()
        page.mouse.down()
        steps = rows.last.locator("td").nth(4)
        expect(steps).not_to_have_text(steps.inner_text())
        page.mouse.up()
        expect(box).not_to_be_checked()
        shutil.rmtree("runs/a")
        expect(rows).to_have_count(4)
        expect(box).not_to_be_checked()
        expect(box).to_be_focused()


def chat():
    """A conversation with the model in `llama`, beside a run's `live`."""
    _, address = serve(f"train {ENDLESS} --threads 1 --out run")
    decode = f"worker --coordinator {address} --threads 1 --model talker=llama --sinks 1"
    worker = start(decode)
    with page_at(f"http://{address}/") as page:
        asked = []
        page.on("request", lambda request: request.method == "POST" and asked.append(request.post_data_json))
        model = page.get_by_label("Model", exact=True)
        send = page.get_by_role("button", name="Send")
        expect(model.locator("option")).to_have_count(2)
        model.select_option("talker")
        page.locator("#max-tokens").fill("3")
        page.locator("#temperature").fill("0")
        page.locator("#prompt").fill("one")
        send.dblclick()
        expect(page.locator("#answer .ending")).to_have_text(["Cut at the limit of tokens"])
        assert page.locator("#answer").bounding_box()["height"] >= 380
        page.get_by_role("button", name="Chat").click()

        worker.kill()
        expect(model.locator("option:checked")).to_have_text("talker (not served now)")
        expect(send).to_be_disabled()
        page.locator("#prompt").fill("two")
        page.keyboard.press("Control+Enter")
        start(decode)
        send.click()
        expect(page.locator("#answer .ending")).to_have_count(2)
        assert [(request["model"], len(request["messages"])) for request in asked] == [("talker", 1), ("talker", 3)]


try:
    {"endings": endings, "sweep": sweep, "chat": chat}[SCENE]()
finally:
    for each in started:
        each.kill()
        each.wait()
