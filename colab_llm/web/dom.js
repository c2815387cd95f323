// Building and updating elements. A string only ever becomes a text node, never HTML.

export const $ = (id) => document.getElementById(id);

/** `on…` attributes are listeners. Children are nodes, strings or lists; empty ones are skipped. */
export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  let text = ""; // strings in a row make one node
  for (const child of children.flat()) {
    if (typeof child === "string") text += child;
    else if (child) {
      if (text) node.append(text);
      node.append(child);
      text = "";
    }
  }
  if (text) node.append(text);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  return node;
}

export function icon(name) {
  const svg = $("icon").content.firstElementChild.cloneNode(true);
  svg.firstElementChild.setAttribute("href", `#i-${name}`);
  return svg;
}

export function iconButton(name, label, onclick) {
  const attributes = { type: "button", class: "icon", title: label, "aria-label": label, onclick };
  return el("button", attributes, icon(name));
}

/** `text` is given the button, and returns what to copy. */
export function copyButton(label, text) {
  return iconButton("copy", label, async ({ currentTarget: button }) => {
    await copy(text(button));
    button.replaceChildren(icon("check"));
    $("announcer").textContent = "Copied";
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // A page on plain HTTP has only the old way.
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill, { once: true });
  document.execCommand("copy");
}

/** A click can put another button under the pointer, such as Stop, or the next row's Delete. */
export function ignoreStrayDoubleClicks() {
  let first;
  const check = (event) => {
    const button = event.target.closest("button");
    if (event.detail < 2) first = button;
    else if (button && button !== first) {
      event.preventDefault();
      event.stopPropagation();
    }
  };
  // A click with no pointer, such as a key's or a script's, has the detail 0.
  addEventListener("click", (event) => event.detail && check(event), { capture: true });
}

export function download(name, type, text) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  el("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Makes `live`'s children like `wanted`'s, keeping the nodes that hold a selection or a scroll. */
export function patch(live, wanted) {
  let old = live.firstChild;
  for (const node of [...wanted.childNodes]) {
    const next = old?.nextSibling;
    if (!old) live.append(node);
    else if (old instanceof Text && node instanceof Text && node.data.startsWith(old.data)) {
      if (node.length > old.length) old.appendData(node.data.slice(old.length));
    } else if (old.isEqualNode(node)) {
      // Finished text stays as it is.
    } else if (!old.cloneNode().isEqualNode(node.cloneNode())) old.replaceWith(node);
    else if (old.nodeName !== "BUTTON") patch(old, node); // a button may be showing its tick
    old = next;
  }
  while (old) {
    const next = old.nextSibling;
    old.remove();
    old = next;
  }
}
