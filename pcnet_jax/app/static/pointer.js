/** Mouse, pen and touch gestures on the image. A gesture keeps the tool, class and brush size that it started with. */

import { showMessage } from "./dom.js";
import { findInstanceAt } from "./viewer.js";

/** @import { Snapshot } from "./api.js" */
/** @import { EditBuilder, Editor } from "./editor.js" */
/** @import { Point } from "./viewer.js" */
/** @typedef {"click" | "brush" | "erase"} Tool */
/** @typedef {{ tool: Tool, classId: number | null, colour: string, screenRadius: number, isPanning: boolean }} Settings */
/**
 * @typedef {object} Gesture
 * @property {number} pointerId
 * @property {Tool} tool
 * @property {"select" | "new" | "add" | "remove"} clickMode
 * @property {number | null} classId
 * @property {string} colour
 * @property {number} radius In pixels of the image.
 * @property {Snapshot} snapshot The snapshot that was displayed when the gesture started.
 * @property {Point} screenStart
 * @property {Point[]} path In pixels of the image.
 * @property {boolean} isDrag
 * @property {(build: EditBuilder | null) => void} complete
 */

// In screen pixels. A movement shorter than MIN_DRAG_DISTANCE counts as a click.
const [MIN_DRAG_DISTANCE, MIN_BOX_SIZE] = [12, 4];
const [LEFT_BUTTON, MIDDLE_BUTTON, RIGHT_BUTTON] = [0, 1, 2];

/**
 * @param {PointerEvent} event
 * @returns {Gesture["clickMode"]}
 */
function getClickMode({ button, altKey, shiftKey, ctrlKey, metaKey }) {
  if (button === RIGHT_BUTTON || altKey) return "remove";
  if (shiftKey) return "add";
  return ctrlKey || metaKey ? "new" : "select";
}

export class PointerInput {
  /** @type {Gesture | null} */
  #gesture = null;
  /** The pointer's last position on the screen while it pans. @type {Point | null} */
  #panPosition = null;
  #editor;
  #viewer;
  #getSettings;
  #onSelect;

  /**
   * @param {Editor} editor
   * @param {() => Settings} getSettings
   * @param {() => void} onSelect Called when a click may select an instance.
   */
  constructor(editor, getSettings, onSelect) {
    this.#editor = editor;
    this.#viewer = editor.viewer;
    this.#getSettings = getSettings;
    this.#onSelect = onSelect;
    const { canvas } = editor.viewer;
    canvas.addEventListener("pointerdown", (event) => this.#handlePointerDown(event));
    canvas.addEventListener("pointermove", (event) => this.#handlePointerMove(event));
    // The capture ends with the release of the last button, and also if the release is never reported.
    for (const type of /** @type {const} */ (["pointerup", "lostpointercapture"])) {
      canvas.addEventListener(type, ({ pointerId }) => this.#isOtherPointer(pointerId) || this.finishGesture());
    }
    canvas.addEventListener("pointercancel", () => this.cancelGesture());
    canvas.addEventListener("pointerleave", () => this.#gesture || this.#drawPreview(null));
    canvas.addEventListener("contextmenu", (event) => event.preventDefault());
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      const pixels = event.deltaY * (event.deltaMode ? 33 : 1);
      // A pinch arrives as a small wheel movement with Ctrl.
      this.#viewer.zoom(Math.exp(-pixels / (event.ctrlKey ? 100 : 400)), this.#getScreenPosition(event));
    });
  }

  get hasGesture() {
    return this.#gesture !== null;
  }

  /** @param {number} pointerId */
  #isOtherPointer(pointerId) {
    return this.#gesture !== null && this.#gesture.pointerId !== pointerId;
  }

  /**
   * @param {MouseEvent} event
   * @returns {Point}
   */
  #getScreenPosition(event) {
    const { left, top } = this.#viewer.canvas.getBoundingClientRect();
    return [event.clientX - left, event.clientY - top];
  }

  /** Returns the current settings, with the brush radius in pixels of the image. */
  #getToolState() {
    const { screenRadius, ...settings } = this.#getSettings();
    return { ...settings, radius: Math.max(0.5, screenRadius / this.#viewer.scale) };
  }

  /** @param {Point | null} cursor In pixels of the image. */
  #drawPreview(cursor) {
    const viewer = this.#viewer;
    const gesture = this.#gesture;
    const { tool, radius, colour } = gesture ?? this.#getToolState();
    const style = { radius, colour: tool === "erase" ? "#ffffff" : colour };
    if (cursor && tool !== "click") viewer.gesturePreview = { ...style, cursor, stroke: gesture?.path };
    else if (cursor && gesture?.isDrag) viewer.gesturePreview = { ...style, box: [gesture.path[0], cursor] };
    else if (viewer.gesturePreview) viewer.gesturePreview = null;
    else return;
    viewer.redraw(false);
  }

