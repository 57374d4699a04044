// A row has one slider, and every clip in it shows the same share of its own length. So they cannot drift apart.
const FRAME_MILLISECONDS = 125;

for (const row of document.querySelectorAll("section")) {
  const slider = row.querySelector("input");
  const button = row.querySelector(".play");
  const count = Number(slider.max) + 1;
  let playing;
  let visible = false;

  function show(position) {
    slider.value = (position + count) % count;
    row.querySelector("output").value = `${slider.valueAsNumber + 1} / ${count}`;
    for (const sheet of row.querySelectorAll("img")) {
      const frames = Number(sheet.dataset.frames);
      const frame = Math.round((slider.valueAsNumber * (frames - 1)) / (count - 1));
      sheet.style.transform = `translateY(${(-100 * frame) / frames}%)`;
    }
  }

  function play(on) {
    playing = on;
    button.textContent = on ? "Pause" : "Play";
  }

  function step(frames) {
    play(false);
    show(slider.valueAsNumber + frames);
  }

  button.onclick = () => play(!playing);
  row.querySelector(".previous").onclick = () => step(-1);
  row.querySelector(".next").onclick = () => step(1);
  slider.oninput = () => step(0);
  new IntersectionObserver((entries) => (visible = entries.at(-1).isIntersecting)).observe(row);
  setInterval(() => playing && visible && show(slider.valueAsNumber + 1), FRAME_MILLISECONDS);
  play(!matchMedia("(prefers-reduced-motion)").matches);
  show(0);
}
