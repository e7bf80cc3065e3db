// One image at a time. A label moves on to the next image that has none.
// Keys follow the model's order of classes, so they never move. Digits in class names are left for typing those names.
const KEYS = new Map(
  data.classes.every(name => name.length === 1) ? data.classes.map(name => [name, name])
    : data.classes.some(name => /^\d/.test(name)) ? []
      : data.classes.slice(0, 9).map((name, position) => [`${position + 1}`, name]));
const KEY_OF = new Map([...KEYS].map(([key, name]) => [name, key]));
const typed = () => byId("typed").value.trim();
let current = 0, displayed = null, highlighted = 0;
// Whether Backspace has just emptied the box. One press too many must not clear the image's label.
let erasing = false;

function showChoices() {
  const names = typed() ? classesLike(typed()) : classNames();
  const buttons = names.map(name => {
    const key = KEY_OF.has(name) && KEY_OF.get(name) !== name && [make("kbd", {}, KEY_OF.get(name)), " "];
    const choice = button([key, name].flat(), () => give(name), {value: name, className: isNewClass(name) ? "guess" : ""});
    choice.setAttribute("aria-pressed", labelOf(data.cases[current]) === name);
    return choice;
  });
  const isNew = typed() && !classCalled(typed());
  const objection = isNew ? objectionTo(typed()) : "";
  // A name that is half typed is no mistake.
  byId("objection").textContent = names.some(name => isPartOf(typed(), name)) ? "" : objection;
  if (isNew && !objection) {
    buttons.push(button(`Add “${typed()}” as a new class…`, () => confirmNewClass(typed()) && give(typed()), {id: "add"}));
  }
  byId("choices").replaceChildren(...buttons);
  byId("agree").disabled = Boolean(typed());
  if (!typed() || !buttons.length) return;
  const chosen = buttons.at(highlighted % buttons.length);
  chosen.classList.add("highlighted");
  chosen.scrollIntoView({block: "nearest"});
}

function showImages() {
  const item = data.cases[current], name = labelOf(item), done = data.cases.filter(labelOf).length, all = data.cases.length;
  if (displayed !== item) {
    byId("image").replaceChildren(make("img", {src: data.pictures[item.picture][0], alt: `Image ${current + 1}`}));
    Object.assign(byId("name"), {textContent: fileName(item.path), title: item.path});
    byId("reasons").replaceChildren(...(item.evidence ? [card(item)] : []));
    displayed = item;
  }
  const effect = name ? " keeps your label: " : " agrees with the model: ";
  if (!data.blind) byId("agree").replaceChildren(make("kbd", {}, "Enter"), effect, make("b", {}, name || item.label));
  byId("given").textContent = name ? `Your label: ${name}${isNewClass(name) ? ", a new class" : ""}` : "";
  byId("progress").textContent = `Image ${current + 1} of ${all}; ${done === all && isUnsaved() ? "all labelled. Save them." : `${done} labelled.`}`;
  showChoices();
}

function show(number) {
  current = (number + data.cases.length) % data.cases.length;
  byId("typed").value = "";
  erasing = false;
  // The keys are the image's again, whichever control led here.
  document.activeElement.blur();
  showImages();
}

const goTo = item => show(data.cases.indexOf(item));

function showUnlabelled(from) {
  const onward = data.cases.map((_, step) => (from + step) % data.cases.length);
  show(onward.find(number => !labelOf(data.cases[number])) ?? current);
}

function give(name) {
  setLabel(data.cases[current], name);
  showUnlabelled(current + 1);
}

// The model's answer never replaces a person's.
function agree() {
  if (data.blind) return;
  const item = data.cases[current];
  if (labelOf(item)) showUnlabelled(current + 1);
  else give(item.label);
}

const clear = () => labelOf(data.cases[current]) && setLabel(data.cases[current], "");

function highlight(position) {
  highlighted = position;
  showChoices();
}

function actionOf({key, target}) {
  const moves = {ArrowLeft: () => show(current - 1), ArrowRight: () => show(current + 1), Enter: agree};
  if (target === byId("typed")) {
    if (!typed() && key in moves) return moves[key];
    return {
      Enter: () => byId("choices").querySelector(".highlighted")?.click(),
      ArrowDown: () => highlight(highlighted + 1),
      ArrowUp: () => highlight(highlighted - 1),
      Escape: () => show(current),
    }[key];
  }
  // A control that was reached with Tab keeps its own keys.
  if (target.matches("input, select") || (target.matches("button, summary, a") && ["Enter", " "].includes(key))) return;
  if (KEYS.has(key)) return () => give(KEYS.get(key));
  // Any other letter starts a name.
  if (/^[^\s/]$/u.test(key)) return void byId("typed").focus();
  return {
    ...moves,
    Backspace: () => erasing || clear(),
    "/": () => byId("typed").focus(),
  }[key];
}

document.addEventListener("keydown", event => {
  if (byId("work").hidden || byId("enlarged").open || event.isComposing || event.ctrlKey || event.metaKey || event.altKey) return;
  const action = actionOf(event);
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label one image after another.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
byId("typed").oninput = event => {
  erasing = !event.target.value && !event.isComposing;
  if (erasing) event.target.blur();
  highlight(0);
};
byId("agree").onclick = agree;
byId("clear").onclick = clear;
byId("back").onclick = () => show(current - 1);
byId("skip").onclick = () => show(current + 1);
startLabelling();
showUnlabelled(0);
