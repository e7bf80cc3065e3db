// Children that are strings become text, never markup.
function make(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter(Boolean));
  return node;
}

const byId = id => document.getElementById(id);

// A click on any picture enlarges it, with its boxes, and the next click closes it.
document.addEventListener("click", event => {
  const dialog = byId("enlarged"), frame = event.target.closest(".square")?.querySelector(".frame");
  if (dialog.open) return dialog.close();
  if (!frame) return;
  dialog.replaceChildren(frame.cloneNode(true), make("p", {}, frame.querySelector("img").alt));
  dialog.showModal();
});
