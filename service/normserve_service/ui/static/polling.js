// Polls a section of the page, and updates its search results on each keystroke.

import { parseHtml, fetchOrThrow, signInAgain, readText } from "./requests.js";

const POLL_INTERVAL_MS = 4000;
// The interval is at least this multiple of the last response time, to bound the server load.
const BACKOFF_FACTOR = 10;
// Without a timeout, one hung request would silently stop the polling.
const TIMEOUT_MS = 60_000;

/** Replace the parts that differ, so that the others keep their selection and their tooltips. */
function swapParts(section, page) {
  for (const part of section.querySelectorAll("[data-part]")) {
    const fresh = page.getElementById(part.id);
    // The page's structure has changed, as after a server upgrade.
    if (!fresh) return location.reload();
    if (fresh.isEqualNode(part)) continue;
    const focused = part.contains(document.activeElement) && document.activeElement.href;
    part.replaceWith(fresh);
    [...fresh.querySelectorAll("a")].find((link) => link.href === focused)?.focus({ preventScroll: true });
  }
}

export function startPolling(section) {
  const stale = section.querySelector(".stale");
  const [reason, signIn] = stale.children;
  let timer;
  let latestRequestId = 0;

  async function refresh() {
    clearTimeout(timer);
    if (document.hidden) return;
    const requestId = ++latestRequestId;
    const startedAt = performance.now();
    const url = new URL(section.dataset.refresh, location);
    for (const [key, value] of new URLSearchParams(location.search)) {
      if (!url.searchParams.has(key)) url.searchParams.set(key, value);
    }
    let status;
    try {
      const reply = await fetchOrThrow(url, { signal: AbortSignal.timeout(TIMEOUT_MS) });
      ({ status } = reply);
      if (status === 401) throw new Error("Your sign-in has ended.");
      const page = parseHtml(await readText(reply));
      if (requestId !== latestRequestId) return;
      swapParts(section, page);
      stale.hidden = true;
    } catch (error) {
      if (requestId !== latestRequestId) return;
      reason.textContent = `This is no longer up to date. ${error.message}`;
      signIn.hidden = status !== 401;
      stale.hidden = false;
    }
    timer = setTimeout(refresh, Math.min(TIMEOUT_MS, Math.max(POLL_INTERVAL_MS, BACKOFF_FACTOR * (performance.now() - startedAt))));
  }

  section.querySelector("[role=search]")?.addEventListener("input", ({ target }) => {
    const url = new URL(location);
    url.searchParams.set(target.name, target.value);
    url.searchParams.delete("page");
    history.replaceState(null, "", url);
    clearTimeout(timer);
    latestRequestId++;
    timer = setTimeout(refresh, 150);
  });
  signIn.addEventListener("click", () => signInAgain().then(refresh));
  document.addEventListener("visibilitychange", refresh);
  timer = setTimeout(refresh, POLL_INTERVAL_MS);
}
