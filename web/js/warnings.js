// Shows the pack's warnings and notes at the foot of the node that caused them, until that node runs again.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";

const WIDGET = "magictime_warnings";
const STYLE = `box-sizing: border-box; padding: 6px 8px; overflow-y: auto; white-space: pre-line; border-radius: 6px;
  font: 12px/16px sans-serif; border: 1px solid;`;
const WARNING = "color: #ffe9b0; background: #4d3800; border-color: #c99700";
const NOTE = "color: #ddd; background: #222; border-color: #666";
const shown = new WeakMap(); // node -> { messages, widget, room: the height that it adds, onSerialize: the node's own }
let running; // the id of the workflow that runs: another tab's nodes have the same ids

// Inside a subgraph, an id is a path such as "4:12". The warning goes on the outermost node, which is in view.
const nodeOf = (id) => (app.rootGraph.id === running ? app.rootGraph.getNodeById(String(id).split(":")[0]) : null);

function clear(node) {
  const state = node && shown.get(node);
  if (!state) return;
  shown.delete(node);
  node.onSerialize = state.onSerialize;
  node.removeWidget(state.widget);
  node.setSize([node.size[0], node.size[1] - state.room]);
}

const warn = (node, message) => show(node, `⚠ ${message}`);

function show(node, message) {
  const earlier = shown.get(node)?.messages ?? [];
  if (!node || earlier.includes(message)) return;
  clear(node);
  const messages = [...earlier, message];
  const element = document.createElement("div");
  element.role = "alert";
  element.className = "magictime-warnings";
  element.style.cssText = STYLE + (messages.some((text) => text.startsWith("⚠")) ? WARNING : NOTE);
  element.textContent = messages.join("\n");

  const [width, height] = node.size;
  const lines = messages.reduce((sum, text) => sum + Math.ceil((text.length * 6.5) / (width - 40)), 0);
  const room = 16 * lines + 36;
  const options = { serialize: false, hideOnZoom: false, getMinHeight: () => room, getMaxHeight: () => room };
  const widget = node.addDOMWidget(WIDGET, WIDGET, element, options);
  widget.serialize = false; // the option keeps it out of the prompt, and this out of the saved workflow
  const { onSerialize } = node;
  node.onSerialize = (saved) => {
    saved.size = [saved.size[0], saved.size[1] - room];
    onSerialize?.call(node, saved);
  };
  shown.set(node, { messages, widget, room, onSerialize });
  node.setSize([width, height + room]);
  node.setDirtyCanvas(true, true);
}

app.registerExtension({
  name: "MagicTime.warnings",
  setup() {
    let cleared = new Set(); // once a run, as all the nodes of a subgraph share one place
    api.addEventListener("execution_start", () => {
      running = app.rootGraph.id;
      cleared = new Set();
    });
    api.addEventListener("executing", ({ detail: id }) => {
      const node = id && nodeOf(id);
      if (!cleared.has(node)) clear(node);
      cleared.add(node);
    });
    api.addEventListener("magictime.warning", ({ detail }) => warn(nodeOf(detail.node), detail.message));
    api.addEventListener("executed", ({ detail }) => {
      const node = nodeOf(detail.display_node ?? detail.node);
      for (const message of detail.output?.[WIDGET] ?? []) warn(node, message);
      for (const message of detail.output?.magictime_notes ?? []) show(node, message);
    });
  },
});
