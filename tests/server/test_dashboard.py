"""The dashboard in a real browser, against real workers."""

import asyncio
import os
import re
import shutil
import signal

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.client import completion, token_prompt
from tests.dictation import dictate
from tests.forked import serve
from tests.server.test_expert_parallel import formed
from tests.servers import open_servers
from tests.tiny import write_checkpoint

MARKUP = '<img src=x onerror="document.title=1"><b>bold</b>'
ONE_WORKER = ["--device", "cpu", "--num-prefill", 0]

pytestmark = pytest.mark.asyncio(loop_scope="module")  # The browser belongs to one loop.

expect.set_options(timeout=60_000)  # The limit only turns a hang into a failure.


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def window():
    """Chromium takes seconds to open a window, and little to open a tab."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"],
        )
        window = await browser.new_context()
        await window.new_page()  # A window would close with its last tab.
        yield window
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def servers(tiny_model):
    async with open_servers(tiny_model) as servers:
        yield servers


@pytest_asyncio.fixture(loop_scope="module")
async def page(window):
    """Any script error, breach of the page's policy or request to another host fails the test."""
    problems, page = [], await window.new_page()  # Each tab has its own sessionStorage.
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda m: "Security Policy" in m.text and problems.append(m.text))
    page.on("request", lambda r: "//127.0.0.1:" in r.url or problems.append(r.url))
    yield page
    # Chromium ignores a close that arrives while a navigation commits (crbug.com/536385539),
    # and Playwright then waits for the tab forever.
    await page.wait_for_load_state()
    await page.close()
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
    await button.get_by_role("button", name=re.compile("^(Abort|Drain|Add decode)$")).click()
    return questions[0]


async def give_key(page, key):
    await page.locator("#key:visible").fill(key)
    await page.press("#key", "Enter")


async def say(page, text):
    await page.fill("#message", text)
    await page.click("#send")


def named(gateway, *names):
    """Requests that stay open while the gateway is paused."""
    body = completion(token_prompt(9), 2)
    return [gateway.stream(body, headers={"X-Request-Id": name}) for name in names]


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
    stuck = row(page, "oldest").filter(has=page.get_by_title(MARKUP))
    await expect(stuck.locator(".name")).to_have_text("<img src=x o…<b>bold</b>")
    await expect(stuck).to_contain_text("decode-0waiting0 / 40nothingthe pause to endqueue, in 10")
    await expect(page.locator("#health")).to_have_text("Generation is paused.")
    await stuck.locator(".name").click()
    await expect(page.locator("#timeline")).to_contain_text("open, 40 in")
    await expect(page.locator("#timeline")).to_contain_text(f"X-Request-Id: {MARKUP}")

    await press(page, stuck, confirms=False)
    assert (await gateway.state())["gateway"]["streams"] == 1
    assert MARKUP in await press(page, stuck)
    assert (await stream.finished()).status == 499
    await expect(row(page, "recent").filter(has=page.get_by_title(MARKUP))).to_contain_text("abort")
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


async def test_the_chat_streams_stops_keeps_its_history_and_stays_text(servers, page, monkeypatch):
    dictate(monkeypatch, lambda prompt: MARKUP)
    gateway = await servers.cluster(max_model_len=300)
    await page.goto(gateway.url)
    await page.fill("#message", MARKUP)
    async with page.expect_request("**/v1/chat/completions"):
        await page.press("#message", "Enter")
    await expect(page.locator("#messages .assistant")).to_have_text(MARKUP)
    await expect(page.locator("#send")).to_be_visible()
    await expect(page.locator("#messages .user")).to_have_text(MARKUP)
    assert await page.locator("#messages .user *, #messages p *").count() == 0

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
    await expect(page.locator("#key-problem")).to_have_text("That key is wrong.")
    await give_key(page, "users")
    await expect(page.locator("#model")).to_have_text("tiny")

    assert "only decode worker" in await press(page, row(page, "workers", "decode"), confirms=False)
    await press(page, row(page, "workers", "prefill-0"))
    await expect(page.locator("#key-reason")).to_contain_text("needs the admin key")
    await page.press("#key", "Escape")
    await expect(page.locator("#notice")).to_contain_text("needs the admin key")
    assert len(await gateway.workers()) == 2

    await press(page, row(page, "workers", "prefill-0"))
    await give_key(page, "users")
    await expect(page.locator("#key-problem")).to_contain_text("the API key, not the admin key")
    await give_key(page, "ädmin")
    await expect(page.locator("#notice")).to_have_text("prefill-0 is removed.")
    await expect(page.locator("#workers tr")).to_have_count(1)
    assert list(await gateway.workers()) == ["decode-0"]


@pytest.mark.parametrize("keys", [{"api_key": "good"}, {"admin_key": "good"}], ids=["api", "admin"])
async def test_a_wrong_key_is_called_wrong_and_replaces_no_good_one(servers, page, keys):
    gateway = await servers.cluster(prefill=False, **keys)
    await page.goto(gateway.url)
    if "admin_key" in keys:  # The page then needs no key to show itself.
        await page.click("#change-key")
    await give_key(page, "good")
    await page.click("#change-key")
    await give_key(page, "wrong")
    await expect(page.locator("#key-problem")).to_have_text("That key is wrong.")
    await page.click("#cancel-key")
    async with page.expect_request("**/dashboard/live") as poll:
        pass
    assert (await poll.value).headers["authorization"] == "Bearer good"


