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

// A click on a picture enlarges it, with its map and without, and the next click closes it.
document.addEventListener("click", event => {
  const dialog = byId("enlarged"), frame = event.target.closest(".square")?.querySelector(".frame");
  if (dialog.open && event.detail < 2 && !event.target.closest("pre")) dialog.close();
  if (!frame) return;
  const plain = frame.cloneNode(true), image = plain.firstElementChild;
  plain.replaceChildren(image);
  const marked = frame.childElementCount > 1 && frame.cloneNode(true);
  dialog.replaceChildren(make("div", {className: "sides"}, plain, marked), make("p", {}, image.alt));
  if (frame.dataset.prune) dialog.append(make("p", {className: "quiet"}, "To remove it from the evidence:"), make("pre", {}, frame.dataset.prune));
  dialog.showModal();
});

// The ticked pictures of a form make up its `tcpl prune` command.
for (const form of document.querySelectorAll("form[data-prune]")) {
  form.oninput = () => {
    const ticked = [...new Set([...form.querySelectorAll(":checked")].map(box => quoted(box.value)))];
    form.querySelector("pre").textContent = `${form.dataset.prune} ${ticked.join(" ") || "…"}`;
  };
  form.oninput();
}
