/** The thumbnail grid. It is virtualised: only the visible cards are in the DOM, so scrolling does not depend on the image count. */

import { createColourDot, createElement, getElement, STATE_LABELS } from "./dom.js";

/** @import { Project } from "./project.js" */
/** @typedef {{ element: HTMLElement, renderedKey: string }} Card `renderedKey` identifies the content last rendered. */

// In CSS pixels.
const MIN_CARD_WIDTH = 215;
const CARD_GAP = 12;
const CAPTION_HEIGHT = 48;

export class Overview {
  /** The indices of the images that pass the filters, in the selected order. @type {number[]} */
  imageOrder = [];
  /** The indices of the images whose cards are in the viewport. @type {number[]} */
  visibleIndices = [];
  /** @type {Map<number, Card>} */
  #cards = new Map();
  #project;
  #openImage;

  /**
   * @param {Project} project
   * @param {(index: number) => void} openImage Called when a card is clicked.
   */
  constructor(project, openImage) {
    this.#project = project;
    this.#openImage = openImage;
    getElement("overview").addEventListener("scroll", () => this.render());
    new ResizeObserver(() => this.render()).observe(getElement("overview"));
    for (const id of ["filter-state", "filter-class", "order"]) {
      getElement(id).addEventListener("change", () => {
        getElement("overview").scrollTop = 0;
        this.applyFilters();
      });
    }
  }

  /** Recomputes `imageOrder` from the filter and sort controls, and renders the grid. */
  applyFilters() {
    const state = getElement("filter-state").value;
    const className = getElement("filter-class").value;
    const rows = this.#project.rows
      .filter((row) => (state === "unconfirmed" ? row.state !== "confirmed" : !state || row.state === state))
      .filter((row) => !className || Object.hasOwn(row.counts, className));
    if (getElement("order").value === "uncertainty") rows.sort((a, b) => (b.uncertainty ?? -1) - (a.uncertainty ?? -1));
    this.imageOrder = rows.map((row) => row.index);
    this.render();
  }

  /** Positions the cards that are in the viewport, and removes the others. */
  render() {
    const { clientWidth, clientHeight, scrollTop } = getElement("overview");
    this.visibleIndices = [];
    if (!clientWidth) return;
    const columnCount = Math.max(1, Math.floor((clientWidth - CARD_GAP) / (MIN_CARD_WIDTH + CARD_GAP)));
    const width = (clientWidth - CARD_GAP) / columnCount - CARD_GAP;
    const height = 0.75 * width + CAPTION_HEIGHT;
    const rowHeight = height + CARD_GAP;
    getElement("cards").style.height = `${Math.ceil(this.imageOrder.length / columnCount) * rowHeight + CARD_GAP}px`;
    const start = Math.floor(scrollTop / rowHeight) * columnCount;
    const visibleRowCount = Math.ceil(clientHeight / rowHeight) + 1;
    this.visibleIndices = this.imageOrder.slice(start, start + visibleRowCount * columnCount);
    for (const [index, { element }] of this.#cards) {
      if (this.visibleIndices.includes(index)) continue;
      for (const image of element.querySelectorAll("img")) image.removeAttribute("src"); // This aborts its request.
      element.remove();
      this.#cards.delete(index);
    }
    this.visibleIndices.forEach((index, offset) => {
      const left = CARD_GAP + (offset % columnCount) * (width + CARD_GAP);
      const top = CARD_GAP + Math.floor((start + offset) / columnCount) * rowHeight;
      const card = this.#cards.get(index) ?? this.#createCard(index);
      this.#updateCard(card, index);
      Object.assign(card.element.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
    });
  }

  /**
   * Adds a card with a thumbnail, and with an empty overlay, counts and badge.
   * @param {number} index
   * @returns {Card}
   */
  #createCard(index) {
    const { names, rows } = this.#project;
    const element = createElement(
      "button",
      { onclick: () => this.#openImage(index) },
      createElement("img", { alt: "", src: `api/images/${index}/thumbnail?version=${rows[index].file_version}` }),
      createElement("img", { alt: "" }),
      createElement("span", { className: "name" }, names[index]),
      createElement("span", { className: "counts" }),
      createElement("span"),
    );
    const card = { element, renderedKey: "" };
    this.#cards.set(index, card);
    getElement("cards").append(element);
    return card;
  }

  /**
   * Renders the card's overlay, counts and badge, if they have changed.
   * @param {Card} card
   * @param {number} index
   */
  #updateCard(card, index) {
    const { names, rows, threshold, classes } = this.#project;
    const row = rows[index];
    const colours = classes.map(({ colour }) => colour.slice(1)).join("");
    // The server ignores `version`, which makes the browser fetch the overlay again after a change.
    const overlayUrl = `api/images/${index}/overlay?threshold=${row.state === "suggested" ? threshold : 50}&version=${row.revision}${colours}`;
    const key = overlayUrl + JSON.stringify(row.counts);
    if (card.renderedKey === key) return;
    card.renderedKey = key;
    const [, overlay, , counts, badge] = card.element.children;
    const hasOverlay = row.state !== "new" && row.state !== "unreadable";
    Object.assign(overlay, { hidden: !hasOverlay }, hasOverlay ? { src: overlayUrl } : {});
    const classCounts = Object.entries(row.counts);
    counts.replaceChildren(...classCounts.flatMap(([name, count]) => [createColourDot(this.#project.getColour(name)), `${count}`]));
    if (hasOverlay && !classCounts.length) counts.append("Nothing");
    Object.assign(badge, { className: `badge ${row.state}`, textContent: STATE_LABELS[row.state] });
    card.element.className = `card ${row.state}`;
    card.element.title = row.error ?? [names[index], ...classCounts.map(([name, count]) => `${count} × ${name}`)].join("\n");
  }
}
