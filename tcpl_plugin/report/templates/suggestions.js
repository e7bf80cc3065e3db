// One image at a time. A label moves on to the next image that has none.
const KEYS = 9, MOST_BUTTONS = 70;
const queue = data.cases.map((item, number) => make("button", {title: shortName(item.path), onclick: () => show(number)},
  make("img", {src: data.pictures[item.picture][0], alt: `Image ${number + 1}`})));
let current = 0;

// Few classes keep their keys from image to image. Of many, the model's likeliest get them.
function keysFor(item) {
  if (data.classes.every(name => name.length === 1)) return new Map(data.classes.map(name => [name, name]));
  const names = classNames().filter(name => name !== data.unknown);
  return new Map((names.length <= KEYS ? names : item.likeliest).map((name, n) => [`${n + 1}`, name]));
}

function choices(item) {
  const keyOf = new Map([...keysFor(item)].map(([key, name]) => [name, key]));
  const others = classNames().filter(name => data.classes.length <= MOST_BUTTONS || !data.classes.includes(name));
  return [...new Set([...keyOf.keys(), ...others])].map(name => {
    const key = keyOf.has(name) && keyOf.get(name) !== name && [make("kbd", {}, keyOf.get(name)), " "];
    const button = make("button", {value: name, onclick: () => give(name)}, key, name);
    button.setAttribute("aria-pressed", labels.get(item.path) === name);
    return button;
  });
}

function show(number) {
  current = (number + queue.length) % queue.length;
  const item = data.cases[current], name = labels.get(item.path);
  const given = name && tag(`your label: ${name}${isNewClass(name) ? ", a new class" : ""}`, "right");
  byId("current").replaceChildren(card(item, given));
  byId("choices").replaceChildren(...choices(item));
  byId("progress").textContent = labels.size === queue.length
    ? `All ${queue.length} are labelled. Save them.`
    : `Image ${current + 1} of ${queue.length}; ${labels.size} labelled.`;
  queue.forEach((button, n) => {
    button.classList.toggle("done", labels.has(data.cases[n].path));
    button.setAttribute("aria-current", n === current);
  });
  byId("queue").scrollLeft = queue[current].offsetLeft - queue[0].offsetLeft - byId("queue").clientWidth / 2;
  document.activeElement.blur();
}

function showUnlabelled(from) {
  const onward = queue.map((_, step) => (from + step) % queue.length);
  show(onward.find(number => !labels.has(data.cases[number].path)) ?? current);
}

function give(name) {
  setLabel(data.cases[current], name);
  if (name) showUnlabelled(current + 1);
  else show(current);
}

document.addEventListener("keydown", event => {
  if (event.target.matches("input") || byId("enlarged").open || event.ctrlKey || event.metaKey || event.altKey) return;
  if (event.key === "Enter" && event.target.matches("button, summary")) return;
  const item = data.cases[current], name = keysFor(item).get(event.key);
  const action = name ? () => give(name) : {
    ArrowLeft: () => show(current - 1),
    ArrowRight: () => show(current + 1),
    Enter: () => give(item.label),
    Backspace: () => give(""),
    "/": () => byId("typed").focus(),
  }[event.key];
  if (!action) return;
  event.preventDefault();
  // A key that is held down must not label one image after another.
  if (!event.repeat || event.key.startsWith("Arrow")) action();
});
byId("naming").onsubmit = event => {
  event.preventDefault();
  if (byId("typed").value.trim()) give(byId("typed").value);
  byId("typed").value = "";
};
byId("clear").onclick = () => give("");
byId("skip").onclick = () => show(current + 1);
byId("save").onclick = () => saveLabels(data.cases);
byId("queue").append(...queue);
showUnlabelled(0);
