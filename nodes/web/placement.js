// The drag widget. It only edits the node's number inputs, and is never saved.
import { COMPUTED, describeInput, getRunOutput, getWidget, pollWhileInGraph, ServerQuery, setWidgetValue } from "./sources.js";
import { setAttributes, Viewport } from "./viewport.js";

const MARKUP = `
  <g data-part="frame">
    <image data-part="object" data-drag="move" preserveAspectRatio="none" style="cursor:move" />
    <path data-part="outline" fill="none" stroke="#2d8cff" pointer-events="none" />
  </g>
  <g data-part="handles" stroke="#fff" fill="#2d8cff">
    <circle data-part="rotate" data-drag="rotate" style="cursor:grab"><title>Rotate</title></circle>
    <circle data-part="scale" data-drag="scale" style="cursor:nwse-resize"><title>Scale</title></circle>
    <circle data-part="move" data-drag="move" fill="#f80" style="cursor:move"><title>Move</title></circle>
  </g>`;
// In screen pixels.
const HANDLE_RADIUS = 6;
const HANDLE_SPACING = 14;
const ROTATE_HANDLE_OFFSET = 16;
// The fraction of the photo's width or height that a fitted cutout spans at most.
const FITTED_FRACTION = 0.6;
const INSTRUCTIONS = "Drag the object. The handles scale and rotate it.";
const NO_SCENE = "Connect a photo and a masked object. If they come from other nodes, run once first.";

function rotatePoint([x, y], degrees) {
  const radians = (degrees * Math.PI) / 180;
  return [Math.cos(radians) * x - Math.sin(radians) * y, Math.sin(radians) * x + Math.cos(radians) * y];
}

// [left, top, right, bottom]
function getBounds(points) {
  const xs = points.map(([x]) => x);
  const ys = points.map(([, y]) => y);
  return [Math.min(...xs), Math.min(...ys), Math.max(...xs), Math.max(...ys)];
}

// The object's center and total scale in the photo, and its bounds. Mirrors resolve_placement in imaging/placement.py.
function resolvePlacement({ size, box, hull }, { x, y, scale, rotation, flip, fit, anchor }) {
  if (fit > 0) {
    const [left, top, right, bottom] = getBounds(hull);
    const corners = [[left, top], [right, top], [left, bottom], [right, bottom]];
    const extent = getBounds(corners.map((corner) => rotatePoint(corner, rotation)));
    scale *= fit * Math.min(size[0] / (extent[2] - extent[0]), size[1] / (extent[3] - extent[1]));
  }
  const points = hull.map(([u, v]) => rotatePoint([u * (flip ? -scale : scale), v * scale], rotation));
  const [left, top, right, bottom] = getBounds(points);
  const centers = {
    corner: [x + box[0] + box[2] / 2, y + box[1] + box[3] / 2],
    foot: [x - (left + right) / 2, y - bottom],
    center: [x + (size[0] - left - right) / 2, y + (size[1] - top - bottom) / 2],
  };
  const center = centers[anchor];
  return { center, scale, bounds: [center[0] + left, center[1] + top, center[0] + right, center[1] + bottom] };
}

function isInside([x, y], [width, height]) {
  return x >= 0 && y >= 0 && x <= width && y <= height;
}

function formatLighting(controls = {}) {
  const values = Object.entries(controls).map(([name, value]) => `${name} ${Number(value.toFixed(2))}`);
  return values.length ? `Last run: ${values.join(", ")}` : "";
}

class PlacementEditor {
  #query = new ServerQuery("placement-scene");
  #scene = null;
  #geometryKey = null;
  #isLoaded = false;
  #loadedRequestKey;

  constructor(node, inputNames) {
    this.node = node;
    this.inputNames = inputNames;
    const onButtonClick = () => this.#resetPlacement();
    this.viewport = new Viewport(node, { name: "placement", markup: MARKUP, buttonLabel: "Reset", onButtonClick });
    this.viewport.svg.addEventListener("pointerdown", (event) => this.#startDrag(event));
    const { onConfigure } = node;
    node.onConfigure = (...parameters) => {
      this.#isLoaded = true;
      return onConfigure?.apply(node, parameters);
    };
    pollWhileInGraph(node, () => this.#refresh());
  }

  get #hasCutout() {
    return describeInput(this.node, this.inputNames.cutout) !== null;
  }

  #getValues() {
    const defaults = { x: 0, y: 0, scale: 1, rotation: 0, flip: false, fit: 0, anchor: "corner" };
    const getValue = (name) => getWidget(this.node, this.inputNames[name] ?? name)?.value ?? defaults[name];
    return Object.fromEntries(Object.keys(defaults).map((name) => [name, getValue(name)]));
  }

