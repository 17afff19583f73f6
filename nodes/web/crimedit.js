// Adds the widgets to this pack's nodes, and shows their notices.
import { app } from "../../scripts/app.js";
import { addAutoStepping } from "./auto_values.js";
import { addPlacementEditor } from "./placement.js";
import { addSelectionEditor } from "./selection.js";

const NOTICE_MILLISECONDS = 8000;

// Which of a node's inputs hold the position, the cutout and its mask.
const PLACEMENT_INPUTS = {
  CrimEditMove: { x: "dx", y: "dy", mask: "mask" },
  CrimEditInsert: { x: "x", y: "y", cutout: "cutout", mask: "cutout_mask" },
  CrimEditPlace: { x: "x", y: "y", cutout: "cutout", mask: "mask" },
};

function addNoticeToasts(node) {
  // The download report has a size and a licence to read, so it stays until it is closed.
  const style = node.comfyClass === "CrimEditGetWeights" ? { severity: "info" } : { severity: "warn", life: NOTICE_MILLISECONDS };
  const { onExecuted } = node;
  node.onExecuted = function (output) {
    onExecuted?.call(this, output);
    if (output?.text?.length) {
      app.extensionManager.toast.add({ summary: node.title, detail: output.text.join("\n"), ...style });
    }
  };
}

app.registerExtension({
  name: "crimedit",
  nodeCreated(node) {
    if (!node.constructor.nodeData?.category?.startsWith("CrimEdit")) return;
    addNoticeToasts(node);
    addAutoStepping(node);
    if (node.comfyClass in PLACEMENT_INPUTS) addPlacementEditor(node, PLACEMENT_INPUTS[node.comfyClass]);
    if (node.comfyClass === "CrimEditSelect") addSelectionEditor(node);
  },
});
