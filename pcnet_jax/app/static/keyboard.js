/** Decides whether a key goes to the focused control or is a shortcut. */

const CONTROL_KEYS = {
  button: ["Enter", " "],
  "select, input": ["Enter", " ", "ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight", "Home", "End", "PageUp", "PageDown"],
};

/**
 * A text field or a dialog gets every key. Any other control gets its own keys only if Tab moved the focus to it, so
 * a control that was used with the mouse never takes a shortcut.
 * @param {(key: string, event: KeyboardEvent) => boolean} runShortcut Gets a key in lower case, such as "ctrl+z", and
 *   returns whether it is a shortcut.
 */
export function listenForShortcuts(runShortcut) {
  let isTabbing = false;
  addEventListener("pointerdown", () => {
    isTabbing = false;
  }, true);
  addEventListener("keydown", (event) => {
    const target = /** @type {HTMLElement} */ (event.target);
    isTabbing ||= event.key === "Tab";
    if (document.querySelector("dialog[open]") || ["Tab", "Shift"].includes(event.key)) return;
    if (target.matches("input:not([type])")) {
      if (event.key === "Escape") target.blur();
      return;
    }
    if (isTabbing && Object.entries(CONTROL_KEYS).some(([selector, keys]) => target.matches(selector) && keys.includes(event.key))) return;
    const hasControlKey = (event.ctrlKey || event.metaKey) && !event.altKey;
    // By default, a select element would jump to the option that starts with the key, and a slider would move.
    if (target.matches("select, input, button") && !hasControlKey && !/^F\d+$/.test(event.key)) event.preventDefault();
    target.blur();
    isTabbing = false;
    if (runShortcut(`${hasControlKey ? "ctrl+" : ""}${event.key.toLowerCase()}`, event)) event.preventDefault();
  });
}