  /** @param {PointerEvent} event */
  #handlePointerDown(event) {
    if (this.#gesture) return;
    const screenStart = this.#getScreenPosition(event);
    const { isPanning, ...state } = this.#getToolState();
    const { snapshot } = this.#viewer;
    this.#viewer.canvas.setPointerCapture(event.pointerId);
    if (isPanning || event.button === MIDDLE_BUTTON) this.#panPosition = screenStart;
    const complete = !this.#panPosition && [LEFT_BUTTON, RIGHT_BUTTON].includes(event.button) && this.#editor.beginEdit();
    if (!complete || !snapshot) return;
    const clickMode = getClickMode(event);
    const path = [this.#viewer.toImagePoint(screenStart)];
    const tool = state.tool === "brush" && clickMode === "remove" ? "erase" : state.tool;
    this.#gesture = { ...state, tool, pointerId: event.pointerId, clickMode, snapshot, screenStart, path, isDrag: false, complete };
    this.#viewer.canvas.classList.add("drawing");
    this.#drawPreview(path[0]);
  }

  /** @param {PointerEvent} event */
  #handlePointerMove(event) {
    if (this.#isOtherPointer(event.pointerId)) return;
    const gesture = this.#gesture;
    const [x, y] = this.#getScreenPosition(event);
    if (this.#panPosition) {
      this.#viewer.pan(x - this.#panPosition[0], y - this.#panPosition[1]);
      this.#panPosition = [x, y];
    }
    const point = this.#viewer.toImagePoint([x, y]);
    if (gesture) {
      const distance = Math.hypot(x - gesture.screenStart[0], y - gesture.screenStart[1]);
      gesture.isDrag = gesture.clickMode !== "remove" && distance >= MIN_DRAG_DISTANCE;
      gesture.path.push(point);
    }
    this.#drawPreview(point);
  }

  /** @param {(gesture: Gesture) => EditBuilder | null} getBuilder */
  #endGesture(getBuilder) {
    const gesture = this.#gesture;
    this.#gesture = null;
    this.#panPosition = null;
    if (!gesture) return;
    this.#viewer.canvas.classList.remove("drawing");
    this.#drawPreview(gesture.path.at(-1) ?? null);
    gesture.complete(getBuilder(gesture));
  }

  cancelGesture() {
    this.#endGesture(() => null);
  }

  /** Applies the gesture as far as it has been drawn. */
  finishGesture() {
    this.#endGesture((gesture) => {
      const { tool, classId, path, radius } = gesture;
      if (tool !== "click") return () => ({ action: tool, classId, points: path, radius });
      return gesture.isDrag ? this.#buildBoxEdit(gesture) : this.#buildClickEdit(gesture);
    });
  }

  /**
   * @param {Gesture} gesture
   * @returns {EditBuilder | null}
   */
  #buildBoxEdit({ path, snapshot, classId }) {
    const [[left, right], [top, bottom]] = [snapshot.width, snapshot.height].map((size, axis) =>
      [path[0], path[path.length - 1]].map((point) => Math.min(size, Math.max(0, point[axis]))).sort((a, b) => a - b),
    );
    if (Math.min(right - left, bottom - top) * this.#viewer.scale >= MIN_BOX_SIZE) {
      return () => ({ action: "outline", classId, box: [left, top, right, bottom] });
    }
    showMessage("That box is too thin, or outside the image. Zoom in, or use the brush.");
    return null;
  }

  /**
   * @param {Gesture} gesture
   * @returns {EditBuilder}
   */
  #buildClickEdit({ path: [point], snapshot, clickMode, classId }) {
    const isInImage = point[0] >= 0 && point[1] >= 0 && point[0] < snapshot.width && point[1] < snapshot.height;
    const displayedId = findInstanceAt(snapshot, point)?.id;
    if (clickMode === "select") this.#onSelect();
    return (current, selectedId) => {
      // The instance that the user saw there, or else one that a pending edit has put there.
      const clickedId = (current.instances.find(({ id }) => id === displayedId) ?? findInstanceAt(current, point))?.id ?? null;
      if (!isInImage) return void this.#editor.setSelection(null);
      if (clickMode === "select" && clickedId !== null) return void this.#editor.setSelection(clickedId);
      if (clickMode !== "remove") return { action: clickMode === "add" && selectedId !== null ? "add" : "outline", classId, points: [point] };
      const selected = selectedId ?? clickedId;
      return selected === null ? void showMessage("Select an object first.") : { action: "remove", points: [point], selected };
    };
  }
}
