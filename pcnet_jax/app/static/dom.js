/** DOM helpers. They insert file and class names as text nodes, never as HTML. */

/** @param {string} id */
export const getElement = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/** @param {string} id */
export const getDialog = (id) => /** @type {HTMLDialogElement} */ (document.getElementById(id));

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, string | ((event: Event) => void)>} properties
 * @param {(Node | string)[]} children
 */
export function createElement(tag, properties = {}, ...children) {
  const element = document.createElement(tag);
  Object.assign(element, properties).append(...children);
  return element;
}

/** @param {string} colour */
export function createColourDot(colour) {
  const element = createElement("span", { className: "dot" });
  element.style.background = colour;
  return element;
}

/** @type {Record<import("./api.js").State, string>} */
export const STATE_LABELS = {
  new: "Not marked",
  suggested: "Suggested",
  draft: "Draft",
  confirmed: "Confirmed",
  unreadable: "Unreadable",
};

const MESSAGE_TIMEOUT_MILLISECONDS = 6000;
let messageTimer = 0;

/** Displays a string or an error's message for a few seconds. @param {unknown} content */
export function showMessage(content) {
  const message = getElement("message");
  message.textContent = content instanceof Error ? content.message : String(content);
  message.hidden = false;
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => {
    message.hidden = true;
  }, MESSAGE_TIMEOUT_MILLISECONDS);
}
