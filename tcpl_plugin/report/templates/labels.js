// The labels that a person gives: kept by the browser, reviewed in one place, saved to a file and loaded from one.
// A page defines `showImages()`, which redraws its own part, and `goTo(item)`.
const STORAGE = "tcpl-labels/";
const onPage = new Map(data.cases.map(item => [item.fingerprint, item]));
const toUndo = [], toRedo = [];
// `labels` maps an image's fingerprint to its row. `saved` names the last file that was saved.
let labels = new Map(), saved = null, browserKeeps = true;

const labelOf = item => labels.get(item.fingerprint)?.label ?? "";
const rowOf = ({path, drawn, fingerprint}, label) => ({path, label, drawn: drawn || data.chosen, fingerprint});
const keyOf = row => row.fingerprint || row.path;
const labelled = rows => rows.filter(row => row.label);
const button = (text, onclick, properties = {}) => make("button", {type: "button", onclick, ...properties}, text);
const say = (...message) => byId("message").replaceChildren(...message.flat().filter(Boolean));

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
  const {blind, command, newRun} = data;
  const work = {rows: rowsToSave(), saved, unsaved: isUnsaved(), address: location.pathname, blind, command, newRun};
  withStorage(() => localStorage.setItem(STORAGE + data.key, JSON.stringify(work)));
  showLabels();
}

// Each entry is an image's key and its new row, or nothing to take its label back. `history` gets what reverses them.
function write(entries, history) {
  change(() => {
    history.push(entries.map(([key]) => [key, labels.get(key)]));
    for (const [key, row] of entries) row ? labels.set(key, row) : labels.delete(key);
  });
}

function put(entries) {
  if (!entries.length) return;
  toRedo.length = 0;
  write(entries, toUndo);
}

const setLabel = (item, name) => put([[item.fingerprint, name && rowOf(item, name)]]);

function replay(from, to) {
  const entries = from.pop();
  if (!entries) return;
  write(entries, to);
  if (entries.length === 1 && onPage.has(entries[0][0])) goTo(onPage.get(entries[0][0]));
}

const undo = () => replay(toUndo, toRedo);
const redo = () => replay(toRedo, toUndo);

function undoByKey(event) {
  const key = event.key?.toLowerCase();
  if (!(event.ctrlKey || event.metaKey) || event.altKey || !["z", "y"].includes(key) || byId("enlarged").open) return;
  // Text that is being typed has the browser's own undo.
  if (event.target.matches("input:not([type=checkbox])") && event.target.value !== event.target.defaultValue) return;
  event.preventDefault();
  if (key === "y" || event.shiftKey) redo();
  else undo();
}

// Saving

// A sample's skipped images are saved too, so that the file shows how much of the sample it is.
function rowsToSave() {
  const all = data.savesSkipped ? [...onPage].map(([key, item]) => [key, rowOf(item, "")]) : [];
  return [...new Map([...all, ...labels]).values()];
}

const isUnsaved = () => labels.size > 0 && saved !== nameFor(rowsToSave());

// There is no `newRun` where the command writes none, or names its own, as one kept by an earlier release does.
function showCommand(name, {command, newRun}) {
  const path = `${byId("folder").value.trim().replace(/[\\/]+$/, "")}/${name}`;
  const argument = path.startsWith("~/") ? `~/${quoted(path.slice(2))}` : quoted(path);
  byId("saved-as").textContent = name;
  const out = newRun ? ` ${outFlag(newRun, command + name)}` : "";
  byId("command").textContent = `${command} ${argument}${out}`;
  byId("folder").oninput = () => showCommand(name, {command, newRun});
  byId("saved").hidden = false;
}

function save() {
  change(() => (saved = nameFor(rowsToSave())));
  download(rowsToSave());
}

// Taking over labels from a file, or from the page that this one replaced

const isAbsolute = path => /^([\\/]|[a-z]:[\\/])/i.test(path);
const withSlashes = path => path.normalize().replaceAll("\\", "/");

