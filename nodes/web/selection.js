// The click widget. It only edits the node's JSON inputs, and is never saved.
import { api } from "../../scripts/api.js";
import { COMPUTED, describeInput, getRunOutput, getWidget, pollWhileInGraph, ServerQuery, setWidgetValue } from "./sources.js";
import { setAttributes, Viewport } from "./viewport.js";

const MARKUP = `
  <image data-part="overlay" preserveAspectRatio="none" opacity="0.6" pointer-events="none" />
  <rect data-part="box" fill="none" stroke="#fff" pointer-events="none" />
  <g data-part="points" stroke="#fff" style="cursor:pointer"></g>`;
const POINT_COLORS = { positive_coords: "#1b4", negative_coords: "#e33" };
const POINT_RADIUS = 5; // screen pixels
const MIN_BOX_DRAG = 8; // screen pixels; a shorter drag is a click
const PROMPT_INPUTS = ["positive_coords", "negative_coords", "box"];
const RIGHT_BUTTON = 2;
const INSTRUCTIONS = "Click the object. Right-click or Shift-click excludes. Drag for a box. Click a point to delete it.";

// Malformed JSON is reported by the server.
function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null;
  }
}

class SelectionEditor {
  #sceneQuery = new ServerQuery("selection-scene");
  #overlayQuery = new ServerQuery("selection-overlay");
  #scene = null;
  #lastFilename = null;
  #draggedBox = null;
  #drawnPoints = "";

  constructor(node) {
    this.node = node;
    const onButtonClick = () => this.#clearPrompt();
    this.viewport = new Viewport(node, { name: "selection", markup: MARKUP, buttonLabel: "Clear", onButtonClick });
    this.viewport.svg.style.cursor = "crosshair";
    this.viewport.svg.addEventListener("pointerdown", (event) => this.#startGesture(event));
    this.viewport.svg.addEventListener("contextmenu", (event) => {
      event.preventDefault();
      event.stopPropagation();
    });
    pollWhileInGraph(node, () => this.#refresh());
  }

  #getPoints(name) {
    const points = parseJson(getWidget(this.node, name).value);
    return Array.isArray(points) ? points.filter((point) => Number.isFinite(point?.x) && Number.isFinite(point?.y)) : [];
  }

  #clearPrompt() {
    for (const name of PROMPT_INPUTS) setWidgetValue(this.node, name, name === "box" ? "" : "[]");
  }

  #startGesture(downEvent) {
    if (!this.#scene || ![0, RIGHT_BUTTON].includes(downEvent.button)) return;
    const getPixel = (event) => this.viewport.clampToPhoto(this.viewport.getPointerPosition(event)).map(Math.round);
    const [x, y] = getPixel(downEvent);
    const { input, index } = downEvent.target.dataset;
    const isInMargin = downEvent.target === this.viewport.svg;
    this.#draggedBox = null;
    const onMove = (event) => {
      const distance = Math.hypot(event.clientX - downEvent.clientX, event.clientY - downEvent.clientY);
      const [endX, endY] = getPixel(event);
      const box = { x: Math.min(x, endX), y: Math.min(y, endY), width: Math.abs(endX - x), height: Math.abs(endY - y) };
      this.#draggedBox = distance >= MIN_BOX_DRAG && box.width && box.height ? box : null;
      this.#drawPrompt();
    };
    const onRelease = () => {
      if (this.#draggedBox) {
        setWidgetValue(this.node, "box", JSON.stringify(this.#draggedBox));
      } else if (input) {
        setWidgetValue(this.node, input, JSON.stringify(this.#getPoints(input).toSpliced(Number(index), 1)));
      } else if (!isInMargin) {
        const isExclusion = downEvent.button === RIGHT_BUTTON || downEvent.shiftKey;
        const name = isExclusion ? "negative_coords" : "positive_coords";
        setWidgetValue(this.node, name, JSON.stringify([...this.#getPoints(name), { x, y }]));
      }
      this.#draggedBox = null;
      this.#refresh();
    };
    this.viewport.trackPointer(downEvent, { onMove, onRelease });
  }

  #drawPrompt() {
    const { unit } = this.viewport;
    const box = this.#draggedBox ?? parseJson(getWidget(this.node, "box").value);
    const [x, y, width, height] = ["x", "y", "width", "height"].map((key) => Math.max(Number(box?.[key]) || 0, 0));
    setAttributes(this.viewport.getPart("box"), { x, y, width, height, "stroke-width": 1.5 * unit });

    const points = Object.keys(POINT_COLORS).flatMap((input) =>
      this.#getPoints(input).map((point, index) => ({ ...point, input, index })),
    );
    const key = JSON.stringify([points, unit]);
    if (key === this.#drawnPoints) return;
    this.#drawnPoints = key;
    const circles = points.map((point) => {
      const circle = document.createElementNS(this.viewport.svg.namespaceURI, "circle");
      const style = { r: POINT_RADIUS * unit, fill: POINT_COLORS[point.input], "stroke-width": unit };
      setAttributes(circle, { cx: point.x, cy: point.y, "data-input": point.input, "data-index": point.index, ...style });
      return circle;
    });
    this.viewport.getPart("points").replaceChildren(...circles);
  }

  #updateScene() {
    const image = describeInput(this.node, "image");
    const isComputed = image === COMPUTED;
    const isCurrent = this.#sceneQuery.update(image && !isComputed ? { image } : null);
    this.#scene = isComputed ? getRunOutput(this.node)?.selection?.[0] : this.#sceneQuery.result;
    // Clicks on the previous file would select something arbitrary. A computed image was already run with them.
    const filename = this.#scene?.filename;
    if (filename && this.#lastFilename && filename !== this.#lastFilename && !isComputed) this.#clearPrompt();
    this.#lastFilename = filename ?? this.#lastFilename;
    return isCurrent;
  }

  #refresh() {
    const isSceneCurrent = this.#updateScene();
    const scene = this.#scene;
    const query = scene && new URLSearchParams({ filename: scene.filename, type: "temp" });
    this.viewport.showPhoto(scene && api.apiURL(`/view?${query}`), scene?.size);
    if (!scene) {
      const { error } = this.#sceneQuery;
      this.viewport.setStatus(error ?? "Connect a photo. If it comes from another node, run once first.", Boolean(error));
      return;
    }
    const names = [...PROMPT_INPUTS, "segmenter", "download"];
    const values = Object.fromEntries(names.map((name) => [name, getWidget(this.node, name).value]));
    const isCurrent = isSceneCurrent && this.#overlayQuery.update({ ...scene, ...values });
    const { result, error } = this.#overlayQuery;
    setAttributes(this.viewport.getPart("overlay"), { href: result?.overlay ?? "", width: scene.size[0], height: scene.size[1] });
    this.viewport.setStatus(isCurrent ? (error ?? INSTRUCTIONS) : "Selecting…", isCurrent && Boolean(error));
    this.#drawPrompt();
  }
}

export function addSelectionEditor(node) {
  new SelectionEditor(node);
}
