// ComfyUI lists a pack's templates in the order of the disk. Put them in order, with the one that runs anywhere first.
import { api } from "../../../scripts/api.js";

const PACK = decodeURIComponent(new URL(import.meta.url).pathname.split("/").at(-3));
const FIRST = ["mini", "release-realistic-vision", "film-from-photos", "film-from-a-recording", "keyframes-filled-in-by-wan"];

const rank = (name) => (FIRST.includes(name) ? FIRST.indexOf(name) : FIRST.length);
const listTemplates = api.getWorkflowTemplates;

api.getWorkflowTemplates = async function () {
  const packs = await listTemplates.call(this);
  packs[PACK]?.sort((a, b) => rank(a) - rank(b) || a.localeCompare(b));
  return packs;
};
