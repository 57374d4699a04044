const $ = (id) => document.getElementById(id);
const letter = (index) => String.fromCharCode(65 + index);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shuffled(items) {
  const keyed = items.map((item) => [Math.random(), item]);
  return keyed.sort((a, b) => a[0] - b[0]).map(([, item]) => item);
}

// One browser is one participant. The order is drawn once, and survives a reload along with the answers.
const storageKey = `study-${study.id}`;
const stored = () => JSON.parse(localStorage.getItem(storageKey));
let state = stored() ?? {
  participant: [...crypto.getRandomValues(new Uint32Array(2))].map((part) => part.toString(36)).join(""),
  questions: shuffled(study.questions).map((question) => ({ ...question, clips: shuffled(question.clips) })),
  position: 0,
  answers: {},
};

// An answer is filed under criterion/question and names a clip, or under criterion/clip and gives a rating.
function choices(name, options) {
  return options.map(([value, text]) => {
    const checked = state.answers[name] === value;
    const onchange = () => remember(() => (state.answers[name] = value));
    return element("label", {}, element("input", { type: "radio", name, checked, onchange, required: true }), `${text}`);
  });
}

function fieldset(question, [criterion, wording]) {
  const scale = [1, 2, 3, 4, 5].map((rating) => [rating, rating]);
  const rating = (clip, index) =>
    element("div", {}, element("b", {}, `${letter(index)}:`), ...choices(`${criterion}/${clip}`, scale));
  const inputs =
    study.form === "pick"
      ? choices(`${criterion}/${question.id}`, question.clips.map((clip, index) => [clip, letter(index)]))
      : question.clips.map(rating);
  const legend = element("legend", {}, element("b", {}, `${criterion[0].toUpperCase()}${criterion.slice(1)}. `), wording);
  return element("fieldset", {}, legend, ...inputs);
}

function figure(clip, index) {
  const playback = { autoplay: true, loop: true, muted: true, playsInline: true };
  const video = element("video", { src: `clips/${clip}.mp4`, ...playback });
  video.onloadedmetadata = video.onerror = allowAnswers;
  return element("figure", {}, video, element("figcaption", {}, letter(index)));
}

// Nobody may judge a video that they have not seen.
function allowAnswers() {
  const videos = [...document.querySelectorAll("video")];
  const loaded = videos.every((video) => video.readyState && !video.error);
  for (const control of document.querySelectorAll("fieldset, #next")) control.disabled = !loaded;
  $("fault").hidden = !videos.some((video) => video.error);
}

// Each change starts from what is stored, because another tab may have got further.
function remember(change) {
  state = stored() ?? state;
  change();
  localStorage.setItem(storageKey, JSON.stringify(state));
}

function move(step) {
  const position = state.position + step;
  remember(() => (state.position = position));
  show();
}

function show() {
  const question = state.questions[state.position];
  $("question").hidden = !question;
  $("finished").hidden = Boolean(question);
  if (!question) return;
  $("progress").textContent = `${state.position + 1} of ${state.questions.length}`;
  $("prompt").textContent = question.prompt;
  const count = question.clips.length;
  const columns = innerWidth > innerHeight ? Math.ceil(count / Math.ceil(count / 5)) : Math.ceil(Math.sqrt(count));
  $("clips").style.cssText = `--columns: ${columns}; --rows: ${Math.ceil(count / columns)}`;
  $("clips").replaceChildren(...question.clips.map(figure));
  $("criteria").replaceChildren(...study.criteria.map((criterion) => fieldset(question, criterion)));
  $("back").disabled = state.position === 0;
  allowAnswers();
  scrollTo(0, 0);
}

$("back").onclick = $("review").onclick = () => move(-1);
$("question").onsubmit = (event) => {
  event.preventDefault();
  move(1);
};
$("save").onclick = () => {
  const { participant, answers } = state;
  const text = JSON.stringify({ version: study.version, study: study.id, participant, answers }, null, 2);
  const href = URL.createObjectURL(new Blob([text], { type: "application/json" }));
  element("a", { href, download: `answers-${participant}.json` }).click();
};
addEventListener("storage", () => {
  state = stored() ?? state;
  show();
});
move(0);
