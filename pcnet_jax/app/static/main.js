/** The entry point: creates the page's components, and binds buttons and keyboard shortcuts to them. */

import { callApi } from "./api.js";
import { getDialog, getElement } from "./dom.js";
import { Editor } from "./editor.js";
import { renderExportDialog, setUpExportDialog } from "./export_dialog.js";
import { listenForShortcuts } from "./keyboard.js";
import { Overview } from "./overview.js";
import { getHint, renderClasses, renderInstances, renderStatus } from "./panels.js";
import { PointerInput } from "./pointer.js";
import { Project } from "./project.js";

/** @import { Tool } from "./pointer.js" */

const POLL_MILLISECONDS = 250;
const KEYS_THAT_CANCEL_A_GESTURE = ["escape", "ctrl+z"];
const KEYS_THAT_FINISH_A_GESTURE = ["enter", "x", "arrowleft", "arrowright", "g", "w", "?", "n", "ctrl+y"];

/** @type {Tool} */
let tool = "click";
let isPanning = false;
/** Whether the user selected an instance after choosing a class. The brush then has that instance's class. */
let isSelectionNewerThanClass = false;

const projectInfo = await callApi("project");
const project = new Project(projectInfo);
const editor = new Editor(project, () => {
  renderInstances(project, viewer.snapshot, viewer.selectedId, (id) => selectInstance(() => id), (edit) => editor.editInstance(edit));
  renderActiveClass();
});
const { viewer } = editor;
const overview = new Overview(project, (index) => {
  setOverviewVisible(false);
  editor.openImage(index);
});
const pointer = new PointerInput(editor, getPointerSettings, () => {
  isSelectionNewerThanClass = true;
});
const isInOverview = () => document.body.classList.contains("overview");

/** Returns the class that is highlighted, and that the next edit uses. */
function getActiveClass() {
  const selectedClass = tool === "brush" && isSelectionNewerThanClass && project.findClass(editor.selectedInstance?.name);
  return selectedClass || project.classes.find(({ id }) => id === project.selectedClassId);
}

function getPointerSettings() {
  const { id = null, colour = "#808080" } = getActiveClass() ?? {};
  return { tool, isPanning, classId: id, colour, screenRadius: getElement("radius").valueAsNumber };
}

function renderActiveClass() {
  const activeClass = getActiveClass();
  renderClasses(project, activeClass?.id ?? null, selectClass, changeClass);
  getElement("hint").textContent = getHint(viewer.snapshot, editor.selectedInstance, tool, activeClass?.name ?? "object");
}

async function refreshPage() {
  const status = await project.refresh(overview.visibleIndices);
  renderActiveClass();
  renderStatus(project, status);
  renderExportDialog(project, status.export);
  if (!isInOverview()) editor.refreshSuggestion();
  else if (status.rows.length) overview.applyFilters();
}

let lastRefresh = Promise.resolve();
let isRefreshScheduled = false;

/** Runs one poll at a time, so that responses stay in order. */
function scheduleRefresh() {
  if (!isRefreshScheduled) {
    isRefreshScheduled = true;
    lastRefresh = lastRefresh.then(() => {
      isRefreshScheduled = false;
      return refreshPage().catch((error) => {
        getElement("activity").textContent = error.message;
        getElement("progress").hidden = true;
      });
    });
  }
  return lastRefresh;
}

/** @param {boolean} isVisible */
function setOverviewVisible(isVisible) {
  if (isInOverview() && overview.imageOrder.length) editor.imageOrder = overview.imageOrder;
  document.body.classList.toggle("overview", isVisible);
  getElement("show-overview").ariaPressed = `${isVisible}`;
  getElement("show-image").ariaPressed = `${!isVisible}`;
  overview.applyFilters();
}

/** @param {Tool} newTool */
function selectTool(newTool) {
  tool = newTool;
  getElement("brush-size").classList.toggle("invisible", tool === "click");
  for (const button of document.querySelectorAll("[data-tool]")) button.ariaPressed = `${button.getAttribute("data-tool") === tool}`;
  renderActiveClass();
}

/** @param {number} id */
function selectClass(id) {
  project.selectedClassId = id;
  isSelectionNewerThanClass = false;
  renderActiveClass();
}

/** @param {Parameters<Editor["enqueueSelection"]>[0]} getId */
function selectInstance(getId) {
  isSelectionNewerThanClass = true;
  editor.enqueueSelection(getId);
}

/** @param {number} offset */
function selectAdjacentInstance(offset) {
  selectInstance(({ instances }, selectedId) => {
    const index = selectedId === null ? Math.min(0, -offset) : instances.findIndex(({ id }) => id === selectedId);
    return instances.at((index + offset) % instances.length)?.id ?? null;
  });
}

/** Only a queued task may call this. */
async function reloadClasses() {
  await scheduleRefresh();
  await editor.reloadImage();
  overview.render();
}

/** @param {{ action: string, name: string }} command */
function changeClass(command) {
  editor.enqueue(async () => {
    await callApi("classes", command);
    await reloadClasses();
    if (command.action === "add") selectClass(project.classes[project.classes.length - 1].id);
    getDialog("welcome").close();
  });
}

/** @param {"undo" | "redo"} direction */
const stepHistory = (direction) => editor.stepHistory(direction, reloadClasses);

