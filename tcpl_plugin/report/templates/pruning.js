// The pictures that are ticked for `tcpl prune`. The browser keeps them, so that those of all a run's pages add up.
const TICKS = `tcpl-ticks/${pruning.key}`;
let ticked = new Set();

// A browser may allow no storage. The ticks then live on this page alone.
function withTicksKept(action) {
  try {
    action();
  } catch {
    for (const note of document.querySelectorAll(".unkept")) note.hidden = false;
  }
}

function recallTicks() {
  withTicksKept(() => {
    const kept = localStorage.getItem(TICKS);
    if (kept) ticked = new Set(JSON.parse(kept));
  });
}

function pruneCommand(origins) {
  const images = [...new Set(origins)].sort().map(quoted).join(" ");
  return `${pruning.command} ${outFlag(pruning.newRun, pruning.key + images)} --images ${images}`;
}

function showTicks() {
  for (const box of document.querySelectorAll(".tick")) box.checked = ticked.has(box.value);
  for (const panel of document.querySelectorAll(".pruning")) {
    panel.querySelector("[role=status]").textContent = `${counted(ticked.size, "picture")} ticked`;
    panel.querySelector("pre").textContent = ticked.size ? pruneCommand(ticked) : "Tick a picture to get the command.";
  }
}

function setTicks(origins, on) {
  recallTicks();
  for (const origin of origins) on ? ticked.add(origin) : ticked.delete(origin);
  withTicksKept(() => localStorage.setItem(TICKS, JSON.stringify([...ticked])));
  showTicks();
}

// What an enlarged picture of the evidence offers.
function removal(origin) {
  const others = [...ticked].filter(other => other !== origin).length;
  const box = make("input", {type: "checkbox", className: "tick", value: origin, checked: ticked.has(origin)});
  return [
    make("p", {className: "quiet"}, `To remove it from the evidence${others ? `, with the ${others} that you ticked` : ""}:`),
    make("pre", {}, pruneCommand([...ticked, origin])),
    make("label", {}, box, " Tick it, so that later commands remove it too"),
  ];
}

function refreshTicks() {
  recallTicks();
  showTicks();
}

document.addEventListener("change", ({target}) => target.matches(".tick") && setTicks([target.value], target.checked));
byId("tick-all")?.addEventListener("click", () => setTicks([...document.querySelectorAll(".tiles .tick")].map(box => box.value), true));
byId("untick-all")?.addEventListener("click", () => setTicks([...ticked], false));
addEventListener("storage", refreshTicks);
addEventListener("pageshow", refreshTicks);
refreshTicks();
