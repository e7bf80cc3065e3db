// The labels that a person gives, by path. The browser keeps them, and they are saved as a CSV file.
const labels = new Map();
const letters = name => name.replace(/(?<=\D)[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])/g, "").toLowerCase();
const classNames = () => [...new Set([...data.classes, ...[...labels.values()].sort(), data.unknown])];

// A browser may allow no storage, or have no room.
function withStorage(action) {
  try {
    action();
  } catch {
    byId("unkept").hidden = false;
  }
}

function recall() {
  withStorage(() => {
    const kept = JSON.parse(localStorage.getItem(data.key) ?? "[]");
    labels.clear();
    kept.forEach(([path, name]) => labels.set(path, name));
  });
}

// An empty name takes the label back. One that differs from a class only in case or spacing is that class.
function setLabel(item, typed) {
  labels.delete(item.path);
  const name = typed.trim(), known = classNames();
  if (name) labels.set(item.path, known.includes(name) ? name : known.find(other => letters(other) === letters(name)) ?? name);
  withStorage(() => localStorage.setItem(data.key, JSON.stringify([...labels])));
  showLabels();
}

function showLabels() {
  byId("classes").replaceChildren(...classNames().map(value => make("option", {value})));
  byId("save").textContent = `Save ${labels.size} label${labels.size === 1 ? "" : "s"}`;
}

function isNewClass(name) {
  return Boolean(name) && name !== data.unknown && !data.classes.includes(name);
}

function saveLabels(items) {
  // The apostrophe keeps a spreadsheet from running a cell as a formula. tcpl takes it off again.
  const cell = text => `"${data.formulaStarts.includes(text[0]) ? "'" : ""}${text.replaceAll('"', '""')}"`;
  const rows = items.map(({path}) => `${cell(path)},${labels.has(path) ? cell(labels.get(path)) : ""}\r\n`);
  const href = URL.createObjectURL(new Blob(["path,label\r\n", ...rows], {type: "text/csv"}));
  make("a", {href, download: data.file}).click();
}

// Another tab has changed them.
addEventListener("storage", () => {
  recall();
  showLabels();
});
recall();
showLabels();
