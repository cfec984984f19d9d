// Filters, sorts and lazily renders the cards that gallery.py embeds in the page.

/**
 * One class's instances in one image. Each range is a minimum and a maximum, in pixels.
 * @typedef {[label: number, count: number, maxScore: number, areaRange: number[], lengthRange: number[]]} ClassSummary
 */
/**
 * @typedef {object} Card
 * @property {string} name
 * @property {string} thumbnail The thumbnail's path, relative to the page.
 * @property {string} link The overlay's path, relative to the page.
 * @property {number | null} time A video frame's timestamp in seconds.
 * @property {boolean} reviewed
 * @property {ClassSummary[]} summaries
 */
/**
 * @typedef {object} Results
 * @property {Record<string, { name: string, colour: string }>} classes
 * @property { { length: number, unit: string } } pixelSize
 * @property {Card[]} cards
 */
/**
 * A card with its sort keys, which cover only the selected class if there is one.
 * @typedef { { card: Card, objectCount: number, maxScore: number, firstLabel: number } } Row
 */

const CARDS_PER_PAGE = 120;
// These exceed every score and label, so that an image without objects sorts last.
const MISSING_SCORE = 2;
const MISSING_LABEL = 1e6;

/** @type {Record<string, (a: Row, b: Row) => number>} */
const COMPARATORS = {
  name: () => 0, // the cards are embedded in this order
  "count-descending": (a, b) => b.objectCount - a.objectCount,
  "count-ascending": (a, b) => a.objectCount - b.objectCount,
  "score-descending": (a, b) => b.maxScore - a.maxScore,
  "score-ascending": (a, b) => (a.maxScore || MISSING_SCORE) - (b.maxScore || MISSING_SCORE),
  class: (a, b) => a.firstLabel - b.firstLabel,
};

/** @param {string} selector */
const getElement = (selector) => /** @type {HTMLInputElement} */ (document.querySelector(selector));

/** @type {Results} */
const results = JSON.parse(getElement("#results").textContent ?? "");
const sizeFormat = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });

/** @type {Row[]} */
let filteredRows = [];

/** @param {string} path */
const encodePath = (path) => path.toWellFormed().split("/").map(encodeURIComponent).join("/");

/**
 * @param {string} tagName
 * @param {object} properties
 */
const createElement = (tagName, properties = {}) => Object.assign(document.createElement(tagName), properties);

/**
 * Formats a range in the unit of the pixel size.
 * @param {number[]} range A minimum and a maximum, in pixels.
 * @param {1 | 2} exponent 1 for a length, and 2 for an area.
 */
function formatRange(range, exponent) {
  const { length, unit } = results.pixelSize;
  const distinctValues = new Set(range.map((value) => sizeFormat.format(value * length ** exponent)));
  return `${[...distinctValues].join("–")} ${unit}${exponent === 2 ? "²" : ""}`;
}

/** @param {Card} card */
function createCardElement(card) {
  const href = encodePath(card.link) + (card.time === null ? "" : `#t=${card.time}`);
  const link = createElement("a", { className: "card", title: card.name, href });
  link.append(
    createElement("img", { loading: "lazy", alt: "", src: encodePath(card.thumbnail) }),
    createElement("div", { className: "name", textContent: card.name }),
  );
  for (const [label, count, maxScore, areaRange, lengthRange] of card.summaries) {
    const { name, colour } = results.classes[label];
    const swatch = createElement("i");
    swatch.style.backgroundColor = colour;
    const classLine = createElement("div");
    classLine.append(swatch, `${count} × ${name}, ${card.reviewed ? "reviewed" : maxScore.toFixed(2)}`);
    const sizes = `area ${formatRange(areaRange, 2)}, length ${formatRange(lengthRange, 1)}`;
    link.append(classLine, createElement("div", { className: "sizes", textContent: sizes }));
  }
  if (!card.summaries.length) link.append(createElement("div", { textContent: "Nothing found" }));
  return link;
}

function appendNextPage() {
  const grid = getElement("main");
  const pageRows = filteredRows.slice(grid.childElementCount, grid.childElementCount + CARDS_PER_PAGE);
  grid.append(...pageRows.map((row) => createCardElement(row.card)));
}

/**
 * @param {Card} card
 * @param {number} selectedLabel 0 selects every class.
 * @returns {Row}
 */
function buildRow(card, selectedLabel) {
  const summaries = card.summaries.filter(([label]) => !selectedLabel || label === selectedLabel);
  return {
    card,
    objectCount: summaries.reduce((sum, [, count]) => sum + count, 0),
    maxScore: Math.max(0, ...summaries.map(([, , maxScore]) => maxScore)),
    firstLabel: summaries[0]?.[0] ?? MISSING_LABEL,
  };
}

function applyFilters() {
  const nameQuery = getElement("#name").value.toLowerCase();
  const selectedLabel = Number(getElement("#class").value);
  const minScore = Number(getElement("#score").value);
  const maxCount = Number(getElement("#max-count").value || Infinity);
  // Selecting a class hides the images without it, unless a count filter asks for them.
  const minCount = Number(getElement("#min-count").value || (selectedLabel && maxCount ? 1 : 0));
  filteredRows = results.cards
    .map((card) => buildRow(card, selectedLabel))
    .filter((row) => row.objectCount >= minCount && row.objectCount <= maxCount && row.maxScore >= minScore)
    .filter((row) => row.card.name.toLowerCase().includes(nameQuery))
    .sort(COMPARATORS[getElement("#order").value]);
  const objectCount = filteredRows.reduce((sum, row) => sum + row.objectCount, 0);
  getElement("#summary").textContent = `${filteredRows.length} of ${results.cards.length} images, ${objectCount} objects`;
  getElement("main").replaceChildren();
  appendNextPage();
}

for (const [label, { name }] of Object.entries(results.classes)) getElement("#class").append(new Option(name, label));

// The filters are saved in the history entry, because a browser restores form controls only after this script has run.
const controls = /** @type {HTMLInputElement[]} */ ([...document.querySelectorAll("header input, header select")]);
for (const control of controls) {
  control.autocomplete = "off";
  control.value = history.state?.[control.id] ?? control.value;
}
getElement("header").addEventListener("input", () => {
  history.replaceState(Object.fromEntries(controls.map(({ id, value }) => [id, value])), "");
  applyFilters();
  scrollTo(0, 0);
});
applyFilters();

const footerObserver = new IntersectionObserver(([entry]) => entry.isIntersecting && appendNextPage(), {
  rootMargin: "1500px",
});
footerObserver.observe(getElement("footer"));