async def test_the_drain_question_has_its_time_limit_and_counts_no_dead_worker(servers, page):
    gateway = await servers.cluster(prefill=False, shutdown_timeout=47)
    await gateway.post("/workers", {"url": servers.unused_url(), "role": "decode"})
    await page.goto(gateway.url)
    question = await press(page, row(page, "workers", "decode-0"), confirms=False)
    assert "47 s to finish" in question and "only decode worker that is up" in question

    await gateway.post("/workers", {"url": (await servers.worker("decode")).url})
    await expect(row(page, "workers", "decode-1")).to_contain_text("serving")
    question = await press(page, row(page, "workers", "decode-0"), confirms=False)
    assert "nothing will be served" not in question


async def test_a_list_that_is_cut_says_so_and_can_show_more(servers, page):
    gateway = await servers.cluster(prefill=False)
    await gateway.post("/pause_generation")
    streams = named(gateway, *"abcdefghijk")
    await page.goto(gateway.url)
    await expect(page.locator("#oldest-note")).to_have_text("8 of 11 are shown")
    await page.click("#more")
    await expect(page.locator("#oldest tr")).to_have_count(11)
    await expect(page.locator("#oldest-note")).to_be_empty()
    await page.click("#more")
    await gateway.post("/continue_generation")
    for stream in streams:
        await stream.finished()
    await expect(page.locator("#recent-note")).to_contain_text("the newest 8 of the 11")


async def test_long_names_show_where_they_differ(servers, page):
    gateway = await servers.cluster(prefill=False)
    await gateway.post("/pause_generation")
    stem = "nightly-evaluation-of-the-summaries"
    names = [f"{stem}-{end}" for end in ("17", "18", f"41-{stem}", f"42-{stem}")]
    streams = named(gateway, *names)
    await page.goto(gateway.url)
    for name, part in zip(names, ("-17", "-18", "-41-", "-42-"), strict=True):
        button = page.get_by_title(f"Show the timeline of {name}", exact=True)
        await expect(button).to_contain_text(part)
        assert await button.evaluate("one => one.scrollWidth <= one.clientWidth")
    for stream in streams:
        await stream.leave()


@pytest.mark.parametrize("width", [1024, 390])
async def test_abort_and_drain_are_on_a_narrow_screen(servers, page, width):
    gateway = await servers.cluster()
    await gateway.post("/pause_generation")
    (stream,) = named(gateway, "a-long-name-" * 20)
    await page.set_viewport_size({"width": width, "height": 2400})
    await page.goto(gateway.url)
    for name in ("Abort", "Drain"):
        await expect(page.get_by_role("button", name=name).first).to_be_in_viewport(ratio=1)
    too_wide = "all => all.filter((one) => one.scrollWidth > one.clientWidth).length"
    assert await page.locator("html, section").evaluate_all(too_wide) == 0
    await stream.leave()


async def test_the_timeline_keeps_no_error_after_the_gateway_restarts(servers, page):
    worker = await servers.worker("decode")
    old, new = await servers.gateway(worker), await servers.gateway(worker)
    await old.post("/pause_generation")
    (stream,) = named(old, "early")
    await page.goto(old.url)
    await row(page, "oldest", "early").locator(".name").click()
    await expect(page.locator("#timeline")).to_contain_text("open, 9 in")

    # From here on, the page's address is answered by a gateway that remembers nothing.
    async def to_new(route):
        await route.continue_(url=route.request.url.replace(old.url, new.url))

    await page.route("**/*", to_new)
    await expect(page.locator("#notice")).to_contain_text("no longer remembers")
    await expect(page.locator("#timeline")).to_be_empty()
    await stream.leave()
    await new.post("/continue_generation")
    reply = await new.post("/v1/completions", completion(token_prompt(9)))
    await expect(page.locator("#timeline")).to_contain_text(reply["id"])


async def test_the_chat_formats_the_models_markdown_and_loads_nothing(servers, page, monkeypatch):
    url = "http://127.0.0.1:1/a"
    reply = f"# Hi\n\n2. **b** `<i>`\n\n```\n<p>\n```\n[x](javascript:f()) ![y]({url}) [z]()"
    prompts = dictate(monkeypatch, lambda prompt: reply)
    gateway = await servers.cluster(prefill=False)
    await page.goto(gateway.url)
    await say(page, "**mine**")
    bubble = page.locator("#messages .assistant")
    await expect(bubble.locator("p")).to_have_text("[x](javascript:f()) y z")
    assert await bubble.inner_html() == (
        '<h1>Hi</h1><ol start="2"><li><strong>b</strong> <code>&lt;i&gt;</code></li></ol>'
        "<pre>&lt;p&gt;\n</pre><p>[x](javascript:f()) "
        f'<a href="{url}" title="{url}" target="_blank" rel="noreferrer">y</a> <span>z</span></p>'
    )
    assert await page.locator("#messages .user").inner_html() == "**mine**"

    await say(page, "Again")
    await expect(bubble.nth(1)).to_contain_text("Hi")
    assert reply in prompts[1]  # The model gets its own text back, and not what the page shows.


