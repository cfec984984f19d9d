/**
 * The image on screen, and the queue that applies the user's actions in the order in which they began.
 *
 * The image changes only in a navigation task, and no edit is accepted while one is pending. An edit therefore always
 * runs on the image that was on screen when it began, however slowly the server responds.
 */

import { ApiError, callApi } from "./api.js";
import { getElement, showMessage, STATE_LABELS } from "./dom.js";
import { getImageUrl, loadImage, Viewer } from "./viewer.js";

/** @import { Snapshot } from "./api.js" */
/** @import { Project } from "./project.js" */
/** @typedef {{ action: string, classId?: number | null, selected?: number | null } & Record<string, unknown>} Edit */
/** @typedef {(current: Snapshot, selectedId: number | null) => Edit | undefined} EditBuilder */

/** @param {Snapshot | null} snapshot */
const isUnedited = (snapshot) => snapshot?.state === "new" || snapshot?.state === "suggested";

/**
 * Returns the question to ask before an action that probably is a mistake, or "".
 * @param {"confirm" | "nothing"} action
 * @param {Snapshot} snapshot
 */
function getConfirmationQuestion(action, { state, instances: { length } }) {
  if (action === "nothing" && state === "confirmed" && length) {
    return `Delete the ${length === 1 ? "confirmed object" : `${length} confirmed objects`}, and mark this image as empty?`;
  }
  return action === "confirm" && state === "draft" && !length ? "This draft has no objects. Confirm the image as empty?" : "";
}

export class Editor {
  /** The image indices that the arrow keys and Enter go through. @type {number[]} */
  imageOrder = [];
  #displayedIndex = 0;
  #requestedIndex = 0;
  #isNavigating = false;
  #navigationId = 0;
  #userNavigationCount = 0;
  #queue = Promise.resolve();
  #pendingCount = 0;
  #conflictCount = 0;
  /** @type {{ message: string } | null} */
  #lastFailure = null;
  #loadedState = { revision: 0, threshold: 0 };
  #project;
  #onChange;

  /**
   * @param {Project} project
   * @param {() => void} onChange Called when the instances or the selection change.
   */
  constructor(project, onChange) {
    this.#project = project;
    this.#onChange = onChange;
    const canvas = /** @type {HTMLCanvasElement} */ (document.getElementById("canvas"));
    const prepareView = () => callApi(`images/${this.#displayedIndex}/prepare`, { visible: this.viewer.visibleBox }).catch(() => {});
    /** @type {Viewer} */
    this.viewer = new Viewer(canvas, (name) => project.getColour(name), prepareView);
  }

  get isBusy() {
    return this.#pendingCount > 0;
  }

  get selectedInstance() {
    return this.viewer.snapshot?.instances.find(({ id }) => id === this.viewer.selectedId);
  }

