// Only one page of the images that pass the filters is ever drawn, so their number hardly matters.
const CARDS_A_PAGE = 20;
const ORDERS = {file: () => 0, least: (a, b) => a.confidence - b.confidence, most: (a, b) => b.confidence - a.confidence};
const MARKS = {wrong: item => item.wrong, unknown: item => item.label === data.unknown, changed: wasChanged};
let chosen = [], page = 0, correctors = [];

function offer(id, names) {
  const counts = new Map();
  for (const name of names) if (name !== null) counts.set(name, (counts.get(name) ?? 0) + 1);
  const sorted = [...counts.keys()].sort(new Intl.Collator(undefined, {numeric: true}).compare);
  byId(id).append(...sorted.map(value => make("option", {value}, `${value} (${counts.get(value)})`)));
  byId(id).parentElement.hidden = !counts.size;
}

function corrector(item) {
  const input = make("input", {size: 14, placeholder: "a class"}), note = tag("", "guess");
  const show = () => {
    input.defaultValue = labelOf(item);
    if (input !== document.activeElement) input.value = labelOf(item);
    note.textContent = isNewClass(labelOf(item)) ? "a new class" : "";
  };
  input.setAttribute("list", "classes");
  input.onchange = () => {
    const typed = input.value.trim(), fitting = classCalled(typed) ? [classCalled(typed)] : classesLike(typed);
    // A near match is a guess at what was meant, so it is asked about.
    const isNear = fitting.length === 1 && !classCalled(typed) && !isPartOf(typed, fitting[0]);
    if (!typed) setLabel(item, "");
    else if (fitting.length === 1 && (!isNear || confirm(`Did you mean “${fitting[0]}”?`))) setLabel(item, fitting[0]);
    else if (fitting.length > 1) note.textContent = `“${typed}” fits ${fitting.length} classes: type more`;
    else if (objectionTo(typed)) note.textContent = objectionTo(typed);
    else if (confirmNewClass(typed)) setLabel(item, typed);
    input.value = labelOf(item);
  };
  correctors.push(show);
  show();
  return [note, make("label", {}, "It is really ", input)];
}

function showImages() {
  byId("classes").replaceChildren(...classNames().map(value => make("option", {value})));
  correctors.forEach(show => show());
}

function turnTo(number) {
  [page, correctors] = [number, []];
  const start = page * CARDS_A_PAGE, shown = chosen.slice(start, start + CARDS_A_PAGE);
  byId("cards").replaceChildren(...shown.map(item => card(item, ...(data.correctable ? corrector(item) : []))));
  byId("count").textContent = shown.length ? `${start + 1}–${start + shown.length} of ${chosen.length}` : "No image fits.";
  byId("previous").disabled = !page;
  byId("next").disabled = start + CARDS_A_PAGE >= chosen.length;
  scrollTo(0, 0);
}

function filter() {
  const [label, truth, search, order] = ["predicted", "truth", "search", "order"].map(id => byId(id).value);
  const tests = Object.keys(MARKS).filter(id => byId(id).checked).map(id => MARKS[id]), sought = search.trim().toLowerCase();
  // Folders that all the images share would match every one of them.
  const name = item => (/[\\/]/.test(sought) ? item.path : shortName(item.path)).toLowerCase();
  chosen = data.cases.filter(item => (!label || item.label === label) && (!truth || item.truth === truth)
    && (!sought || name(item).includes(sought)) && tests.every(test => test(item))).sort(ORDERS[order]);
  turnTo(0);
}

function goTo(item) {
  if (!chosen.includes(item)) {
    byId("filters").reset();
    filter();
  }
  const position = chosen.indexOf(item);
  turnTo(Math.floor(position / CARDS_A_PAGE));
  byId("cards").children[position % CARDS_A_PAGE].scrollIntoView({block: "center"});
}

offer("predicted", data.cases.map(item => item.label));
offer("truth", data.cases.map(item => item.truth));
byId("wrong").parentElement.hidden = data.cases.every(item => item.truth === null);
byId("changed").parentElement.hidden = data.cases.every(item => item.before === null);
byId("unknown").parentElement.hidden = !data.cases.some(MARKS.unknown);
byId("filters").oninput = filter;
byId("filters").onsubmit = event => event.preventDefault();
byId("previous").onclick = () => turnTo(page - 1);
byId("next").onclick = () => turnTo(page + 1);
filter();
startLabelling();