async def test_a_reply_that_the_parser_refuses_is_shown_as_it_is(servers, page, monkeypatch):
    reply = ">" * 40 + " **deep**"
    dictate(monkeypatch, lambda prompt: reply)
    gateway = await servers.cluster(prefill=False)
    await page.goto(gateway.url)
    await say(page, "Hello")
    await expect(page.locator("#messages .assistant")).to_have_text(reply)


async def test_a_drain_is_undone(servers, page):
    gateway = await servers.cluster(prefill=False, shutdown_timeout=600)
    await gateway.post("/pause_generation")
    (stream,) = named(gateway, "keeps-it-draining")
    await page.goto(gateway.url)
    await expect(row(page, "oldest", "decode-0")).to_be_visible()
    await expect(page.locator("#add")).to_be_hidden()  # This gateway starts no processes.
    await press(page, row(page, "workers", "decode-0"))
    await row(page, "workers", "draining").get_by_role("button", name="Undo drain").click()
    await expect(row(page, "workers", "decode-0")).to_contain_text("paused")
    await gateway.post("/continue_generation")
    assert (await stream.finished()).ending == "length"


async def test_mixed_weights_are_a_warning_that_names_each_version(servers, page, tmp_path):
    other = write_checkpoint(tmp_path, seed=1, max_position_embeddings=16384)
    gateway = await servers.cluster(prefill=False)
    await page.goto(gateway.url)
    await expect(page.locator("#version")).to_contain_text("fp_")
    await expect(page.locator("#weights")).to_be_hidden()
    await gateway.post("/workers", {"url": (await servers.worker("decode", model=str(other))).url})
    await expect(page.locator("#health")).to_have_text("Serving, with mixed weights")
    for id, worker in (await gateway.workers()).items():
        await expect(page.locator("#weights")).to_contain_text(worker["version"])
        await expect(row(page, "workers", id).get_by_title(worker["version"])).to_be_visible()
    await expect(page.locator("#workers tr:has(code.bad) b")).to_have_text("decode-1")


async def hold_a_request(gateway):
    """A stream that has begun, on a cluster that is paused."""
    body = completion(token_prompt(9), 16_000)
    stream = await gateway.stream(body, headers={"X-Request-Id": "held"}).started()
    await gateway.post("/pause_generation", {"mode": "in_place"})
    return stream


async def test_a_crash_leaves_an_event_a_mark_and_the_dead_workers_lane(tiny_model, page):
    async with serve(tiny_model, *ONE_WORKER) as (_, gateway):
        stream = await hold_a_request(gateway)
        await page.goto(gateway.url)
        os.kill((await gateway.workers())["decode-0"]["pid"], signal.SIGKILL)
        await expect(row(page, "events", "decode-0").locator(".warn, .bad").first).to_be_visible()
        await expect(row(page, "workers", "decode-0")).to_contain_text("1 restart")
        await expect(row(page, "oldest", "held")).to_contain_text("resumed")
        await stream.leave()
        await expect(row(page, "recent", "held")).to_contain_text("resumed")
        await expect(page.locator(".lanes")).to_contain_text("gatewaydecode-0 (lost)decode-0")
        await expect(page.locator(".lane .lost-attempt")).to_be_visible()


async def test_a_drained_worker_is_started_again_and_another_is_added(tiny_model, page):
    async with serve(tiny_model, *ONE_WORKER) as (_, gateway):
        await page.goto(gateway.url)
        await press(page, row(page, "workers", "decode-0"))
        await row(page, "workers", "stopped").get_by_role("button", name="Start").click()
        await press(page, page.locator("#add"))
        await expect(row(page, "workers", "decode", "serving")).to_have_count(2)
        await expect(page.locator("#workers tr")).to_have_count(2)


async def test_a_roll_shows_how_far_it_has_come(tiny_model, page, tmp_path):
    new = write_checkpoint(tmp_path, seed=1, max_position_embeddings=16384)
    async with serve(tiny_model, *ONE_WORKER) as (_, gateway):
        stream = await hold_a_request(gateway)  # The worker reloads only when it has ended.
        await page.goto(gateway.url)
        body = {"model_path": str(new)}
        roll = asyncio.create_task(gateway.post("/update_weights_from_disk", body))
        await expect(page.locator("#weights")).to_contain_text("0 of 1 workers have it")
        await expect(row(page, "workers", "decode-0")).to_contain_text("reloading")
        await stream.leave()
        await roll
        await expect(page.locator("#weights")).to_be_hidden()
        version = (await gateway.workers())["decode-0"]["version"]
        await expect(page.locator("#version")).to_have_text(version)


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
