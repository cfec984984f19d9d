/** The dialog that exports the results. */

import { callApi } from "./api.js";
import { createElement, getElement } from "./dom.js";

/** @import { ExportSettings, ExportStatus } from "./api.js" */
/** @import { Project } from "./project.js" */

/**
 * @param {number} count
 * @param {string} noun
 */
const formatCount = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

/** @param {ExportStatus} status */
function describeStatus({ state, done, total, failure_count: failureCount }) {
  const failed = `${formatCount(failureCount, "image")} failed:`;
  return {
    idle: "",
    running: total ? `Writing: ${done} of ${total}` : "Preparing the model…",
    finished: failureCount ? `Wrote the results of ${done} of ${total} images. ${failed}` : `Wrote the results of ${formatCount(done, "image")}.`,
    cancelled: "Cancelled. The results are incomplete; Write continues where it stopped.",
    failed: "The results were not written.",
  }[state];
}

let renderedStatus = "";

/**
 * @param {Project} project
 * @param {ExportStatus} status
 */
export function renderExportDialog(project, status) {
  const [confirmedCount, draftCount, unreadableCount] = ["confirmed", "draft", "unreadable"].map((state) => project.countImages(state));
  const predictedCount = project.rows.length - confirmedCount - unreadableCount;
  const threshold = (project.threshold / 100).toFixed(2);
  getElement("export-summary").textContent =
    `Your labels are the result for ${formatCount(confirmedCount, "confirmed image")}. The model segments ${predictedCount} more, at a threshold of ${threshold}.`;
  getElement("export-warning").textContent = [
    draftCount ? `${formatCount(draftCount, "draft")} ${draftCount === 1 ? "is" : "are"} not confirmed, so your edits there are left out.` : "",
    unreadableCount ? `${formatCount(unreadableCount, "image")} cannot be read.` : "",
  ].join(" ").trim();

  if (renderedStatus === JSON.stringify(status)) return; // Rendering again would clear the user's text selection.
  renderedStatus = JSON.stringify(status);
  const { directory, state, failures, failure_count: failureCount, notices, command } = status;
  getElement("export-directory").textContent = directory;
  getElement("start-export").disabled = state === "running";
  getElement("cancel-export").hidden = state !== "running";
  getElement("export-status").textContent = describeStatus(status);
  const overflowLines = failureCount > failures.length ? [`and ${failureCount - failures.length} more`] : [];
  getElement("export-failures").replaceChildren(...[...failures, ...overflowLines].map((text) => createElement("li", {}, text)));
  getElement("export-notices").textContent = notices.join(" ");
  getElement("export-next").hidden = !command;
  getElement("export-command").textContent = command;
}

/**
 * @param {Project} project
 * @param {ExportSettings} settings The settings of the last export.
 * @param {() => Promise<void>} waitForEdits
 * @param {() => unknown} refresh
 */
export function setUpExportDialog(project, { formats = [], pixel_size: pixelSize = "" }, waitForEdits, refresh) {
  const form = /** @type {HTMLFormElement} */ (document.getElementById("export-form"));
  for (const input of form.querySelectorAll("input")) {
    if (input.name === "format") input.checked = formats.includes(input.value);
    else input.value = pixelSize;
  }
  const showError = (/** @type {Error | null} */ error) => {
    getElement("export-error").textContent = error?.message ?? "";
  };
  form.addEventListener("submit", async (event) => {
    if (event.submitter?.id !== "start-export") return;
    event.preventDefault();
    const formData = new FormData(form);
    showError(null);
    await waitForEdits();
    await callApi("export", { threshold: project.threshold, formats: formData.getAll("format"), pixel_size: formData.get("pixel_size") }).then(refresh, showError);
  });
  getElement("cancel-export").addEventListener("click", () => callApi("export/cancel", {}).catch(showError));
}
