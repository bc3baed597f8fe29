"""The dashboard in a real browser, against real workers."""

import re
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tests.client import completion, token_prompt
from tests.server.test_expert_parallel import formed
from tests.tiny import write_checkpoint

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'

expect.set_options(timeout=60_000)  # The limit only turns a hang into a failure.


@pytest.fixture
async def page():
    """Any script error, breach of the page's policy or request to another host fails the test."""
    problems = []
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        page = await browser.new_page()
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda m: "Security Policy" in m.text and problems.append(m.text))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or problems.append(r.url))
        yield page
        await browser.close()
    assert problems == []


def row(page, table, *texts):
    rows = page.locator(f"#{table} tr")
    for text in texts:
        rows = rows.filter(has_text=text)
    return rows


async def press(page, button, *, confirms=True):
    """The question that the page asked."""
    questions = []

    async def answer(dialog):
        questions.append(dialog.message)
        await (dialog.accept() if confirms else dialog.dismiss())

    page.once("dialog", answer)
    await button.get_by_role("button", name=re.compile("^(Abort|Drain)$")).click()
    return questions[0]


async def give_key(page, key):
    await page.fill("#key", key)
    await page.press("#key", "Enter")


async def test_it_shows_workers_charts_and_a_request_on_both_workers(servers, page):
    gateway = await servers.cluster()
    await page.goto(gateway.url)
    await expect(page.locator("#health")).to_have_text("Serving")
    reply = await gateway.post("/v1/completions", completion(token_prompt(100), 7))

    for id in ("prefill-0", "decode-0"):
        await expect(row(page, "workers", id)).to_contain_text(
            re.compile("serving.*0 / 144.*0 / 1,100.*0 open, 1 completed")
        )
    await expect(row(page, "recent", reply["id"])).to_contain_text("length1007")
    await expect(page.locator("#timeline")).to_contain_text(f"{reply['id']}: length, 100 in, 7 out")
    await expect(page.locator(".lanes")).to_contain_text("gatewaydecode-0prefill-0")
    lanes = page.locator(".lane")
    await expect(lanes.nth(1).locator(".receiving")).to_be_visible()
    await expect(lanes.nth(2).locator(".running")).to_be_visible()
    for chart in ("output", "prompt", "ttft", "itl"):
        await expect(page.locator(f"#{chart}")).to_contain_text("peak")
        assert await page.locator(f"#{chart} path.p50").get_attribute("d")


async def test_a_stuck_request_shows_why_and_is_aborted_and_its_name_stays_text(servers, page):
    gateway = await servers.cluster(served_model_name=MARKUP)
    await gateway.post("/pause_generation", {"mode": "in_place"})
    stream = gateway.stream(completion(token_prompt(40)), headers={"X-Request-Id": MARKUP})
    await page.goto(gateway.url)
    stuck = row(page, "oldest", MARKUP)
    await expect(stuck).to_contain_text("decode-0waiting0 / 40nothingthe pause to endqueue, in 10")
    await expect(page.locator("#health")).to_have_text("Generation is paused.")
    await stuck.locator(".name").click()
    await expect(page.locator("#timeline")).to_contain_text("open, 40 in")

    await press(page, stuck, confirms=False)
    assert (await gateway.state())["gateway"]["streams"] == 1
    assert MARKUP in await press(page, stuck)
    assert (await stream.finished()).status == 499
    await expect(row(page, "recent", MARKUP)).to_contain_text("abort")
    await expect(page.locator("#oldest tr")).to_have_count(0)
    await expect(page.locator("#model")).to_have_text(MARKUP)
    assert await page.locator("img").count() == 1 and await page.title() == "Baton"


async def test_many_choices_hide_neither_other_requests_nor_the_prefill_worker(servers, page):
    gateway = await servers.cluster()
    await gateway.post("/pause_generation")
    many = gateway.stream(completion(token_prompt(100), 5, n=10), headers={"X-Request-Id": "many"})
    await page.goto(gateway.url)
    await expect(row(page, "oldest", "many")).to_contain_text("waiting \u00d710")
    later = gateway.stream(completion(token_prompt(9)), headers={"X-Request-Id": "later"})
    await expect(row(page, "oldest", "later")).to_be_visible()
    await row(page, "oldest", "many").locator(".name").click()
    await gateway.post("/continue_generation")
    await many.finished(), await later.finished()
    await expect(page.locator("#timeline")).to_contain_text("length, 100 in, 50 out. 7 more lanes")
    await expect(page.locator(".lanes")).to_contain_text("prefill-0")


