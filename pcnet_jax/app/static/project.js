/** The page's copy of the whole directory's state, which polling keeps up to date. */

import { callApi } from "./api.js";

/** @import { Class, Row, Status } from "./api.js" */

export class Project {
  /** @type {Row[]} */ rows = [];
  /** @type {Class[]} */ classes = [];
  /** The class that the user selected last. @type {number | null} */
  selectedClassId = null;
  #revision = 0;
  #rowThreshold = 0;

  /** @param {{ names: string[], threshold: number }} description */
  constructor({ names, threshold }) {
    this.names = names;
    /** The probability threshold in per cent, a multiple of 5. */
    this.threshold = Math.min(95, Math.max(5, 5 * Math.round(20 * threshold)));
  }

  /** @param {string | undefined} name */
  findClass(name) {
    return this.classes.find((candidate) => candidate.name === name);
  }

  /** @param {string} name */
  getColour(name) {
    return this.findClass(name)?.colour ?? "#808080";
  }

  /** @param {string} state */
  countImages(state) {
    return this.rows.filter((row) => row.state === state).length;
  }

  /** @param {number} index */
  isUnconfirmed(index) {
    return !["confirmed", "unreadable"].includes(this.rows[index].state);
  }

  /** Stores `row` unless it is stale, since a poll's response may be older than an edit's. @param {Row} row */
  updateRow(row) {
    if (row.revision >= (this.rows[row.index]?.revision ?? 0)) this.rows[row.index] = row;
  }

  /** Polls the server for changes. @param {number[]} visible The indices of the images whose suggestions have priority. */
  async refresh(visible) {
    const { threshold } = this;
    /** @type {Status} */
    const status = await callApi("poll", { since: threshold === this.#rowThreshold ? this.#revision : 0, threshold, visible });
    this.#revision = status.revision;
    this.#rowThreshold = threshold;
    this.classes = status.classes;
    for (const row of status.rows) this.updateRow(row);
    if (!this.classes.some(({ id }) => id === this.selectedClassId)) this.selectedClassId = this.classes[0]?.id ?? null;
    return status;
  }
}