/** @param {number} percent */
function setThreshold(percent) {
  getElement("threshold").valueAsNumber = percent;
  project.threshold = getElement("threshold").valueAsNumber;
  getElement("threshold-value").value = (project.threshold / 100).toFixed(2);
  editor.refreshSuggestion();
  return scheduleRefresh();
}

/**
 * @param {string} key
 * @param {boolean} isDown
 */
function setHeldKey(key, isDown) {
  if (key === "h") viewer.areMasksVisible = !isDown;
  if (key === " ") isPanning = viewer.canvas.classList.toggle("panning", isDown);
  viewer.redraw(false);
}

/** @type {Record<string, (event: KeyboardEvent) => void>} */
const globalShortcuts = {
  g: () => setOverviewVisible(!isInOverview()),
  w: () => getDialog("export").showModal(),
  "?": () => getDialog("shortcuts").showModal(),
  n: () => getElement("add-class").querySelector("input")?.focus(),
  ",": () => setThreshold(project.threshold - 5),
  ".": () => setThreshold(project.threshold + 5),
  "ctrl+z": (event) => stepHistory(event.shiftKey ? "redo" : "undo"),
  "ctrl+y": () => stepHistory("redo"),
};

/** @type {Record<string, (event: KeyboardEvent) => void>} */
const editorShortcuts = {
  enter: (event) => event.repeat || editor.confirmImage("confirm"),
  x: (event) => event.repeat || editor.confirmImage("nothing"),
  arrowleft: () => editor.navigateBy(-1),
  arrowright: () => editor.navigateBy(1),
  arrowup: () => selectAdjacentInstance(-1),
  arrowdown: () => selectAdjacentInstance(1),
  escape: () => editor.enqueueSelection(() => null),
  delete: () => editor.editInstance({ action: "delete" }),
  backspace: () => editor.editInstance({ action: "delete" }),
  t: () => editor.editInstance({ action: "alternative" }),
  r: () => editor.editInstance({ action: "reclass", classId: getActiveClass()?.id }),
  c: () => selectTool("click"),
  b: () => selectTool("brush"),
  e: () => selectTool("erase"),
  "[": () => getElement("radius").stepDown(2),
  "]": () => getElement("radius").stepUp(2),
  "+": () => viewer.zoom(1.5),
  "=": () => viewer.zoom(1.5),
  "-": () => viewer.zoom(1 / 1.5),
  f: () => viewer.fitToCanvas(),
  h: () => setHeldKey("h", true),
  " ": () => setHeldKey(" ", true),
};

listenForShortcuts((key, event) => {
  if (pointer.hasGesture && KEYS_THAT_CANCEL_A_GESTURE.includes(key)) {
    pointer.cancelGesture();
    return true;
  }
  if (KEYS_THAT_FINISH_A_GESTURE.includes(key)) pointer.finishGesture();
  const shortcuts = { ...globalShortcuts, ...(!isInOverview() && editorShortcuts) };
  const numberedClass = project.classes[Number(key) - 1];
  if (numberedClass) selectClass(numberedClass.id);
  else if (Object.hasOwn(shortcuts, key)) shortcuts[key](event);
  else return false;
  return true;
});
addEventListener("keyup", (event) => setHeldKey(event.key.toLowerCase(), false));
addEventListener("blur", () => {
  pointer.finishGesture();
  for (const key of ["h", " "]) setHeldKey(key, false);
});
addEventListener("beforeunload", (event) => editor.isBusy && event.preventDefault());

/** @type {Record<string, () => void>} */
const buttonActions = {
  "show-image": () => setOverviewVisible(false),
  "show-overview": () => setOverviewVisible(true),
  "show-shortcuts": () => getDialog("shortcuts").showModal(),
  "show-export": () => getDialog("export").showModal(),
  undo: () => stepHistory("undo"),
  redo: () => stepHistory("redo"),
  previous: () => editor.navigateBy(-1),
  next: () => editor.navigateBy(1),
  nothing: () => editor.confirmImage("nothing"),
  confirm: () => editor.confirmImage("confirm"),
};
for (const [id, action] of Object.entries(buttonActions)) getElement(id).addEventListener("click", action);
for (const button of document.querySelectorAll("[data-tool]")) {
  button.addEventListener("click", () => selectTool(/** @type {Tool} */ (button.getAttribute("data-tool"))));
}
getElement("threshold").addEventListener("input", () => setThreshold(getElement("threshold").valueAsNumber));

for (const id of ["add-class", "first-class"]) {
  getElement(id).addEventListener("submit", (event) => {
    event.preventDefault();
    const input = /** @type {HTMLInputElement} */ (getElement(id).querySelector("input"));
    changeClass({ action: "add", name: input.value });
    input.value = "";
    input.blur();
  });
}

const waitForEdits = () => /** @type {Promise<void>} */ (new Promise((resolve) => editor.enqueue(() => void resolve())));
setUpExportDialog(project, projectInfo.export_settings, waitForEdits, scheduleRefresh);
document.title = `${projectInfo.title} · pcnet label`;
getElement("title").textContent = projectInfo.title;
getElement("labels-directory").textContent = projectInfo.labels;
await setThreshold(project.threshold);
editor.imageOrder = project.rows.map((row) => row.index);
editor.openImage((project.rows.find((row) => row.state === "draft") ?? project.rows.find((row) => row.state !== "confirmed"))?.index ?? 0);
if (!project.classes.length) getDialog("welcome").showModal();
setInterval(scheduleRefresh, POLL_MILLISECONDS);
