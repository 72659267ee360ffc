"""Uses the dashboard as a person would: `browser.py SCENE URL FACT...`. See browser.rs for the scenes."""

import json
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Locator, Page, Route, expect, sync_playwright

TIMEOUT_MS = 120_000
CUT_OFF = "The answer was cut off, because the connection to the server was lost."
MARKUP = "<img src=x onerror=alert(1)>"
# Whether a chart appears whose logarithmic axis starts at each of these times. A run's own start differs every time.
DRAW_LOGARITHMIC = """async (starts) => {
    const { Chart } = await import("./assets/chart.js");
    const shown = [];
    for (const start of starts) {
        const [box, x] = [document.body.appendChild(document.createElement("div")), [start, 50 * start]];
        Object.assign(box.style, { width: "300px", height: "200px" });
        const lines = [{ label: "line", colour: "--faint", x, y: [0, 1], look: "plain" }];
        const picture = { lines, axis: "seconds", logarithmic: true, xRange: x, yRange: [0, 1], marks: [] };
        new Chart(box, { tick: String, value: String }, () => {}).draw(picture);
        await new Promise(requestAnimationFrame);
        shown.push(box.querySelector(".u-over").clientHeight > 0);
        box.remove();
    }
    return shown;
}"""


def figure(page: Page, name: str) -> Locator:
    return page.locator("#figures div", has=page.get_by_text(name, exact=True)).locator(".figure")


def readout_at(page: Page, share: float) -> Locator:
    """Points at the chart of the objective, `share` of the way along."""
    plot = page.locator("#objective .u-over")
    width = plot.evaluate("plot => plot.clientWidth")
    plot.hover(position={"x": 1 + share * (width - 2), "y": 150})
    return page.locator("#objective .readout")


def give_key(page: Page, key: str) -> None:
    page.get_by_label("API key", exact=True).fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#phase")).to_have_text("training")
    page.reload()
    expect(page.locator("#phase")).to_have_text("training")
    expect(page.locator("#key-dialog")).to_be_hidden()


def prompt_live(page: Page) -> None:
    expect(page.get_by_label("Model", exact=True)).to_have_value("live")
    page.locator("#prompt").fill(MARKUP)
    page.locator("#max-tokens").fill("12")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#ask-facts")).to_have_text(re.compile(r"at step [\d,]+; 12 tokens"))
    expect(page.locator("#answer .given")).to_have_text(MARKUP)
    expect(page.locator("#answer .ending")).to_have_text("Cut at the limit of tokens")

    # An answer that never ends by itself.
    page.locator("#max-tokens").evaluate("box => box.removeAttribute('max')")
    page.locator("#max-tokens").fill("999999999")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#answer .text")).to_have_text(re.compile(r".{40}", re.DOTALL))
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#answer .ending")).to_have_text("Stopped")
    expect(page.get_by_role("button", name="Generate")).to_be_visible()
    expect(page.locator("#answer .error")).to_have_count(0)


def chat_with_mock(page: Page) -> None:
    """No real model can be made to say markup and then fail, so its routes are played here."""
    asked = []
    endings = ["data: [DONE]\n\n", 'data: {"error":{"message":"<i>gone"}}\n\n', ""]

    def answer(route: Route) -> None:
        asked.append(route.request.post_data_json["messages"])
        route.fulfill(body=f"data: {json.dumps({'choices': [{'delta': {'content': MARKUP}}]})}\n\n{endings.pop(0)}")

    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "live", "chat": True}]}))
    page.route("**/v1/chat/completions", answer)
    page.reload()
    for turn in range(3):
        page.locator("#prompt").fill(f"turn {turn}")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer .model .text")).to_have_text([MARKUP] * (turn + 1))
        expect(page.get_by_role("button", name="Send")).to_be_visible()
    page.route("**/v1/chat/completions", lambda route: route.fulfill(status=429, json={"error": {"message": "busy"}}))
    page.locator("#prompt").fill("refused")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#answer .error")).to_have_text(["<i>gone.", CUT_OFF, "Busy."])
    expect(page.locator("#prompt")).to_have_value("refused")
    assert [message["content"] for message in asked[1]] == ["turn 0", MARKUP, "turn 1"], asked


def live(page: Page, key: str, worker: str) -> None:
    give_key(page, key)
    expect(figure(page, "Step")).not_to_have_text(figure(page, "Step").inner_text())
    expect(figure(page, "Time left")).to_have_text(re.compile(r"\d+ (d|h|min)"))
    expect(page.locator("#workers tbody tr")).to_contain_text([worker])
    expect(page.locator("#workers tbody tr")).to_contain_text(["100.0%"])
    history = [f"{worker} joined", "Stopped and saved", "lost left", "Started with 1 worker", "lost joined"]
    expect(page.locator("#events-list li")).to_contain_text(["Resumed with 1 worker", *history])
    expect(page.locator("#sample .passage").last).to_contain_text("<script>alert(1)</script>")
    expect(readout_at(page, 0.5)).to_contain_text(re.compile(r"Training\d\.\d{4}"))
    prompt_live(page)
    chat_with_mock(page)

    page.context.set_offline(True)
    expect(page.locator("#phase")).to_have_text("offline")
    page.context.set_offline(False)
    expect(page.locator("#phase")).to_have_text("training")
    expect(page.locator("#notice")).to_be_hidden()