async def test_the_chat_streams_stops_keeps_its_history_and_stays_text(servers, page):
    gateway = await servers.cluster(max_model_len=300)
    await page.goto(gateway.url)
    await page.fill("#message", MARKUP)
    async with page.expect_request("**/v1/chat/completions"):
        await page.press("#message", "Enter")
    await expect(page.locator("#messages .assistant")).not_to_be_empty()
    await expect(page.locator("#send")).to_be_visible()
    await expect(page.locator("#messages .user")).to_have_text(MARKUP)
    assert await page.locator("#messages p *").count() == 0

    await page.fill("#message", "x" * 400)
    async with page.expect_request("**/v1/chat/completions") as second:
        await page.click("#send")
    roles = [message["role"] for message in (await second.value).post_data_json["messages"]]
    assert roles == ["user", "assistant", "user"]
    await expect(page.locator("#messages .bad")).to_contain_text("max_model_len (300)")
    await expect(page.locator("#message")).to_have_value("x" * 400)

    await page.click("#clear")
    await gateway.post("/pause_generation")
    await page.fill("#message", "Hello")
    await page.click("#send")
    await gateway.until(lambda workers: workers["decode-0"]["requests"]["waiting"])
    await page.click("#stop")
    await gateway.idle()


async def test_the_api_key_shows_and_only_the_admin_key_drains(servers, page):
    gateway = await servers.cluster(api_key="users", admin_key="ädmin")
    await page.goto(gateway.url)
    await expect(page.locator("#key-reason")).to_contain_text("needs the API key")
    assert "tiny" not in await page.content()
    await give_key(page, "wrong")
    await give_key(page, "users")
    await expect(page.locator("#model")).to_have_text("tiny")

    assert "only decode worker" in await press(page, row(page, "workers", "decode"), confirms=False)
    await press(page, row(page, "workers", "prefill-0"))
    await expect(page.locator("#key-reason")).to_contain_text("needs the admin key")
    await page.press("#key", "Escape")
    await expect(page.locator("#notice")).to_contain_text("needs the admin key")
    assert len(await gateway.workers()) == 2

    await press(page, row(page, "workers", "prefill-0"))
    await give_key(page, "ädmin")
    await expect(page.locator("#notice")).to_have_text("prefill-0 is removed.")
    await expect(page.locator("#workers tr")).to_have_count(1)
    assert list(await gateway.workers()) == ["decode-0"]


async def test_draining_a_member_warns_of_its_whole_group(servers, page, tmp_path):
    model = str(write_checkpoint(tmp_path, "mixtral"))
    gateway = await formed(servers, *await servers.group("decode", model=model), model=model)
    await page.goto(gateway.url)
    question = await press(page, row(page, "workers", "decode-0"), confirms=False)
    assert "leaves with it: decode-1" in question and "only group" in question


async def test_another_site_cannot_operate_a_server_without_keys(servers, page):
    gateway, other = await servers.cluster(prefill=False), await servers.gateway()
    await page.goto(f"{other.url}/health")
    await page.set_content(f'<form method=post action="{gateway.url}/pause_generation"><button>')
    async with page.expect_response("**/pause_generation") as response:
        await page.click("button")
    assert (await response.value).status == 401
    assert await gateway.is_healthy()


async def test_it_says_when_a_worker_or_the_gateway_is_gone(servers, page):
    gateway = await servers.cluster(prefill=False)
    await gateway.post("/workers", {"url": servers.unused_url(), "role": "prefill"})
    await page.goto(gateway.url)
    await expect(page.locator("#health")).to_have_text("Serving, with 1 of 2 workers down")
    await expect(row(page, "workers", "down")).to_contain_text("connection refused")
    await servers.close()
    await expect(page.locator("#health")).to_have_text("The gateway does not answer.")
    await expect(page.locator("main")).to_have_class("stale")
