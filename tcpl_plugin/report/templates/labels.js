// The labels that a person gives: kept by the browser, reviewed in one place, saved to a file and loaded from one.
// A page defines `showImages()`, which redraws its own part, and `goTo(item)`.
const STORAGE = "tcpl-labels/";
const onPage = new Map(data.cases.map(item => [item.fingerprint, item]));
const undone = [];
// `labels` maps an image's fingerprint to its row. `saved` names the last file that was saved.
let labels = new Map(), saved = null, browserKeeps = true;

const labelOf = item => labels.get(item.fingerprint)?.label ?? "";
const rowOf = ({path, drawn, fingerprint}, label) => ({path, label, drawn: drawn || data.chosen, fingerprint});
const keyOf = row => row.fingerprint || row.path;
const labelled = rows => rows.filter(row => row.label);
const button = (text, onclick, properties = {}) => make("button", {type: "button", onclick, ...properties}, text);
const say = (...message) => byId("message").replaceChildren(...message.flat().filter(Boolean));

// Class names

const letters = name => name.replace(/(?<=\D)[\s_-]+(?=\w)|(?<=\w)[\s_-]+(?=[^\W\d])/g, "").trim().toLowerCase();
const isNewClass = name => Boolean(name) && name !== data.unknown && !data.classes.includes(name);
const classNames = () => [...new Set([...data.classes, data.unknown, ...[...labels.values()].map(row => row.label).sort()])];

// The class that a name means: it may differ in case or spacing, or have lost its leading zeros in a spreadsheet.
function classCalled(name) {
  const names = classNames(), same = text => letters(text.normalize()).replace(/^0+(?=\d+$)/, "");
  return names.includes(name) ? name : names.find(other => same(other) === same(name));
}

// The classes that part of a name fits, the best first.
function classesLike(typed) {
  const part = letters(typed), names = classNames();
  const fitting = test => names.filter(name => test(letters(name)));
  const found = [classCalled(typed), ...fitting(name => name.startsWith(part)), ...fitting(name => name.includes(part))];
  return [...new Set(found.filter(Boolean))];
}

const confirmNewClass = name => confirm(`The model has no class “${name}”. Add it as a new class?`);

// Keeping

// A browser may allow no storage, or have no room. The labels then live in this tab alone.
function withStorage(action) {
  try {
    if (browserKeeps) return action();
  } catch {
    browserKeeps = false;
    byId("unkept").hidden = false;
  }
}

function recall() {
  withStorage(() => {
    const kept = JSON.parse(localStorage.getItem(STORAGE + data.key));
    if (kept) [labels, saved] = [new Map(labelled(kept.rows).map(row => [keyOf(row), row])), kept.saved];
  });
}

// What another tab has kept is read first, so that neither overwrites the other.
function change(action) {
  recall();
  action();
  const work = {rows: rowsToSave(), saved, unsaved: isUnsaved(), address: location.pathname, blind: data.blind, command: data.command};
  withStorage(() => localStorage.setItem(STORAGE + data.key, JSON.stringify(work)));
  showLabels();
}

// Each entry is an image's key and its new row, or nothing to take its label back.
function put(entries, remember = true) {
  change(() => {
    if (remember) undone.push(entries.map(([key]) => [key, labels.get(key)]));
    for (const [key, row] of entries) row ? labels.set(key, row) : labels.delete(key);
  });
}

const setLabel = (item, name) => put([[item.fingerprint, name && rowOf(item, name)]]);

function undo() {
  const entries = undone.pop();
  if (!entries) return;
  put(entries, false);
  if (entries.length === 1 && onPage.has(entries[0][0])) goTo(onPage.get(entries[0][0]));
}

// Saving

// A sample's skipped images are saved too, so that the file shows how much of the sample it is.
function rowsToSave() {
  const all = data.savesSkipped ? [...onPage].map(([key, item]) => [key, rowOf(item, "")]) : [];
  return [...new Map([...all, ...labels]).values()];
}

const isUnsaved = () => labels.size > 0 && saved !== nameFor(rowsToSave());

function showCommand(name, command) {
  const path = `${byId("folder").value.trim().replace(/[\\/]+$/, "")}/${name}`;
  const argument = path.startsWith("~/") ? `~/${quoted(path.slice(2))}` : quoted(path);
  byId("saved-as").textContent = name;
  byId("command").textContent = `${command} ${argument}`;
  byId("folder").oninput = () => showCommand(name, command);
  byId("saved").hidden = false;
}

function save() {
  change(() => (saved = nameFor(rowsToSave())));
  download(rowsToSave());
}

// Taking over labels from a file, or from the page that this one replaced

