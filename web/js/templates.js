// ComfyUI lists a pack's templates in the order of the disk. Put them in order, with the one that runs anywhere first.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";

const PACK = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-3));
const FIRST = ["mini", "release-realistic-vision", "film-from-photos", "film-from-a-recording", "keyframes-filled-in-by-wan"];

const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
const listTemplates = api.getWorkflowTemplates;

api.getWorkflowTemplates = async function () {
  const packs = await listTemplates.call(this);
  packs[PACK]?.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
  return packs;
};

// ComfyUI fits a template to the window, and below 57% it draws no text. Ours open as saved, on their note.
const load = app.loadGraphData;

app.loadGraphData = function (graph, clean, restoreView, name, options) {
  const ours = options?.openSource === "template" && graph.extra?.magictime_template;
  return load.call(this, graph, clean, restoreView, name, ours ? { ...options, openSource: undefined } : options);
};
