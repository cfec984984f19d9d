/** Draws the image and its instances on a canvas, with zoom and pan. */

/** @import { Instance, Row, Snapshot } from "./api.js" */
/** @typedef {[number, number]} Point */
/** @typedef {{ box?: Point[], stroke?: Point[], cursor?: Point, radius: number, colour: string }} GesturePreview */

const MAX_SCALE = 40; // screen pixels per image pixel
const VIEWPORT_DEBOUNCE_MILLISECONDS = 200;

const getContext = (canvas = document.createElement("canvas")) => /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));

/** @param {Row} row */
export const getImageUrl = (row) => `api/images/${row.index}/pixels?version=${row.file_version}`;

/** @param {string} url */
export async function loadImage(url) {
  const image = new Image();
  image.src = url;
  await image.decode();
  return image;
}

/** @type {WeakMap<Instance, Path2D>} */
const pathCache = new WeakMap();

/** Returns the path through the centres of the polygons' boundary pixels. Its fill and its stroke together cover the mask. @param {Instance} instance */
function getPath(instance) {
  const cached = pathCache.get(instance);
  if (cached) return cached;
  const path = new Path2D();
  for (const points of instance.polygons) {
    path.moveTo(points[0] + 0.5, points[1] + 0.5);
    for (let i = 2; i < points.length; i += 2) path.lineTo(points[i] + 0.5, points[i + 1] + 0.5);
    path.lineTo(points[0] + 0.501, points[1] + 0.5);
    path.closePath();
  }
  pathCache.set(instance, path);
  return path;
}

/**
 * Returns the front-most instance at a point of the image.
 * @param {Snapshot} snapshot
 * @param {Point} point
 */
export function findInstanceAt({ instances }, point) {
  const hitTester = Object.assign(getContext(), { lineCap: "round", lineJoin: "round" });
  const [x, y] = point.map((value) => Math.floor(value) + 0.5); // The path is exact only at pixel centres.
  return instances.findLast((instance) => hitTester.isPointInPath(getPath(instance), x, y, "evenodd") || hitTester.isPointInStroke(getPath(instance), x, y));
}

/** @param {string} colour */
function createHatchPattern(colour) {
  const tile = getContext(Object.assign(document.createElement("canvas"), { width: 12, height: 12 }));
  Object.assign(tile, { strokeStyle: colour, lineWidth: 3.5 });
  tile.stroke(new Path2D("M-6 6L6 -6M-6 18L18 -6M6 18L18 6"));
  return /** @type {CanvasPattern} */ (tile.createPattern(tile.canvas, "repeat"));
}

