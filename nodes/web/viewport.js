// A DOM widget that shows a photo in an SVG whose units are the photo's pixels, above a status line and a button.

const MIN_HEIGHT = 290;
const MIN_NODE_WIDTH = 340;
const MARGIN = 10; // screen pixels around the photo, so that a handle on its edge is whole

export function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) {
    if (element.getAttribute(name) !== String(value)) element.setAttribute(name, value);
  }
}

export class Viewport {
  size = [1, 1];

  // `markup` is constant SVG. Text from files or users goes only through setStatus and setAttributes.
  constructor(node, { name, markup, buttonLabel, onButtonClick }) {
    this.root = document.createElement("div");
    this.root.className = `crimedit-${name}`;
    this.root.style.cssText = `display:flex;flex-direction:column;width:100%;height:100%;min-height:${MIN_HEIGHT - 20}px;background:#0004;border-radius:6px;user-select:none`;
    this.root.innerHTML = `
      <div style="position:relative;flex:1">
        <svg style="position:absolute;inset:0;width:100%;height:100%;touch-action:none;visibility:hidden">
          <image data-part="photo" preserveAspectRatio="none" />${markup}
        </svg>
      </div>
      <div style="display:flex;gap:6px;align-items:center;padding:2px 6px 4px;font:11px sans-serif;color:#ccc">
        <span data-part="status" style="flex:1;min-height:26px;max-height:80px;overflow:auto;overflow-wrap:anywhere"></span>
        <button data-part="button" style="cursor:pointer;padding:3px 8px;border:0;border-radius:4px;background:#555;color:#fff"></button>
      </div>`;
    this.svg = this.root.querySelector("svg");
    const button = this.getPart("button");
    button.textContent = buttonLabel;
    button.addEventListener("pointerdown", (event) => event.stopPropagation());
    button.addEventListener("click", onButtonClick);
    const options = { serialize: false, hideOnZoom: false, getMinHeight: () => MIN_HEIGHT };
    node.addDOMWidget(name, `crimedit-${name}`, this.root, options).serialize = false;
    node.setSize([Math.max(node.size[0], MIN_NODE_WIDTH), node.computeSize()[1]]);
  }

  getPart(name) {
    return this.root.querySelector(`[data-part=${name}]`);
  }

  setStatus(text, isError = false) {
    const status = this.getPart("status");
    if (status.textContent !== text) status.textContent = text;
    status.style.color = isError ? "#fb6" : "";
  }

  // Photo pixels per unzoomed screen pixel.
  get unit() {
    const { clientWidth, clientHeight } = this.svg.parentElement;
    const available = [clientWidth, clientHeight].map((length) => (length || MIN_HEIGHT) - 2 * MARGIN);
    return Math.max(this.size[0] / available[0], this.size[1] / available[1]);
  }

  // A null `url` hides the SVG.
  showPhoto(url, size) {
    this.svg.style.visibility = url ? "" : "hidden";
    if (!url) return;
    this.size = size;
    const margin = MARGIN * this.unit;
    setAttributes(this.svg, { viewBox: `${-margin} ${-margin} ${size[0] + 2 * margin} ${size[1] + 2 * margin}` });
    setAttributes(this.getPart("photo"), { href: url, width: size[0], height: size[1] });
  }

  // The photo pixel under the pointer. The photo's rectangle on screen already includes the canvas's zoom.
  getPointerPosition(event) {
    const rectangle = this.getPart("photo").getBoundingClientRect();
    const zoom = this.size[0] / rectangle.width;
    return [(event.clientX - rectangle.left) * zoom, (event.clientY - rectangle.top) * zoom];
  }

  clampToPhoto(point) {
    return point.map((value, axis) => Math.min(Math.max(value, 0), this.size[axis] - 1));
  }

  // Follows the pointer of a pointerdown event until it is released, inside the widget or not.
  trackPointer(downEvent, { onMove, onRelease }) {
    downEvent.stopPropagation();
    this.svg.setPointerCapture(downEvent.pointerId);
    this.svg.onpointermove = onMove;
    this.svg.onpointerup = onRelease ?? null;
    this.svg.onlostpointercapture = () => {
      this.svg.onpointermove = null;
      this.svg.onpointerup = null;
    };
  }
}