def rank_as_rewards(page: Page) -> None:
    """Relabels the runs' objective on its way to the page, which must then call it so and prefer the higher."""

    def relabel(route: Route) -> None:
        state = route.fetch().json()
        for run in state["runs"]:
            run["objective"] = {"name": "reward", "unit": "", "direction": "maximize"}
        route.fulfill(json=state)

    scores = page.locator("#runs td:nth-child(3)").all_inner_texts()
    page.route("**/dashboard/state", relabel)
    expect(page.locator("#objective-name")).to_have_text("Reward")
    expect(page.locator("#runs .best")).to_have_text([max(scores, key=float)])
    page.unroute_all(behavior="wait")


def overlaid(page: Page, loss: str, weights: str) -> None:
    expect(page.locator("#runs tbody tr")).to_contain_text(["<b>one", loss])
    expect(page.locator("#objective .head")).to_contain_text("Lossbits per byte")
    scores = page.locator("#runs td:nth-child(3)").all_inner_texts()
    expect(page.locator("#runs .best")).to_have_text([min(scores, key=float)])
    expect(page.locator("#runs th").last).to_have_text("seed")
    expect(page.locator("#ask")).to_be_hidden()
    expect(readout_at(page, 1)).to_contain_text(re.compile(rf"step 40.*<b>one, held-out.*two, held-out{loss}"))
    page.get_by_role("button", name="two").click()
    expect(page.locator("#settings")).to_contain_text(weights)

    page.get_by_role("button", name="Tokens").click()
    expect(page.get_by_role("button", name="Tokens")).to_have_attribute("aria-pressed", "true")
    expect(readout_at(page, 1)).to_contain_text("164k tokens")
    readout_at(page, 0.25)
    page.mouse.down()
    readout_at(page, 0.5)
    page.mouse.up()
    expect(page.get_by_role("button", name="Reset zoom")).to_be_visible()
    expect(readout_at(page, 1)).to_contain_text("81.9k tokens")

    rank_as_rewards(page)

    page.get_by_label("Chart <b>one").uncheck()
    page.get_by_role("button", name="Time").click()
    page.get_by_role("button", name="Log").click()
    expect(page.get_by_role("button", name="Log")).to_have_attribute("aria-pressed", "true")
    expect(readout_at(page, 1).locator("div")).to_contain_text([" s", "two, training", "two, held-out"])
    expect(readout_at(page, 1)).not_to_contain_text("one")

    assert page.evaluate(DRAW_LOGARITHMIC, [0.00097, 0.0096, 0.097, 0.99, 9.7, 0.3]) == [True] * 6

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)


def tuned(page: Page, base: str, reward: str, divergence: str) -> None:
    expect(figure(page, "Held-out reward")).to_have_text(reward)
    expect(page.locator("#figures")).to_contain_text(f"the base has {base}")
    expect(readout_at(page, 0)).to_contain_text(re.compile(f"step 0.*Held-out{base}"))
    each = re.compile(r"constant1\.0000low0\.\d{4}")
    expect(page.locator("#tuning .latest")).to_have_text([each, re.compile(r"\d+%"), re.compile(r"\d\.\d"), divergence])
    expect(page.locator("#tuning .uplot")).to_have_count(4)
    expect(page.locator("#sample small")).to_have_text(["Tuned", "Base"])
    expect(page.locator("#sample .given").first).to_contain_text("Count to")


@contextmanager
def page_at(url: str) -> Iterator[Page]:
    """The page, which must meet no fault and end up fit for a phone."""
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), timeout=TIMEOUT_MS)
        page = browser.new_page(viewport={"width": 1280, "height": 1200}, color_scheme="light")
        page.set_default_timeout(TIMEOUT_MS)
        faults = []
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append("a script in the data ran"), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        # The scenes cause refusals on purpose. Any other error, such as a breach of the policy, is a fault.
        page.on("console", lambda it: it.type != "error" or "Failed to load" in it.text or faults.append(it.text))
        try:
            assert "default-src 'none'" in page.goto(url).headers["content-security-policy"]
            yield page
            assert page.locator("main img, main script, td b").count() == 0
            page.set_viewport_size({"width": 360, "height": 800})
            for chart in ["#objective .uplot", "#speed .uplot"]:
                expect(page.locator(f"{chart} .u-wrap")).to_have_css("width", re.compile(r"^3[0-5]\dpx"))
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, "a phone must scroll sideways"
        finally:
            assert not faults, faults


if __name__ == "__main__":
    with page_at(sys.argv[2]) as opened:
        {"live": live, "overlaid": overlaid, "tuned": tuned}[sys.argv[1]](opened, *sys.argv[3:])