function adopt(rows, origin) {
  recall();
  const byPath = new Map(data.cases.map(item => [item.path, item])), found = new Map(), refused = [];
  for (const row of rows) {
    const item = onPage.get(row.fingerprint) ?? (row.fingerprint ? null : byPath.get(row.path));
    const label = classCalled(row.label.trim()) ?? row.label.trim();
    // A sample that measures the model takes no other images in, and must not end up among labels for training.
    if (!item && (data.blind || !["", data.chosen, data.corrected].includes(row.drawn))) refused.push(row);
    else found.set(keyOf(item ?? row), rowOf(item ?? row, label));
  }
  const differing = [...found].filter(([key, row]) => labels.has(key) && labels.get(key).label !== row.label);
  const added = [...found].filter(([key]) => !labels.has(key));
  const newClasses = [...new Set(added.map(([, row]) => row.label))].filter(name => !classNames().includes(name));
  const difference = ([key, row]) => `${fileName(row.path)} (yours ${labels.get(key).label}, theirs ${row.label})`;
  const useTheirs = () => {
    put(differing);
    say();
  };
  put(added);
  say(`Added ${counted(added.length, "label")} from ${origin}. `,
    newClasses.length && `New classes: ${newClasses.join(", ")}. `,
    refused.length && `Left out ${counted(refused.length, "label")} of images that belong to another sample. `,
    differing.length && [`Kept yours where the two differ: ${differing.map(difference).join(", ")}. `, button("Use theirs", useTheirs)]);
}

async function load() {
  const [file] = byId("file").files;
  try {
    adopt(await readRows(file), file.name);
  } catch (error) {
    say(`Could not load ${file.name}: ${error.message}.`);
  }
  byId("file").value = "";
}

function offerBack(key, work) {
  const rows = labelled(work.rows);
  const settling = action => () => {
    if (action() === false) return;
    withStorage(() => localStorage.setItem(key, JSON.stringify({...work, unsaved: false})));
    offer.remove();
  };
  const saveApart = () => {
    download(work.rows);
    showCommand(nameFor(work.rows), work.command);
  };
  const offer = make("div", {className: "card row notice"},
    `The page that was here before has ${counted(rows.length, "label")} that you never saved.`,
    !work.blind && !data.blind && button("Add them here", settling(() => adopt(rows, "the earlier page"))),
    button("Save them", settling(saveApart)),
    button("Discard them", settling(() => confirm(`Discard ${counted(rows.length, "label")}?`))));
  byId("earlier").append(offer);
}

// Showing

function overviewTile(key, row) {
  const item = onPage.get(key), open = () => {
    toggleOverview(false);
    goTo(item);
  };
  const image = item && make("img", {src: data.pictures[item.picture][0], alt: row.path, loading: "lazy"});
  return make("figure", {},
    item ? button(image, open, {className: "thumbnail"}) : make("span", {className: "thumbnail quiet"}, "not on this page"),
    make("figcaption", {title: row.path}, fileName(row.path), item?.label && ` (the model: ${item.label})`),
    row.label && button("Remove label", () => put([[key]]), {className: "quiet"}));
}

function showOverview() {
  const groups = new Map([...classNames(), ""].map(name => [name, []]));
  for (const row of rowsToSave()) groups.get(row.label).push(overviewTile(keyOf(row), row));
  const sections = [...groups].filter(([, tiles]) => tiles.length).map(([name, tiles]) => make("section", {className: "card"},
    make("h3", {}, `${name || "Not labelled"}${isNewClass(name) ? ", a new class" : ""} (${tiles.length})`),
    make("div", {className: "tiles"}, tiles)));
  byId("overview").replaceChildren(...(sections.length ? sections : [make("p", {}, "No image has been labelled yet.")]));
}

function toggleOverview(shown = byId("overview").hidden) {
  [byId("overview").hidden, byId("work").hidden] = [!shown, shown];
  byId("review").setAttribute("aria-pressed", shown);
  showLabels();
}

function showLabels() {
  byId("save").textContent = `Save ${counted(labels.size, "label")}`;
  byId("save").disabled = !labels.size;
  byId("undo").disabled = !undone.length;
  // A command for a file that lacks the latest labels is not left standing.
  if (saved === nameFor(rowsToSave())) showCommand(saved, data.command);
  else byId("saved").hidden = true;
  if (!byId("overview").hidden) showOverview();
  showImages();
}

function startLabelling() {
  const refresh = () => {
    recall();
    showLabels();
  };
  addEventListener("storage", refresh);
  addEventListener("beforeunload", event => browserKeeps || !isUnsaved() || event.preventDefault());
  // A double click counts once, and a button that was clicked does not stay focused for Enter to press again.
  document.addEventListener("click", event => {
    const pressed = event.detail && event.target.closest("button, summary");
    if (pressed) pressed.blur();
    if (pressed && event.detail > 1 && !pressed.matches(".repeats")) event.stopPropagation();
  }, {capture: true});
  byId("save").onclick = save;
  byId("undo").onclick = undo;
  byId("review").onclick = () => toggleOverview();
  byId("load").onclick = () => byId("file").click();
  byId("file").onchange = load;
  withStorage(() => {
    for (const key of Object.keys(localStorage).filter(key => key.startsWith(STORAGE) && key !== STORAGE + data.key)) {
      const work = JSON.parse(localStorage.getItem(key));
      if (work.address === location.pathname && work.unsaved) offerBack(key, work);
    }
  });
  refresh();
}
