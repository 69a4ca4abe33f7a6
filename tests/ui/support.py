"""Browser actions, stored drift data, and strings that the pages must escape."""

import time
from contextlib import closing

import numpy as np

import normserve
from normserve.drift.aggregates import InputAggregate
from normserve.drift.baseline import build_baseline
from normserve.drift.timeline import Timeline
from normserve.refs import Ref
from normserve_service.store import open_store
from normserve_service.store.drift_tables import Bucket
from tests.drift.data import draw_rows, load_table

INJECTION_STRINGS = [
    '<img src=x onerror="alert(1)">',
    "</textarea><script>alert(2)</script>",
    "'\"{{7*7}}$(id)",
]


def drop_file(page, name, content):
    page.wait_for_load_state()  # Text shows before the scripts listen.
    files = page.evaluate_handle(
        "([name, bytes]) => { const held = new DataTransfer(); "
        "held.items.add(new File([new Uint8Array(bytes)], name)); return held }",
        [name, list(content.encode() if isinstance(content, str) else content)],
    )
    page.dispatch_event("main", "drop", {"dataTransfer": files})


def click_button(page, button):
    page.get_by_role("button", name=button).click()


def click_link(page, link):
    page.get_by_role("link", name=link).click()


def sign_in(page, key):
    page.get_by_label("Key", exact=True).fill(key)
    page.keyboard.press("Enter")


def trigger_refresh(page):
    """Simulate a return to the tab, which triggers an immediate poll."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def store_live_inputs(server, ref, batches):
    """Store batches as live inputs that came one a minute, the last of them a minute ago."""
    ref, now = Ref.parse(ref), int(time.time()) // 60 * 60
    starts = range(now - 60 * len(batches), now, 60)
    with closing(open_store(str(server.store))) as store:
        version_key, blob = store.read(
            lambda reads: (reads.get_version_key(ref), reads.read_blob(ref))
        )
        fitted = build_baseline(normserve.loads(blob), "")

        def put_buckets(counts):
            for start, rows in zip(starts, batches, strict=True):
                observed = InputAggregate.from_values(
                    rows, np.ones(rows.shape, bool), fitted, len(rows)
                )
                content = Timeline.from_aggregate(start, observed).dumps()
                counts.put(version_key, Bucket("", 60, start), content, now + 3600)

        store.write_drift(put_buckets)
    return starts


def populate_server(server, client):
    rng, (rows, names) = np.random.default_rng(0), load_table("breast_cancer")
    rows, names = rows[:, :10], names[:10]
    for count in (300, None):
        client.fit("tumours", rows[:count], kind="standardize", columns=names, labels={"run": "42"})
    client.set_alias("tumours", "prod", 1)
    client.set_alias("tumours", "prod", 2, comment="Fitted on all cases")
    live = [draw_rows(rows, 400, rng) for _ in range(55)]
    for minute, batch in enumerate(live):
        batch[:, 1] += np.clip(minute / 20 - 0.6, 0, 1.3) * rows[:, 1].std()
        if minute >= 43:
            batch[:, 3] /= 100
            batch[:, [4, 8]] = batch[:, [8, 4]]
    store_live_inputs(server, "tumours", live)
    store_live_inputs(server, "tumours@1", [draw_rows(rows[:300], 400, rng)])
    client.register("resnet-50", b'{"image_processor_type": "ConvNextImageProcessor", "size": 224}')
    client.fit("wine-quality-of-the-latest-harvest", load_table("wine")[0], kind="robust")
