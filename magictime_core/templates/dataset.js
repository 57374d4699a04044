// The dataset's report: shows a page of entries at a time, keeps edits in the browser, and saves them to a file.
const PAGE = 40;
const CAPTIONED_BY = { title: "The caption is its title", source: "Your own caption", edited: "Your edited caption" };
const byId = (id) => document.getElementById(id);
const entries = JSON.parse(byId("entries").textContent);
const entryById = new Map(entries.map((entry) => [entry.id, entry]));
const edits = new Map();  // by entry: its caption, whether it is kept, which of the two changed, and whether that is saved
let page = 0, storageWorks = true;

const asBuilt = (entry) => ({ caption: entry.caption, keep: !entry.reason });
const current = (entry) => edits.get(entry) ?? asBuilt(entry);
const differs = (one, other) => one.caption !== other.caption || one.keep !== other.keep;
const unsaved = () => [...edits.values()].filter((edit) => !edit.saved).length;
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// Edits. Each has a key of its own in the browser's storage, so two tabs never erase each other's.

const storageKey = (entry) => `magictime ${location.pathname} ${entry.id}`;

function withStorage(use) {
  try { return use(localStorage); } catch { storageWorks = false; }
}

function recall(entry) {
  const edit = withStorage((storage) => JSON.parse(storage.getItem(storageKey(entry))));
  edits.delete(entry);
  if (edit?.pictures !== entry.pictures) return;
  const built = asBuilt(entry);
  if (differs(edit.base, built)) {  // the report was written again: saved edits are in it, or were overruled
    if (edit.saved) return withStorage((storage) => storage.removeItem(storageKey(entry)));
    for (const field of ["caption", "keep"]) if (!edit.changed[field]) edit[field] = built[field];
  }
  edits.set(entry, edit);
}

function remember(entry, changes) {
  const changed = { ...current(entry).changed, ...Object.fromEntries(Object.keys(changes).map((key) => [key, true])) };
  const edit = { ...current(entry), saved: false, ...changes, changed, base: asBuilt(entry), pictures: entry.pictures };
  edits.set(entry, edit);
  withStorage((storage) => storage.setItem(storageKey(entry), JSON.stringify(edit)));
}

// Only what was changed here is saved: the table may have been edited elsewhere since this page was written.
function save() {
  const changes = [...edits].map(([entry, { caption, keep, changed }]) => ({
    id: entry.id, pictures: entry.pictures, was: entry.caption,
    caption: changed.caption ? caption : null, keep: changed.keep ? keep : null,
  }));
  const href = URL.createObjectURL(new Blob([JSON.stringify(changes)], { type: "application/json" }));
  element("a", { href, download: "report-edits.json" }).click();
  for (const entry of edits.keys()) remember(entry, { saved: true });
  showStatus();
}

// One entry.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function player({ sheet, frames, width, height, notes }) {
  const made = element("frame-player");
  const attributes = { sheet, frames: frames.join(" "), width, height, notes: JSON.stringify(notes) };
  for (const name in attributes) made.setAttribute(name, attributes[name]);
  return made;
}

function timeline({ start, preview }) {
  const mark = (first, last, properties) => element("i", {
    ...properties, style: `left: min(${(100 * first) / preview.frames}%, 100% - 2px); width: ${(100 * (last - first + 1)) / preview.frames}%`,
  });
  const dropped = Object.entries(preview.dropped).flatMap(([reason, stretches]) =>
    stretches.map(([first, last]) => mark(first, last, { title: `Frames ${start + first}–${start + last}: ${reason}` })));
  const chosen = preview.chosen.frames.map((frame) => mark(frame - start, frame - start, { className: "chosen" }));
  return element("div", { className: "timeline", title: "The clip from start to end. Marks are chosen frames; grey was left out." }, ...dropped, ...chosen);
}

const originalOf = (entry) => entryById.get(entry.reason.match(/^duplicate: the same as (.+)/)?.[1]);
const nameOf = ({ file, start, preview }) =>
  preview && preview.frames < preview.source_frames ? `${file}, frames ${start}–${start + preview.frames - 1}` : file;

function pictures(entry) {
  const { preview } = entry, original = originalOf(entry), note = (text) => element("p", { className: "note" }, text);
  if (!preview) return [];
  if (original?.preview) return [player(preview.chosen), note(`Its original, ${nameOf(original)}:`), player(original.preview.chosen)];
  return [player(preview.chosen), timeline(entry), ...(preview.examples ? [note("Left out, for example:"), player(preview.examples)] : [])];
}

function notes(entry) {
  const { preview, cells } = entry;
  return [
    entry.caption && cells.captioned_by && (CAPTIONED_BY[cells.captioned_by] ?? `Captioned by ${cells.captioned_by}`),
    cells.reasoning && `Verdict: ${cells.reasoning}`,
    ...(preview?.summary ?? []),
    preview && entry.kind === "ordinary" && "It trains on short windows like this one, as they were shot",
    preview && `${counted(preview.frames, "frame")} · ${preview.seconds.toFixed(1)} s · ${preview.width}×${preview.height}${entry.cropped ? ", cropped" : ""}`,
    !preview && !entry.inTable && !/^(unreadable|left out|not one scene)/.test(entry.reason) && "To overrule this, write yes under keep in rejected.csv, and build again.",
    entry.id !== entry.file && `Id: ${entry.id}`,
  ].filter(Boolean);
}