  #setValues(values) {
    for (const [name, value] of Object.entries(values)) setWidgetValue(this.node, this.inputNames[name] ?? name, value);
    this.#draw();
  }

  // An object from the photo returns to its own position. A cutout is centered, and shrunk if it is too large.
  #resetPlacement() {
    const neutral = { x: 0, y: 0, scale: 1, rotation: 0 };
    if (!this.#scene || !this.#hasCutout) return this.#setValues(neutral);
    const { size, box } = this.#scene;
    const values = { ...this.#getValues(), ...neutral };
    if (!values.fit) {
      const limit = FITTED_FRACTION * Math.min(size[0] / box[2], size[1] / box[3]);
      values.scale = Math.min(1, Math.max(0.01, Math.floor(100 * limit) / 100));
    }
    const { center } = resolvePlacement(this.#scene, values);
    const [x, y] = center.map((value, axis) => Math.round(size[axis] / 2 - value));
    this.#setValues({ x, y, scale: values.scale, rotation: 0 });
  }

  // Saved values are the user's choice. Only a photo or an object that arrives later is brought into view.
  #fitNewObject(requestKey) {
    const { size, box } = this.#scene;
    const geometryKey = JSON.stringify([size, box]);
    const isAsSaved = this.#geometryKey === null && this.#isLoaded && requestKey === this.#loadedRequestKey;
    const isNew = geometryKey !== this.#geometryKey && !isAsSaved;
    this.#geometryKey = geometryKey;
    if (!isNew) return;
    const { center, bounds } = resolvePlacement(this.#scene, this.#getValues());
    const requiredPoints = this.#hasCutout ? [bounds.slice(0, 2), bounds.slice(2)] : [center];
    if (!requiredPoints.every((point) => isInside(point, size))) this.#resetPlacement();
  }

  #startDrag(downEvent) {
    const mode = downEvent.target.dataset.drag;
    if (!mode || downEvent.button) return;
    const start = this.#getValues();
    const { center } = resolvePlacement(this.#scene, start);
    const getOffset = (event) => this.viewport.getPointerPosition(event).map((value, axis) => value - center[axis]);
    // The move handle is away from the object when that is out of view. Then the object jumps to the pointer.
    const isFetching = downEvent.target.dataset.part === "move";
    const [startX, startY] = isFetching ? [0, 0] : getOffset(downEvent);
    const onMove = (event) => {
      const [x, y] = getOffset(event);
      if (mode === "move") {
        this.#setValues({ x: Math.round(start.x + x - startX), y: Math.round(start.y + y - startY) });
      } else if (mode === "scale") {
        const factor = Math.hypot(x, y) / (Math.hypot(startX, startY) || 1);
        this.#setValues({ scale: Math.round(100 * start.scale * factor) / 100 });
      } else {
        const degrees = start.rotation + ((Math.atan2(y, x) - Math.atan2(startY, startX)) * 180) / Math.PI;
        this.#setValues({ rotation: Math.round(((degrees + 900) % 360) - 180) });
      }
    };
    this.viewport.trackPointer(downEvent, { onMove });
  }

  // Every handle stays on the photo, and none covers another.
  #drawHandles(positions) {
    const { unit, size } = this.viewport;
    const spacing = HANDLE_SPACING * unit;
    const occupied = [];
    for (const [name, position] of Object.entries(positions)) {
      this.viewport.getPart(name).style.display = position ? "" : "none";
      if (!position) continue;
      const point = this.viewport.clampToPhoto(position);
      const step = point[1] < size[1] / 2 ? spacing : -spacing;
      while (occupied.some(([x, y]) => Math.hypot(x - point[0], y - point[1]) < 0.99 * spacing)) point[1] += step;
      occupied.push(point);
      setAttributes(this.viewport.getPart(name), { cx: point[0], cy: point[1], r: HANDLE_RADIUS * unit, "stroke-width": unit });
    }
  }

  #draw() {
    const scene = this.#scene;
    this.viewport.showPhoto(scene?.photo, scene?.size);
    if (!scene) return;
    const { unit } = this.viewport;
    const values = this.#getValues();
    const { center, scale } = resolvePlacement(scene, values);
    const halfWidth = (scene.box[2] * scale) / 2;
    const halfHeight = (scene.box[3] * scale) / 2;
    setAttributes(this.viewport.getPart("frame"), { transform: `translate(${center}) rotate(${values.rotation})` });
    setAttributes(this.viewport.getPart("object"), {
      href: scene.object,
      x: -halfWidth,
      y: -halfHeight,
      width: 2 * halfWidth,
      height: 2 * halfHeight,
      transform: `scale(${values.flip ? -1 : 1} 1)`,
    });
    const rectangle = `M${-halfWidth} ${-halfHeight}H${halfWidth}V${halfHeight}H${-halfWidth}Z`;
    const stem = `M0 ${-halfHeight}v${-ROTATE_HANDLE_OFFSET * unit}`;
    setAttributes(this.viewport.getPart("outline"), { d: rectangle + stem, "stroke-width": unit });
    const toPhoto = (point) => rotatePoint(point, values.rotation).map((value, axis) => value + center[axis]);
    const isTiny = Math.min(halfWidth, halfHeight) < (HANDLE_RADIUS / 2) * unit;
    this.#drawHandles({
      move: isTiny || !isInside(center, scene.size) ? center : null,
      scale: toPhoto([halfWidth + (HANDLE_RADIUS / 2) * unit, halfHeight + (HANDLE_RADIUS / 2) * unit]),
      rotate: toPhoto([0, -halfHeight - ROTATE_HANDLE_OFFSET * unit]),
    });
  }

  #refresh() {
    const sources = {
      image: describeInput(this.node, "image"),
      cutout: describeInput(this.node, this.inputNames.cutout),
      mask: describeInput(this.node, this.inputNames.mask),
    };
    const request = { ...sources, mask_marks: getWidget(this.node, "mask_marks").value };
    const requestKey = JSON.stringify(request);
    this.#loadedRequestKey ??= requestKey;
    const isComputed = Object.values(sources).includes(COMPUTED);
    const isComplete = sources.image && (sources.cutout || sources.mask);
    const isCurrent = this.#query.update(isComplete && !isComputed ? request : null);
    const output = getRunOutput(this.node);
    this.#scene = isComputed ? output?.placement?.[0] : this.#query.result;
    if (this.#scene && isCurrent) this.#fitNewObject(requestKey);
    this.#draw();
    const { error } = this.#query;
    const status = this.#scene ? formatLighting(output?.lighting?.[0]) || INSTRUCTIONS : NO_SCENE;
    this.viewport.setStatus(error ?? status, Boolean(error));
  }
}

export function addPlacementEditor(node, inputNames) {
  new PlacementEditor(node, inputNames);
}
