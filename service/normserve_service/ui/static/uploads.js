// The form that fits or imports a file.

import { showDialog, parseHtml, fetchWithSignIn, root, showProblem, readText } from "./requests.js";

const fetchJson = async (url, options) => JSON.parse(await readText(await fetchWithSignIn(url, options)));

function suggestName(file) {
  const stem = file.name.replace(/(\.[a-z]\w*)+$/i, "").normalize("NFKD").replace(/\p{M}/gu, "");
  return stem.replace(/[^\w.-]+/g, "-").replace(/^[._-]+|-+$/g, "").slice(0, 128);
}

export function setUpUpload(form) {
  const { file, name, kind, options } = form.elements;
  const problem = form.querySelector("[role=alert]");
  const button = form.querySelector("button");
  let suggestedName = "";
  let isKindChosen = false;
  // A promise of the server's detection result for the selected file.
  let detection;

  async function detectFileType() {
    const [selected] = file.files;
    const body = selected.slice(0, Number(form.dataset.prefixBytes));
    const fileType = await fetchJson(`${root}/ui/recognize`, { method: "POST", body });
    if (selected !== file.files[0]) return fileType;
    if (!isKindChosen && fileType.is_data === !kind.value) {
      kind.value = fileType.is_data ? kind.options[0].value : "";
    }
    options.placeholder = fileType.is_data ? "select=age, income" : "mode=mean_std";
    return fileType;
  }

  function handleFileChange() {
    const [selected] = file.files;
    if (!selected) return;
    form.querySelector("[data-chosen]").textContent = selected.name;
    if (!name.value || name.value === suggestedName) name.value = suggestedName = suggestName(selected);
    problem.hidden = true;
    isKindChosen = false;
    detection = detectFileType();
    detection.catch((error) => showProblem(problem, error));
  }

  /** Upload the file. Return the new version, or undefined if the user cancels. */
  async function uploadFile() {
    const { is_gzip: isGzip } = await detection.catch(() => (detection = detectFileType()));
    const query = new URLSearchParams({ kind: kind.value, options: options.value });
    const plan = await fetchJson(`${root}/ui/normalizers/${name.value}/add?${query}`);
    if (plan.question) {
      const confirmedName = await showDialog(parseHtml(plan.question).querySelector("dialog"));
      if (!confirmedName) return name.select();
      if (confirmedName !== name.value) {
        name.value = confirmedName;
        return uploadFile();
      }
    }
    button.textContent = plan.method === "POST" ? "Fitting…" : "Importing…";
    // Browsers guess the type from the file's name, so let the server detect it from the content.
    const headers = { "Content-Type": "application/octet-stream" };
    if (isGzip) headers["Content-Encoding"] = "gzip";
    return fetchJson(plan.url, { method: plan.method, headers, body: file.files[0] });
  }

  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (button.disabled) return;
    button.disabled = problem.hidden = true;
    const added = await uploadFile().catch((error) => showProblem(problem, error));
    // The button stays disabled while the next page loads, or a second click would add the file again.
    if (added) return location.assign(`${root}/ui/normalizers/${added.name}@${added.version}`);
    button.disabled = false;
    button.textContent = "Add";
  });

  file.addEventListener("change", handleFileChange);
  kind.addEventListener("change", () => (isKindChosen = true));
  document.addEventListener("dragover", (event) => {
    event.preventDefault();
    form.classList.add("dragging");
  });
  document.addEventListener("dragleave", () => form.classList.remove("dragging"));
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    form.classList.remove("dragging");
    const { files } = event.dataTransfer;
    if (!files.length || button.disabled) return;
    if (files.length > 1) return showProblem(problem, new Error("Drop one file at a time."));
    file.files = files;
    handleFileChange();
    button.focus();
  });
  // A file may have been chosen before this script had loaded.
  handleFileChange();
}
