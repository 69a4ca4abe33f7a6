// The pages work without scripts, except for uploads and polling.

import { setUpUpload } from "./uploads.js";
import { setUpConfirmation, setUpTrial } from "./forms.js";
import { startPolling } from "./polling.js";

const INITIALIZERS = {
  "#add": setUpUpload,
  "#try": setUpTrial,
  "#confirm": setUpConfirmation,
  "[data-refresh]": startPolling,
};
for (const [selector, setUp] of Object.entries(INITIALIZERS)) {
  document.querySelectorAll(selector).forEach(setUp);
}

// Only a secure page has a clipboard.
document.documentElement.classList.toggle("can-copy", Boolean(navigator.clipboard));
document.addEventListener("click", async ({ target }) => {
  if (!target.matches("[data-copy]")) return;
  await navigator.clipboard.writeText(target.closest("figure").querySelector("code").textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// Back must not show a page as it was before something was added or changed.
addEventListener("pageshow", (event) => event.persisted && location.reload());