function article(entry) {
  const made = document.querySelector("template").content.firstElementChild.cloneNode(true);
  const part = (selector) => made.querySelector(selector), items = (texts) => texts.map((text) => element("li", {}, text));
  const [keep, caption] = [part("input"), part("textarea")], original = originalOf(entry);
  // Without a model's verdict, every clip is taken for a time-lapse, so that is nothing to point out.
  const kind = entry.kind === "ordinary" ? "ordinary" : entry.cells.reasoning && "time-lapse";
  const tags = entry.preview ? [kind, entry.category !== "other" && entry.category].filter(Boolean) : [];
  part("h3").textContent = nameOf(entry);
  part("h3").after(...tags.map((tag) => element("span", { className: "tag" }, tag)));
  part(".pictures").append(...pictures(entry));
  part(".pictures").hidden = part(".keep").hidden = !entry.preview;
  part(".reason").textContent = original ? `duplicate: the same as ${nameOf(original)}` : entry.reason;
  part(".warnings").append(...items(entry.preview?.warnings ?? []));
  part("ul.note").append(...items(notes(entry)));
  const refresh = () => {
    made.classList.toggle("edited", differs(current(entry), asBuilt(entry)));
    caption.disabled = !keep.checked;
    caption.hidden = caption.disabled && !caption.value;
  };
  [keep.checked, caption.value] = [current(entry).keep, current(entry).caption];
  made.oninput = ({ target }) => {
    remember(entry, target === keep ? { keep: keep.checked } : { caption: caption.value.replace(/\s+/g, " ").trim() });
    refresh();
    showStatus();
  };
  refresh();
  return made;
}

// The list. Entries stay in their groups while they are edited, so nothing moves under the pointer.

const groups = new Map([
  ["All", () => true],
  ["Clips", (entry) => !entry.reason],
  ["Clips with a warning", (entry) => !entry.reason && entry.preview?.warnings.length],
  ["Clips without a caption", (entry) => !entry.reason && !entry.caption],
  ["Ordinary clips", (entry) => !entry.reason && entry.kind === "ordinary"],
  ["Rejected", (entry) => entry.reason],
]);
for (const cause of new Set(entries.filter((entry) => entry.reason).map((entry) => entry.reason.split(":")[0]))) {
  groups.set(`Rejected: ${cause}`, (entry) => entry.reason.split(":")[0] === cause);
}
const sizeOf = (group) => entries.filter(groups.get(group)).length;
const ordered = [...entries.filter(groups.get("Clips")), ...entries.filter(groups.get("Rejected"))];

function matches(entry, words) {
  const text = [entry.id, entry.file, current(entry).caption, entry.reason, entry.category, ...(entry.preview?.warnings ?? [])];
  return words.every((word) => text.join(" ").toLowerCase().includes(word));
}

function showList() {
  const words = byId("search").value.toLowerCase().split(/\s+/).filter(Boolean);
  const found = ordered.filter(groups.get(byId("group").value)).filter((entry) => matches(entry, words));
  const shown = found.slice(page * PAGE, (page + 1) * PAGE);
  document.querySelector("main").replaceChildren(...shown.map(article));
  byId("shown").value = found.length ? `${page * PAGE + 1}–${page * PAGE + shown.length} of ${found.length}` : "Nothing matches";
  byId("previous").disabled = !page;
  byId("next").disabled = (page + 1) * PAGE >= found.length;
}

function showStatus() {
  const due = unsaved(), safe = storageWorks ? "" : ", and lost if you close this page";
  byId("status").value = due ? `${counted(due, "edit")} not saved${safe}` : edits.size ? "Saved. Move it into this folder" : "";
  byId("save").classList.toggle("due", due > 0);
}

function turnTo(number) {
  page = number;
  showList();
  if (byId("top").getBoundingClientRect().top < 0) byId("top").scrollIntoView();
}

function recallAll() {
  entries.forEach(recall);
  showList();
  showStatus();
}

const attention = [["Clips with a warning", "with a warning"], ["Clips without a caption", "without a caption"]]
  .filter(([group]) => sizeOf(group)).map(([group, words]) => `, ${sizeOf(group)} ${words}`).join("");
byId("summary").textContent = `${counted(sizeOf("Clips"), "clip")}${attention}. ${sizeOf("Rejected")} rejected.`;
byId("group").append(...[...groups.keys()].filter(sizeOf).map((group) => new Option(`${group} (${sizeOf(group)})`, group)));
byId("search").oninput = byId("group").onchange = () => turnTo(0);
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
byId("save").onclick = save;
addEventListener("storage", recallAll);
addEventListener("beforeunload", (event) => !storageWorks && unsaved() && event.preventDefault());
recallAll();
