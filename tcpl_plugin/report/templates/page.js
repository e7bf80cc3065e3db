// What every page uses. Children that are strings become text, never markup.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const byId = id => document.getElementById(id);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
const fileName = path => path.split(/[\\/]/).pop();

// One argument of a shell command, quoted as Python's shlex.quote does.
const quoted = text => (/^[\w@%+=:,./-]+$/.test(text) ? text : `'${text.replaceAll("'", `'"'"'`)}'`);

// Eight hexadecimal digits, by FNV-1a.
function hashOf(text) {
  const hash = [...text].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619), 2166136261);
  return (hash >>> 0).toString(16).padStart(8, "0");
}

// A page cannot see which folders exist, so a new run is named after what goes into it.
const outFlag = (newRun, contents) => `--out ${quoted(`${newRun}-${hashOf(contents)}`)}`;

// A click on a picture enlarges it, with its map and without, and the next click closes it.
document.addEventListener("click", event => {
  const dialog = byId("enlarged"), frame = event.target.closest(".square")?.querySelector(".frame");
  if (dialog.open && event.detail < 2 && !event.target.closest("pre, label")) dialog.close();
  if (!frame) return;
  const plain = frame.cloneNode(true), image = plain.firstElementChild;
  plain.replaceChildren(image);
  const marked = frame.childElementCount > 1 && frame.cloneNode(true);
  dialog.replaceChildren(make("div", {className: "sides"}, plain, marked), make("p", {}, image.alt));
  if (frame.dataset.origin) dialog.append(...removal(frame.dataset.origin));
  dialog.showModal();
});