// The images on this page that a row may mean. A relative path is matched by its end.
function imagesFor(row, byName) {
  if (row.fingerprint) return onPage.has(row.fingerprint) ? [onPage.get(row.fingerprint)] : [];
  const path = withSlashes(row.path.trim());
  const end = `/${path.replace(/^(\.\.?\/)+/, "")}`;
  const fits = other => other === path || (!isAbsolute(path) && other.endsWith(end));
  return (byName.get(fileName(path)) ?? []).filter(item => fits(withSlashes(item.path)));
}

function whyLeftOut(row, label, images) {
  if (images.length > 1) return "The path fits several images.";
  if (images.length) return objectionTo(label);
  // A sample that measures the model takes no other images in, and must not end up among labels for training.
  if (data.blind || !["", data.chosen, data.corrected].includes(row.drawn)) return "The image belongs to another sample.";
  // The saved file lies elsewhere, where a relative path would lead nowhere.
  return isAbsolute(row.path) ? objectionTo(label) : "The path is relative, and fits no image here.";
}

function adopt(rows, origin) {
  recall();
  const byName = new Map(), found = new Map(), leftOut = new Map();
  for (const item of data.cases) {
    const name = fileName(withSlashes(item.path));
    byName.set(name, [...(byName.get(name) ?? []), item]);
  }
  let matched = 0;
  for (const row of rows) {
    const images = imagesFor(row, byName);
    const label = classCalled(row.label.trim()) ?? row.label.trim();
    const reason = whyLeftOut(row, label, images);
    if (images.length === 1) matched++;
    if (reason) leftOut.set(reason, (leftOut.get(reason) ?? 0) + 1);
    else found.set(keyOf(images[0] ?? row), rowOf(images[0] ?? row, label));
  }
  const differing = [...found].filter(([key, row]) => labels.has(key) && labels.get(key).label !== row.label);
  const added = [...found].filter(([key]) => !labels.has(key));
  const newClasses = [...new Set(added.map(([, row]) => row.label))].filter(name => !classNames().includes(name));
  const difference = ([key, row]) => `${fileName(row.path)} (yours ${labels.get(key).label}, theirs ${row.label})`;
  const useTheirs = () => {
    put(differing);
    say();
  };
  const elsewhere = added.filter(([key]) => !onPage.has(key)).length;
  put(added);
  say(`Added ${counted(added.length, "label")} from ${origin}. `,
    !matched && "None matched an image on this page. ",
    elsewhere && `Saved with yours, though not on this page: ${counted(elsewhere, "image")}. `,
    newClasses.length && `New classes: ${newClasses.join(", ")}. `,
    [...leftOut].map(([reason, count]) => `Left out ${counted(count, "label")}: ${reason} `),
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
    showCommand(nameFor(work.rows), work);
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
  byId("undo").disabled = !toUndo.length;
  byId("redo").disabled = !toRedo.length;
  // A command for a file that lacks the latest labels is not left standing.
  if (saved === nameFor(rowsToSave())) showCommand(saved, data);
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
  document.addEventListener("keydown", undoByKey);
  // A double click counts once. A button that was clicked, or a tool however pressed, is not left for Enter to press again.
  document.addEventListener("click", event => {
    const pressed = event.target.closest("button, summary");
    if (!pressed) return;
    if (event.detail || pressed.matches("#undo, #redo, #load, #save")) pressed.blur();
    if (event.detail > 1 && !pressed.matches(".repeats")) event.stopPropagation();
  }, {capture: true});
  byId("save").onclick = save;
  byId("undo").onclick = undo;
  byId("redo").onclick = redo;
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
  // An earlier release may have kept names that the command refuses.
  const objections = classNames().map(objectionTo).filter(Boolean);
  if (objections.length) say(`Change these labels before you save. ${objections.join(" ")}`);
}
