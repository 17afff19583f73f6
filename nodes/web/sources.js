// Describes a node's inputs to the server, which evaluates them without running the graph. See ../routes.py.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const POLL_MILLISECONDS = 100;
const ALWAYS_MODE = 0;

// The nodes that the server can evaluate, with the inputs that it needs.
const SOURCE_INPUTS = {
  LoadImage: ["image"],
  LoadImageMask: ["image", "channel"],
  EmptyImage: ["width", "height", "color"],
  CrimEditExample: ["picture"],
  CrimEditSelect: ["image", "positive_coords", "negative_coords", "box", "segmenter", "download"],
};

// Stands for an input whose value only a run can give.
export const COMPUTED = "computed";

export function getWidget(node, name) {
  return node.widgets?.find((widget) => widget.name === name);
}

// The node and output slot that are linked to an input, or null.
export function getOrigin(node, name) {
  const linkId = node.inputs.find((input) => input.name === name)?.link;
  const link = linkId == null ? null : node.graph?.getLink(linkId);
  return link ? { node: node.graph.getNodeById(link.origin_id), slot: link.origin_slot } : null;
}

export function setWidgetValue(node, name, value) {
  const widget = getWidget(node, name);
  if (!widget || getOrigin(node, name)) return;
  const { min = -Infinity, max = Infinity } = widget.options;
  widget.value = typeof value === "number" ? Math.min(Math.max(value, min), max) : value;
  widget.callback?.(widget.value);
  node.setDirtyCanvas(true, true);
}

// A source for the server, COMPUTED, or null if nothing is linked.
export function describeInput(node, name) {
  const origin = getOrigin(node, name);
  if (!origin) return null;
  if (origin.node?.type === "Reroute") return describeInput(origin.node, origin.node.inputs[0].name);
  const inputNames = SOURCE_INPUTS[origin.node?.comfyClass];
  if (!inputNames || origin.node.mode !== ALWAYS_MODE) return COMPUTED;
  const inputs = {};
  for (const inputName of inputNames) {
    inputs[inputName] = describeInput(origin.node, inputName) ?? getWidget(origin.node, inputName)?.value;
    if (inputs[inputName] === COMPUTED || inputs[inputName] == null) return COMPUTED;
  }
  return { class_type: origin.node.comfyClass, slot: origin.slot, inputs };
}

// The node's UI output from the last run. The host keeps it across undo and workflow tabs, which recreate the node.
export function getRunOutput(node) {
  const key = node.graph?.isRootGraph ? node.id : `${node.graph?.id}:${node.id}`;
  return app.nodeOutputs?.[key];
}

// A restart empties the server's temporary directory, and a run can supply what a failed request lacked.
let restartCount = 0;
let runCount = 0;
api.addEventListener("reconnected", () => restartCount++);
api.addEventListener("execution_success", () => runCount++);

// Keeps the server's reply to the latest request body, with at most one request in flight.
export class ServerQuery {
  result = null;
  error = null;
  #answeredKey = null;
  #isPending = false;
  #sentAt = { restartCount, runCount };

  constructor(route) {
    this.route = route;
  }

  // Returns whether `result` and `error` belong to `body`. A null body clears them.
  update(body) {
    const key = body && JSON.stringify(body);
    const isStale = this.#sentAt.restartCount !== restartCount || (this.error && this.#sentAt.runCount !== runCount);
    if (!key) this.#setReply(null, {});
    else if ((key !== this.#answeredKey || isStale) && !this.#isPending) this.#send(key);
    return !key || key === this.#answeredKey;
  }

  #setReply(key, { result = null, error = null }) {
    this.#answeredKey = key;
    this.result = result;
    this.error = error;
  }

  async #send(key) {
    this.#isPending = true;
    this.#sentAt = { restartCount, runCount };
    let reply;
    try {
      const headers = { "Content-Type": "application/json" };
      const response = await api.fetchApi(`/crimedit/${this.route}`, { method: "POST", headers, body: key });
      reply = response.ok ? await response.json() : { error: `The preview failed with HTTP ${response.status}.` };
    } catch (error) {
      reply = { error: `The preview failed: ${error.message}` };
    }
    this.#setReply(key, reply);
    this.#isPending = false;
  }
}

// Polled, because the two renderers, undo and other nodes' widgets share no change event.
export function pollWhileInGraph(node, callback) {
  let timer;
  const { onAdded, onRemoved } = node;
  node.onAdded = function (...parameters) {
    timer ??= setInterval(callback, POLL_MILLISECONDS);
    return onAdded?.apply(this, parameters);
  };
  node.onRemoved = function (...parameters) {
    clearInterval(timer);
    timer = undefined;
    return onRemoved?.apply(this, parameters);
  };
}
