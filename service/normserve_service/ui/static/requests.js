// Fetch wrappers that recover from an expired session, and the dialogs that they need.

// The path prefix of a reverse proxy.
export const { root } = document.documentElement.dataset;

export const parseHtml = (html) => new DOMParser().parseFromString(html, "text/html");

/** Fetch. On a 401, prompt for the key and retry, without leaving the page. */
export async function fetchWithSignIn(url, options) {
  for (;;) {
    const reply = await fetchOrThrow(url, options);
    if (reply.status !== 401) return reply;
    if (!(await signInAgain())) throw new Error("Your sign-in has ended, so nothing was done.");
  }
}

/** Fetch, and replace a network error with a readable message. */
export async function fetchOrThrow(url, options) {
  try {
    return await fetch(url, options);
  } catch {
    throw new Error("The server cannot be reached.");
  }
}

/** Return a reply's text, or throw an error with the detail of its problem or error page. */
export async function readText(reply) {
  const text = await reply.text();
  if (reply.ok) return text;
  throw extractError(reply, text);
}

export function extractError(reply, text) {
  const isJson = reply.headers.get("Content-Type") === "application/problem+json";
  const detail = isJson ? JSON.parse(text).detail : parseHtml(text).querySelector("[data-problem]")?.textContent;
  // A proxy's errors have neither form.
  return new Error(detail ?? `The server answered with the status ${reply.status}.`);
}

/** Show a dialog, and return the value that it was closed with. */
export async function showDialog(dialog) {
  document.body.append(dialog);
  // The second half of a double click may land on a button that has only just appeared.
  dialog.addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed));
  dialog.remove();
  return dialog.returnValue;
}

let pendingSignIn;

/** Ask for the key, once for all requests that wait for it. Return whether it was given. */
export function signInAgain() {
  return (pendingSignIn ??= promptForKey().finally(() => (pendingSignIn = undefined)));
}

async function promptForKey() {
  const template = document.getElementById("sign-in-again");
  // The server had no keys when it sent this page.
  if (!template) return location.reload();
  const dialog = document.importNode(template.content.firstElementChild, true);
  const form = dialog.querySelector("form");
  form.addEventListener("submit", async (event) => {
    if (event.submitter?.formMethod === "dialog") return;
    event.preventDefault();
    try {
      const reply = await fetchOrThrow(form.action, { ...buildPostOptions(form), redirect: "manual" });
      if (reply.type !== "opaqueredirect") throw extractError(reply, await reply.text());
      dialog.close("signed in");
    } catch (error) {
      showProblem(form.querySelector("[role=alert]"), error);
    }
  });
  return Boolean(await showDialog(dialog));
}

/** Return the options that make `fetch` send a form as the browser would. */
export function buildPostOptions(form, submitter) {
  return { method: "POST", body: new URLSearchParams(new FormData(form, submitter)) };
}

export function showProblem(note, error) {
  Object.assign(note, { textContent: error.message, hidden: false });
}
