// Makes the arrows of a "-1 = auto" number widget step from the value that auto stands for.
import { getOrigin, getRunOutput, getWidget, pollWhileInGraph, ServerQuery } from "./sources.js";

const AUTO = -1;
const ROUNDING_TOLERANCE = 1e-6;
const LOADER_KINDS = { CrimEditLoader: "CrimEdit", GenieLoader: "GENIE" };
// Input names that differ from their key in the server's reply.
const VALUE_KEYS = { effects: "insert", insert_scale: "insert", guidance: "remove", remove_scale: "remove", cfg: "replace" };

// Follows `model` links through LoRA loaders and patches.
function describeLoader(node) {
  const visited = new Set();
  while (node && !visited.has(node)) {
    const kind = LOADER_KINDS[node.comfyClass];
    if (kind) return { kind, weights: getWidget(node, "weights").value };
    visited.add(node);
    node = getOrigin(node, "model")?.node;
  }
  return null;
}

export function addAutoStepping(node) {
  const widgets = node.widgets?.filter((widget) => widget.options?.min === AUTO) ?? [];
  if (!widgets.length) return;
  const query = new ServerQuery("auto-values");
  pollWhileInGraph(node, () => query.update(describeLoader(node)));

  for (const widget of widgets) {
    const { callback } = widget;
    const step = widget.options.step2;
    widget.callback = function (value, ...parameters) {
      // Values between AUTO and 0 mean nothing. One step from AUTO leaves auto; one step from 0 returns to it.
      if (value > AUTO && value < 0) {
        const lighting = getRunOutput(node)?.lighting?.[0];
        const autoValue = lighting?.[widget.name] ?? query.result?.[VALUE_KEYS[widget.name] ?? widget.name] ?? 0;
        const isLeavingAuto = value < AUTO / 2;
        const nextValue = (Math.floor(autoValue / step + ROUNDING_TOLERANCE) + 1) * step;
        value = isLeavingAuto ? Math.min(Number(nextValue.toFixed(2)), widget.options.max) : AUTO;
        widget.value = value;
      }
      return callback?.call(this, value, ...parameters);
    };
  }
}