  /** Runs `task` after all queued tasks, and displays its error if it fails. @param {() => Promise<unknown> | undefined} task */
  enqueue(task) {
    this.#pendingCount += 1;
    this.viewer.canvas.classList.add("busy");
    this.#queue = this.#queue.then(async () => {
      try {
        await task();
      } catch (error) {
        showMessage(error);
      }
      this.#pendingCount -= 1;
      this.viewer.canvas.classList.toggle("busy", this.isBusy);
    });
  }

  /** Only a queued task may call this. @param {number | null} id */
  setSelection(id) {
    const { viewer } = this;
    viewer.selectedId = viewer.snapshot?.instances.some((instance) => instance.id === id) ? id : null;
    viewer.redraw();
    this.#onChange();
  }

  /** @param {(current: Snapshot, selectedId: number | null) => number | null} getId */
  enqueueSelection(getId) {
    if (this.#isNavigating) return;
    this.enqueue(() => void (this.viewer.snapshot && this.setSelection(getId(this.viewer.snapshot, this.viewer.selectedId))));
  }

  #renderCaption() {
    const index = this.#isNavigating ? this.#requestedIndex : this.#displayedIndex;
    const position = this.imageOrder.indexOf(index) + 1;
    const state = this.viewer.snapshot?.state ?? "unreadable";
    getElement("image-name").textContent = `${position ? `${position} of ${this.imageOrder.length} · ` : ""}${this.#project.names[index]}`;
    const badge = this.#isNavigating ? { className: "badge", textContent: "Loading…" } : { className: `badge ${state}`, textContent: STATE_LABELS[state] };
    Object.assign(getElement("image-state"), badge);
    this.viewer.canvas.classList.toggle("loading", this.#isNavigating);
  }

  /**
   * @param {Snapshot | null} snapshot
   * @param {number | null} selectedId
   * @param {HTMLImageElement} [image] Required unless the image is already displayed.
   */
  #showSnapshot(snapshot, selectedId, image) {
    this.viewer.show(snapshot, image);
    if (snapshot) this.#project.updateRow(snapshot.row);
    getElement("image-error").hidden = Boolean(snapshot);
    this.#renderCaption();
    this.setSelection(selectedId);
  }

  /** Returns the unconfirmed images that follow `index` in `imageOrder`, wrapping around. @param {number} index */
  #listUpcomingImages(index) {
    const position = this.imageOrder.indexOf(index);
    const following = [...this.imageOrder.slice(position + 1), ...this.imageOrder.slice(0, Math.max(0, position))];
    return following.filter((other) => this.#project.isUnconfirmed(other));
  }

  /**
   * Fetches an image and its instances, and shows them if `isStillNeeded` holds by then.
   * @param {number} index
   * @param {number | null} selectedId
   * @param {() => boolean} isStillNeeded
   */
  async #loadImage(index, selectedId, isStillNeeded = () => true) {
    const { rows, threshold } = this.#project;
    const upcoming = this.#listUpcomingImages(index).slice(0, 2);
    const { revision } = rows[index];
    /** @type {Snapshot | null} */
    let snapshot = null;
    let image;
    try {
      snapshot = /** @type {Snapshot} */ (await callApi(`images/${index}/open`, { threshold, upcoming }));
      if (isStillNeeded()) image = await loadImage(getImageUrl(snapshot.row));
    } catch (error) {
      if (error instanceof ApiError && error.status === 0) throw error; // The server has stopped, so keep the displayed image.
      getElement("image-error").textContent = error instanceof Error ? error.message : "";
      snapshot = null;
    }
    if (!isStillNeeded()) return;
    this.#displayedIndex = index;
    this.#loadedState = { revision, threshold };
    this.#showSnapshot(snapshot, selectedId, image);
    if (upcoming.length) new Image().src = getImageUrl(rows[upcoming[0]]);
  }

  /** Only a queued task may call this. */
  reloadImage() {
    return this.#loadImage(this.#displayedIndex, this.viewer.selectedId);
  }

  /** Ends a navigation, unless a later one has replaced it. @param {number} navigationId */
  #endNavigation(navigationId) {
    if (navigationId !== this.#navigationId) return;
    this.#navigationId += 1;
    this.#isNavigating = false;
    this.#requestedIndex = this.#displayedIndex;
    this.#renderCaption();
  }

  /**
   * Queues a navigation, and returns its id. Of several pending navigations, only the last loads its image.
   * @param {number} index
   * @param {number | null} selectedId
   */
  #navigate(index, selectedId = null) {
    const navigationId = ++this.#navigationId;
    const isLatest = () => navigationId === this.#navigationId;
    this.#isNavigating = true;
    this.#requestedIndex = index;
    this.#renderCaption();
    this.enqueue(() => (isLatest() ? this.#loadImage(index, selectedId, isLatest).finally(() => this.#endNavigation(navigationId)) : undefined));
    return navigationId;
  }

  /** @param {number} index */
  openImage(index) {
    this.#userNavigationCount += 1;
    return this.#navigate(index);
  }

  /** Opens the image `offset` positions away in `imageOrder`, wrapping around. @param {number} offset */
  navigateBy(offset) {
    const position = this.imageOrder.indexOf(this.#requestedIndex);
    // From an image that the filter excludes, go to the first or the last image.
    const start = position < 0 && offset < 0 ? 0 : position;
    this.openImage(this.imageOrder.at((start + offset) % this.imageOrder.length) ?? this.#requestedIndex);
  }

  /** Shows a newer suggestion, unless the user has started to work on the one on screen. */
  refreshSuggestion() {
    const isNewThreshold = this.#loadedState.threshold !== this.#project.threshold;
    const isNewRevision = this.#loadedState.revision !== this.#project.rows[this.#displayedIndex]?.revision;
    const isOutdated = isNewThreshold || (isNewRevision && this.viewer.selectedId === null);
    if (this.isBusy || !isOutdated || !isUnedited(this.viewer.snapshot)) return;
    this.enqueue(() => this.#loadImage(this.#displayedIndex, null, () => this.#pendingCount === 1));
  }

  /**
   * Sends a change and shows whether it was saved.
   * @param {string} path
   * @param {object} body
   */
  async #postChange(path, body) {
    const indicator = getElement("saved");
    Object.assign(indicator, { className: "", textContent: "Saving…" });
    try {
      const response = await callApi(path, { ...body, threshold: this.#project.threshold });
      indicator.textContent = "Saved";
      return response;
    } catch (error) {
      const status = error instanceof ApiError ? error.status : 0;
      this.#lastFailure = /** @type {Error} */ (error);
      Object.assign(indicator, status === 400 ? { textContent: "" } : { className: "unsaved", textContent: "Your last change is not saved" });
      if (status === 409) {
        await this.reloadImage();
        this.#conflictCount += 1;
      }
      throw error;
    }
  }

  /**
   * @param {Snapshot} current
   * @param {Edit} edit
   */
  async #saveEdit(current, { classId, ...fields }) {
    const name = this.#project.classes.find(({ id }) => id === classId)?.name ?? "";
    const edit = { version: current.version, selected: this.viewer.selectedId, name, ...fields };
    const snapshot = await this.#postChange(`images/${current.index}/edit`, { edit });
    this.#showSnapshot(snapshot, snapshot.selected);
  }

  /** Returns whether an edit may start now, and notifies the user if a navigation prevents it. */
  #checkEditable() {
    if (this.#isNavigating) showMessage("That was not applied, because another image was still loading.");
    return !this.#isNavigating && Boolean(this.viewer.snapshot);
  }

  /**
   * Reserves the next position in the queue, for a gesture that starts now.
   * @returns {((build: EditBuilder | null) => void) | null} Completes the edit, or cancels it with null. `build` is
   *   called once all previous actions are applied.
   */
  beginEdit() {
    if (!this.#checkEditable()) return null;
    const conflictCount = this.#conflictCount;
    const visible = this.viewer.visibleBox;
    /** @type {PromiseWithResolvers<EditBuilder | null>} */
    const { promise, resolve } = Promise.withResolvers();
    this.enqueue(async () => {
      const build = await promise;
      const current = this.viewer.snapshot;
      // After a conflict, the instances are not those that the user saw.
      const edit = current && conflictCount === this.#conflictCount && build?.(current, this.viewer.selectedId);
      if (edit) await this.#saveEdit(current, { visible, ...edit });
    });
    return resolve;
  }

  /** Edits the selected instance, or the one that `edit.selected` names. @param {Edit} edit */
  editInstance(edit) {
    this.beginEdit()?.((_, selectedId) => ((edit.selected ?? selectedId) === null ? void showMessage("Select an object first.") : edit));
  }

  /** Confirms the image, and goes to the next unconfirmed one. @param {"confirm" | "nothing"} action */
  confirmImage(action) {
    if (!this.#checkEditable()) return;
    const initialSnapshot = this.viewer.snapshot;
    const lastFailure = this.#lastFailure;
    const [nextIndex] = this.#listUpcomingImages(this.#displayedIndex);
    const tryConfirm = async () => {
      const current = this.viewer.snapshot;
      if (!current) return false;
      if (lastFailure !== this.#lastFailure) throw new Error(`${this.#lastFailure?.message} The image was not confirmed.`);
      if (current.state === "suggested" && current !== initialSnapshot) throw new Error("The suggestion has changed. Check it, and confirm again.");
      const question = getConfirmationQuestion(action, current);
      if (question && !confirm(question)) return false;
      await this.#saveEdit(current, { action });
      return true;
    };
    this.enqueue(async () => {
      const isConfirmed = await tryConfirm().catch(showMessage);
      if (!isConfirmed) this.#endNavigation(navigationId);
      else if (nextIndex === undefined) this.#reportNoImageLeft();
    });
    const navigationId = nextIndex === undefined ? -1 : this.openImage(nextIndex);
  }

  #reportNoImageLeft() {
    const count = this.#project.rows.filter(({ index }) => this.#project.isUnconfirmed(index)).length;
    const remaining = `${count} other ${count === 1 ? "image is" : "images are"} not confirmed`;
    showMessage(count ? `No image is left under the overview's filter, but ${remaining}.` : "That was the last one. Write the results when you are ready.");
  }

  /**
   * Undoes or redoes the last action, and shows its image unless the user has navigated since.
   * @param {"undo" | "redo"} direction
   * @param {() => Promise<void>} onClassChange
   */
  stepHistory(direction, onClassChange) {
    const userNavigationCount = this.#userNavigationCount;
    this.enqueue(async () => {
      /** @type {{ message: string, snapshot: Snapshot | null }} */
      const { message, snapshot } = await this.#postChange("history", { direction });
      showMessage(message);
      if (!snapshot) return onClassChange();
      this.#project.updateRow(snapshot.row);
      const isOnScreen = snapshot.index === this.viewer.snapshot?.index;
      if (isOnScreen) this.#showSnapshot(snapshot, snapshot.selected);
      if (userNavigationCount !== this.#userNavigationCount) return;
      if (isOnScreen) this.#endNavigation(this.#navigationId);
      else this.#navigate(snapshot.index, snapshot.selected);
    });
  }
}