export class Viewer {
  /** @type {Snapshot | null} */ snapshot = null;
  /** @type {number | null} */ selectedId = null;
  /** @type {GesturePreview | null} */ gesturePreview = null;
  areMasksVisible = true;
  scale = 1;
  /** The position of the image's top left corner on the canvas. @type {Point} */
  #origin = [0, 0];
  #isFitted = true;
  /** @type {HTMLImageElement | null} */ #image = null;
  /** @type {{ image: HTMLImageElement, box: number[] } | null} */ #detailCrop = null;
  #fillLayer = getContext();
  #outlineLayer = getContext();
  #areLayersStale = true;
  #animationFrameId = 0;
  #debounceTimer = 0;
  #context;
  #getColour;
  #onViewportChanged;

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {(name: string) => string} getColour
   * @param {() => void} onViewportChanged Called once zooming or panning has stopped.
   */
  constructor(canvas, getColour, onViewportChanged) {
    this.canvas = canvas;
    this.#context = getContext(canvas);
    this.#getColour = getColour;
    this.#onViewportChanged = onViewportChanged;
    new ResizeObserver(() => (this.#isFitted ? this.fitToCanvas() : this.redraw())).observe(canvas);
  }

  /**
   * @param {Snapshot | null} snapshot
   * @param {HTMLImageElement} [image] The snapshot's pixels, if they may differ from those on screen.
   */
  show(snapshot, image) {
    if (image && image.src !== this.#image?.src) {
      this.#image = image;
      this.#detailCrop = null;
      this.#isFitted = true;
    }
    this.snapshot = snapshot;
    if (this.#isFitted) this.fitToCanvas();
    this.redraw();
  }

  fitToCanvas() {
    const { clientWidth, clientHeight } = this.canvas;
    if (!this.snapshot || !clientWidth) return;
    const { width, height } = this.snapshot;
    this.scale = Math.min((clientWidth - 16) / width, (clientHeight - 16) / height);
    this.#origin = [(clientWidth - this.scale * width) / 2, (clientHeight - this.scale * height) / 2];
    this.#isFitted = true;
    this.redraw();
  }

  /**
   * @param {number} factor
   * @param {Point} anchor The point that stays fixed, in canvas pixels.
   */
  zoom(factor, anchor = [this.canvas.clientWidth / 2, this.canvas.clientHeight / 2]) {
    if (!this.snapshot) return;
    const [x, y] = this.toImagePoint(anchor);
    this.scale = Math.min(MAX_SCALE, Math.max(100 / Math.max(this.snapshot.width, this.snapshot.height), this.scale * factor));
    this.#origin = [anchor[0] - x * this.scale, anchor[1] - y * this.scale];
    this.pan(0, 0);
  }

  /**
   * Moves the image by an offset in canvas pixels.
   * @param {number} deltaX
   * @param {number} deltaY
   */
  pan(deltaX, deltaY) {
    this.#origin = [this.#origin[0] + deltaX, this.#origin[1] + deltaY];
    this.#isFitted = false;
    this.redraw();
    clearTimeout(this.#debounceTimer);
    this.#debounceTimer = setTimeout(() => {
      this.#loadDetailCrop().catch(() => {});
      this.#onViewportChanged();
    }, VIEWPORT_DEBOUNCE_MILLISECONDS);
  }

  /**
   * @param {Point} canvasPoint
   * @returns {Point}
   */
  toImagePoint([x, y]) {
    return [(x - this.#origin[0]) / this.scale, (y - this.#origin[1]) / this.scale];
  }

  /** The part of the image on screen, as x0, y0, x1, y1. */
  get visibleBox() {
    const corners = [...this.toImagePoint([0, 0]), ...this.toImagePoint([this.canvas.clientWidth, this.canvas.clientHeight])];
    const imageSize = [this.snapshot?.width ?? 1, this.snapshot?.height ?? 1];
    return corners.map((value, i) => Math.min(imageSize[i % 2], Math.max(0, i < 2 ? Math.floor(value) : Math.ceil(value))));
  }

  /** Fetches the visible crop at a higher resolution, if the server downsampled the image. */
  async #loadDetailCrop() {
    const { snapshot, visibleBox: box } = this;
    const baseImage = this.#image;
    if (!snapshot || !baseImage || baseImage.width >= Math.min(snapshot.width, snapshot.width * this.scale * devicePixelRatio)) return;
    const image = await loadImage(`${getImageUrl(snapshot.row)}&${box.map((value) => `box=${value}`).join("&")}`);
    if (baseImage === this.#image) this.#detailCrop = { image, box };
    this.redraw(false);
  }

  /** Schedules a repaint. @param {boolean} invalidateLayers Whether the mask layers must be drawn again too. */
  redraw(invalidateLayers = true) {
    this.#areLayersStale ||= invalidateLayers;
    cancelAnimationFrame(this.#animationFrameId);
    this.#animationFrameId = requestAnimationFrame(() => this.#draw());
  }

  /** Clears `layer`, and sets its transform so that coordinates are image pixels. @param {CanvasRenderingContext2D} layer */
  #resetLayer(layer) {
    const ratio = devicePixelRatio;
    const [left, top] = this.#origin;
    layer.canvas.width = Math.max(1, Math.round(this.canvas.clientWidth * ratio));
    layer.canvas.height = Math.max(1, Math.round(this.canvas.clientHeight * ratio));
    layer.setTransform(ratio * this.scale, 0, 0, ratio * this.scale, ratio * left, ratio * top);
    layer.lineJoin = "round";
    layer.lineCap = "round";
  }

  /** @param {Snapshot} snapshot */
  #drawLayers(snapshot) {
    const fills = this.#fillLayer;
    const outlines = this.#outlineLayer;
    this.#resetLayer(fills);
    this.#resetLayer(outlines);
    /** @type {Map<string, CanvasPattern>} */
    const patterns = new Map();
    for (const instance of snapshot.instances) {
      const path = getPath(instance);
      const colour = this.#getColour(instance.name);
      const isSelected = instance.id === this.selectedId;
      /** @type {(layer: CanvasRenderingContext2D, style: string | CanvasPattern) => void} */
      const fillInstance = (layer, style) => {
        Object.assign(layer, { fillStyle: style, strokeStyle: style, lineWidth: 1 });
        layer.fill(path, "evenodd");
        layer.stroke(path);
      };
      if (instance.suggested && !patterns.has(colour)) patterns.set(colour, createHatchPattern(colour));
      patterns.get(colour)?.setTransform(new DOMMatrix().scale(1 / this.scale));
      fillInstance(fills, (instance.suggested && patterns.get(colour)) || colour);
      // The outline is a wide stroke minus the instance, so it hides no instance pixel and no seam between polygons shows.
      Object.assign(outlines, { globalCompositeOperation: "source-over", strokeStyle: isSelected ? "white" : colour });
      outlines.lineWidth = 1 + (isSelected ? 5 : 3.5) / this.scale;
      outlines.stroke(path);
      outlines.globalCompositeOperation = "destination-out";
      fillInstance(outlines, "black");
    }
    this.#drawOccludedOutline(snapshot);
    this.#areLayersStale = false;
  }

  /** Outlines the selected instance where others cover it. @param {Snapshot} snapshot */
  #drawOccludedOutline({ instances }) {
    const index = instances.findIndex(({ id }) => id === this.selectedId);
    if (index < 0 || index === instances.length - 1) return;
    const layer = this.#outlineLayer;
    layer.save();
    const covering = new Path2D();
    for (const instance of instances.slice(index + 1)) covering.addPath(getPath(instance));
    layer.clip(covering);
    Object.assign(layer, { globalCompositeOperation: "source-over", strokeStyle: "white", lineWidth: 1.5 / this.scale });
    layer.setLineDash([5 / this.scale, 4 / this.scale]);
    layer.stroke(getPath(instances[index]));
    layer.restore();
  }

  #draw() {
    const screen = this.#context;
    const { snapshot } = this;
    this.#resetLayer(screen);
    if (!snapshot || !this.#image) return;
    screen.imageSmoothingEnabled = this.scale < 6;
    screen.imageSmoothingQuality = "high";
    screen.drawImage(this.#image, 0, 0, snapshot.width, snapshot.height);
    if (this.#detailCrop) {
      const [left, top, right, bottom] = this.#detailCrop.box;
      screen.drawImage(this.#detailCrop.image, left, top, right - left, bottom - top);
    }
    if (this.areMasksVisible) {
      if (this.#areLayersStale) this.#drawLayers(snapshot);
      screen.save();
      screen.resetTransform();
      screen.globalAlpha = 0.33;
      screen.drawImage(this.#fillLayer.canvas, 0, 0);
      screen.globalAlpha = 1;
      screen.drawImage(this.#outlineLayer.canvas, 0, 0);
      screen.restore();
    }
    if (this.gesturePreview) this.#drawGesturePreview(this.gesturePreview);
  }

  /** @param {GesturePreview} preview */
  #drawGesturePreview({ box, stroke, cursor, radius, colour }) {
    const screen = this.#context;
    if (stroke) {
      Object.assign(screen, { strokeStyle: `${colour}99`, lineWidth: 2 * radius });
      screen.stroke(new Path2D(`M${[stroke[0], ...stroke].join("L")}`));
    }
    const guide = new Path2D();
    if (box) guide.rect(...box[0], box[1][0] - box[0][0], box[1][1] - box[0][1]);
    if (cursor) guide.arc(...cursor, radius, 0, 2 * Math.PI);
    for (const [strokeStyle, width] of Object.entries({ black: 3, white: 1.5 })) {
      Object.assign(screen, { strokeStyle, lineWidth: width / this.scale });
      screen.stroke(guide);
    }
  }
}
