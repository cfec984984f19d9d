/** The lists in the sidebar, and the status line. */

import { createColourDot, createElement, getElement } from "./dom.js";

/** @import { Instance, Snapshot, Status } from "./api.js" */
/** @import { Edit } from "./editor.js" */
/** @import { Project } from "./project.js" */

const MIN_SUFFICIENT_AGREEMENT = 0.85; // IoU of a confirmation with its suggestion

/**
 * @param {string} text
 * @param {string} title
 * @param {() => void} onClick
 */
function createIconButton(text, title, onClick) {
  const button = createElement("button", { title, ariaLabel: title }, text);
  button.addEventListener("click", (event) => {
    event.stopPropagation();
    onClick();
  });
  return button;
}

let renderedClasses = "";

/**
 * @param {Project} project
 * @param {number | null} activeId
 * @param {(id: number) => void} selectClass
 * @param {(command: { action: string, name: string } & Record<string, string>) => void} changeClass
 */
export function renderClasses(project, activeId, selectClass, changeClass) {
  const list = getElement("classes");
  if (renderedClasses !== JSON.stringify(project.classes)) {
    renderedClasses = JSON.stringify(project.classes);
    const items = project.classes.map(({ id, name, colour }, index) => {
      const picker = createElement("input", { type: "color", value: colour, title: "Colour", onclick: (event) => event.stopPropagation() });
      picker.addEventListener("change", () => changeClass({ action: "colour", name, colour: picker.value }));
      const renameClass = () => {
        const newName = prompt(`A new name for ${name}`, name);
        if (newName && newName !== name) changeClass({ action: "rename", name, new_name: newName });
      };
      const removeClass = () => {
        if (confirm(`Remove ${name}, and its objects in every image? Undo cannot revert this.`)) changeClass({ action: "remove", name });
      };
      return createElement(
        "li",
        { onclick: () => selectClass(id) },
        picker,
        createElement("span", { className: "name", title: name }, name),
        index < 9 ? createElement("kbd", {}, `${index + 1}`) : "",
        createIconButton("✎", "Rename", renameClass),
        createIconButton("✕", "Remove", removeClass),
      );
    });
    list.replaceChildren(...items);
    const filter = getElement("filter-class");
    const options = project.classes.map(({ name }) => new Option(name, name, false, name === filter.value));
    filter.replaceChildren(new Option("any", ""), ...options);
  }
  project.classes.forEach(({ id }, index) => {
    const item = list.children[index];
    if (id === activeId && !item.classList.contains("selected")) item.scrollIntoView({ block: "nearest" });
    item.classList.toggle("selected", id === activeId);
  });
}

/**
 * @param {Project} project
 * @param {Snapshot | null} snapshot
 * @param {number | null} selectedId
 * @param {(id: number) => void} selectInstance
 * @param {(edit: Edit) => void} editInstance
 */
export function renderInstances(project, snapshot, selectedId, selectInstance, editInstance) {
  const createClassSelect = (/** @type {Instance} */ { id, name }) => {
    const select = createElement("select", { ariaLabel: "Class", onclick: (event) => event.stopPropagation() });
    if (!project.findClass(name)) select.append(new Option(name, ""));
    select.append(...project.classes.map((option) => new Option(option.name, `${option.id}`, false, option.name === name)));
    select.addEventListener("change", () => editInstance({ action: "reclass", selected: id, classId: Number(select.value) }));
    return select;
  };
  const items = (snapshot?.instances ?? []).map((instance) => {
    const { id, name, area, suggested } = instance;
    return createElement(
      "li",
      { className: id === selectedId ? "selected" : "", onclick: () => selectInstance(id) },
      createColourDot(project.getColour(name)),
      id === selectedId ? createClassSelect(instance) : createElement("span", { className: "name", title: name }, name),
      createElement("span", { className: "note" }, suggested ? "suggested" : `${area.toLocaleString("en")} px`),
      createIconButton("✕", "Delete", () => editInstance({ action: "delete", selected: id })),
    );
  });
  getElement("instances").replaceChildren(...items);
  getElement("instances").querySelector(".selected")?.scrollIntoView({ block: "nearest" });
}

/**
 * @param {Snapshot | null} snapshot
 * @param {Instance | undefined} selected
 * @param {string} tool
 * @param {string} className The active class.
 */
export function getHint(snapshot, selected, tool, className) {
  if (tool === "erase") return selected ? "The eraser works on the selected object." : "The eraser works on all objects.";
  if (tool === "brush" && selected?.name === className) return "The brush adds to it, and the right button removes. Esc starts a new object.";
  if (tool === "brush") return `The brush starts a new ${className}.`;
  if (selected) return "Shift-click adds to it, and right-click removes. T tries another outline.";
  if (snapshot?.state === "suggested") return "Enter accepts this. Or click what is missing, and delete what is wrong.";
  if (snapshot?.state === "draft") return "Once every object is marked, confirm with Enter.";
  return snapshot?.state === "new" ? "Click each object, or drag a box round it. Zoom in on small ones." : "";
}

/** @param {Status} status */
function describeAdaptationSchedule({ learning: isAdapting, pending_confirmations: count }) {
  if (isAdapting) return "The model is adapting to your confirmations.";
  if (count === null) return "";
  return count ? `The model adapts after ${count} more ${count === 1 ? "confirmation" : "confirmations"}.` : "The model adapts next.";
}

/**
 * @param {Project} project
 * @param {Status} status
 */
export function renderStatus(project, status) {
  const { activity, learning: isAdapting, fresh: suggestedCount, failure, agreements } = status;
  const unlabelledCount = project.countImages("new") + project.countImages("suggested");
  const counts = ["confirmed", "draft", "suggested", "unreadable"].map((state) => `${project.countImages(state)} ${state}`);
  getElement("image-counts").textContent = [`${project.rows.length} images`, ...counts.filter((text) => !text.startsWith("0 "))].join(" · ");
  const isSuggesting = activity === "Suggesting" && !isAdapting;
  const task = isSuggesting ? `Suggesting: ${suggestedCount} of ${unlabelledCount}` : isAdapting ? "Adapting to the confirmed images" : activity;
  getElement("activity").textContent = failure || task;
  getElement("progress").hidden = !task || Boolean(failure);
  if (isSuggesting) getElement("progress").setAttribute("value", `${suggestedCount / Math.max(1, unlabelledCount)}`);
  else getElement("progress").removeAttribute("value");

  const percentages = agreements.map((agreement) => `${Math.round(100 * agreement)}%`).join(", ");
  const isSufficient = agreements.length >= 3 && agreements.every((agreement) => agreement >= MIN_SUFFICIENT_AGREEMENT);
  let text = project.countImages("confirmed") ? "Confirm one, to see how well they match." : "They start once you confirm an image.";
  if (percentages) text = `The last ones matched what you confirmed by ${percentages}.`;
  getElement("agreement").textContent = isSufficient ? `${text} Check the most uncertain in the overview; then you can stop.` : text;
  getElement("schedule").textContent = describeAdaptationSchedule(status);
}
