"""Uses the plan's page in a browser, as a reader would."""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, Page, expect, sync_playwright

SCRATCH, CHROMIUM = Path(sys.argv[1]), sys.argv[2]
GPT2 = ["testdata/models/gpt2.onnx", "--loss", "causal_lm"]

# The share of a canvas that has a colour.
SHARE = """([id, colour]) => {
  const canvas = document.getElementById(id);
  const pixels = new Uint32Array(canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data.buffer);
  return pixels.filter((pixel) => pixel === colour).length / pixels.length;
}"""


def share(page: Page, canvas: str, colour: str) -> float:
    return float(page.evaluate(SHARE, [canvas, int.from_bytes(bytes.fromhex(colour + "ff"), "little")]))


@contextmanager
def opened(browser: Browser, *args: str, width: int = 1200) -> Iterator[tuple[Page, Any]]:
    """Gives the page and its plan. The page must report no error, fetch nothing, and fit the window."""
    path = SCRATCH / "plan.html"
    troubles: list[str] = []
    plan = json.loads(subprocess.run([SCRATCH / "dscc", "plan", *args, "--json", "--html", path], stdout=subprocess.PIPE, check=True).stdout)
    page = browser.new_page(viewport={"width": width, "height": 900})
    page.on("console", lambda message: troubles.extend([message.text] if message.type == "error" else []))
    page.on("pageerror", lambda error: troubles.append(str(error)))
    page.on("request", lambda request: troubles.extend({request.url} - {path.as_uri()}))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-ready]")
    yield page, plan
    assert not troubles, troubles
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.close()


def check_pipeline(browser: Browser) -> None:
    job = ["--ranks", "4", "--set", "pipeline.stages=2", "--set", "gradient_accumulation_steps=4", "--set", "dscc.bucket_cap_mb=0.1"]
    with opened(browser, *GPT2, *job) as (page, plan):
        expect(page.locator("#summary")).to_contain_text("2 stages, DDP, on 4 ranks")
        assert json.loads(page.locator("#config-text").inner_text()) == plan["config"]
        activations, backward = share(page, "memory", "3fa579"), share(page, "timeline", "e0803c")
        assert activations > 0.1 and backward > 0.01
        page.get_by_role("button", name="Stage 1", exact=True).click()
        assert share(page, "memory", "3fa579") != activations
        page.locator("#memory").hover()
        expect(page.locator("#tip")).to_contain_text("Optimizer state")

        timeline = page.locator("#timeline")
        timeline.drag_to(timeline, source_position={"x": 113, "y": 12}, target_position={"x": 140, "y": 12})
        assert share(page, "timeline", "e0803c") == 0  # a step begins with a forward pass
        timeline.click(position={"x": 500, "y": 12})
        expect(page.locator("#detail pre")).to_contain_text("kernel @")
        page.get_by_role("button", name="Whole step").click()
        assert share(page, "timeline", "e0803c") > 0.01

        first = page.locator("#bucket-list details").first
        first.locator("summary").click()
        expect(first.locator("tr:visible")).to_have_count(plan["buckets"][0]["tensors"])
        page.fill("#find-parameter", "h.0.ln_1.bias")
        expect(page.locator("#bucket-list tr:visible")).to_have_count(1)

        expect(page.locator("#lines .added", has_text="+input @labels")).to_have_count(1)
        page.locator("#pass-list button", has_text="simplify").click()
        expect(page.locator("#lines .removed").first).to_be_visible()
        page.locator("#pass-list button").last.click()
        expect(page.locator("#pass-name")).to_contain_text("After memory")
        page.locator("#lines").evaluate("lines => lines.scrollTop = lines.scrollHeight")
        expect(page.locator("#lines")).to_contain_text("schedule @eval_batch")


def check_mesh_and_schedules(browser: Browser) -> None:
    keys = ["pipeline.stages=2", "pipeline.schedule=zero_bubble", "tensor_parallel.autotp_size=2", "gradient_accumulation_steps=4"]
    with opened(browser, *GPT2, "--ranks=8", *(f"--set={key}" for key in keys)) as (page, plan):
        expect(page.locator("#axes")).to_contain_text("pipeline 2 × data 2 × tensor 2")
        for group in plan["mesh"]["groups"]:
            page.locator("#groups").get_by_role("button", name=group["name"], exact=True).click()
            page.locator("#ranks i").nth(group["ranks"][0]).hover()
            expect(page.locator("#ranks .peer")).to_have_text([str(rank) for rank in group["ranks"]])
        expect(page.locator("#schedules .bar").first).to_contain_text("zero_bubbleAs compiled")
        for schedule in "1f1b", "interleaved", "zero_bubble":
            assert share(page, f"schedule-{schedule}", "3fa579") > 0.05
            assert (share(page, f"schedule-{schedule}", "5b8fdc") > 0) == (schedule == "zero_bubble")


def check_names_stay_text(browser: Browser) -> None:
    name = "</script><b id=marked>{{content}} &amp; 'é'"
    text = Path("golden/models/two_layers.ir").read_text().replace("@w1", f'@"{name}"').replace("tanh %sum", f'tanh %sum in "{name}"')
    model = SCRATCH / "<b id=marked>.ir"
    model.write_text(text)
    with opened(browser, str(model), "--loss", "cross_entropy", "--ranks", "2") as (page, _):
        expect(page.locator("#title")).to_have_text(model.name)
        page.fill("#find-parameter", "marked")
        expect(page.locator("#bucket-list code")).to_have_text(name)
        page.locator("#pass-list button").first.click()
        expect(page.locator("#lines")).to_contain_text(name)
        expect(page.locator("#marked")).to_have_count(0)


def check_one_rank_on_a_phone(browser: Browser) -> None:
    with opened(browser, *GPT2, width=400) as (page, _):
        expect(page.locator("#bucket-list")).to_contain_text("sends no parameter")


with sync_playwright() as playwright:
    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    chromium = playwright.chromium.launch(executable_path=CHROMIUM, args=quiet)
    for check in check_pipeline, check_mesh_and_schedules, check_names_stay_text, check_one_rank_on_a_phone:
        check(chromium)
        print("ok", check.__name__)
