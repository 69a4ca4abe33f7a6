// Submits forms with fetch, so that their contents survive an error.

import { parseHtml, buildPostOptions, extractError, fetchWithSignIn, showProblem, readText } from "./requests.js";

function createErrorNote(error) {
  const note = Object.assign(document.createElement("p"), { className: "note bad", role: "alert" });
  showProblem(note, error);
  return note;
}

function buildMemberUrl(address, member) {
  const url = new URL(address);
  url.searchParams.set("member", member);
  url.searchParams.delete("group");
  return url;
}

export function setUpTrial(form) {
  const { member, rows } = form.elements;
  const outcome = form.querySelector("#outcome");
  let latestRequestId = 0;
  let memberLoaded = Promise.resolve();

  async function showMember() {
    const selected = member.value;
    const page = parseHtml(await readText(await fetchWithSignIn(buildMemberUrl(form.action, selected))));
    if (selected !== member.value) return;
    for (const part of document.querySelectorAll("[data-of-member]")) {
      part.replaceWith(page.getElementById(part.id));
    }
    // This replaces the sample, but not rows that the user has entered.
    rows.defaultValue = page.querySelector("#try textarea").defaultValue;
    history.replaceState(null, "", buildMemberUrl(location, selected));
  }

  member?.addEventListener("change", () => {
    latestRequestId++;
    outcome.replaceChildren();
    memberLoaded = showMember().catch((error) => outcome.replaceChildren(createErrorNote(error)));
  });

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const requestId = ++latestRequestId;
    outcome.replaceChildren();
    await memberLoaded;
    let nodes;
    try {
      const reply = await fetchWithSignIn(form.action, buildPostOptions(form, event.submitter));
      nodes = parseHtml(await readText(reply)).getElementById("outcome").children;
    } catch (error) {
      nodes = [createErrorNote(error)];
    }
    if (requestId === latestRequestId) outcome.replaceChildren(...nodes);
  });
}

export function setUpConfirmation(form) {
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    const button = form.querySelector("button");
    if (!button || button.disabled) return;
    button.disabled = true;
    try {
      const reply = await fetchWithSignIn(location.href, buildPostOptions(form));
      // Back then skips this confirmation, which no longer holds.
      if (reply.redirected) return location.replace(reply.url);
      const text = await reply.text();
      const page = parseHtml(text);
      if (!page.getElementById("confirm")) throw extractError(reply, text);
      document.querySelector("main").replaceWith(page.querySelector("main"));
      setUpConfirmation(document.getElementById("confirm"));
    } catch (error) {
      document.querySelector("main [role=alert]")?.remove();
      form.before(createErrorNote(error));
      button.disabled = false;
    }
  });
}
