// Formulas. The server turns LaTeX into a tree of MathML, and until that comes the source shows.

import { el } from "./dom.js";
import * as server from "./server.js";

const MATHML = "http://www.w3.org/1998/Math/MathML";
const BATCH = 32;
const LONGEST = 2000;
const trees = new Map(); // by LaTeX. null, if it cannot be drawn
let asking = false;

/** `source` has its delimiters. */
export function formula(latex, isBlock, source) {
  latex = latex.trim();
  const node = el("span", { class: isBlock ? "maths block" : "maths", title: latex }, source);
  if (trees.has(latex)) fill(node);
  else if (latex.length <= LONGEST) {
    node.classList.add("undrawn");
    if (!asking) drawWaiting();
  }
  return node;
}

function fill(node) {
  node.classList.remove("undrawn");
  if (!trees.get(node.title)) return;
  node.replaceChildren(build(trees.get(node.title)));
  if (node.matches(".block")) node.firstChild.setAttribute("display", "block");
}

function build([tag, attributes, ...children]) {
  const node = document.createElementNS(MATHML, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.map((child) => (typeof child === "string" ? child : build(child))));
  if (tag === "mi" && /^([a-z]{2,}|[±∓])$/.test(node.textContent)) node.classList.add("spaced"); // sin x
  return node;
}

/** In batches, a few a second: ngrok's free plan counts requests. */
async function drawWaiting() {
  const waiting = () => [...document.querySelectorAll(".maths.undrawn")];
  const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
  asking = true;
  for (await pause(50); waiting().length; await pause(250)) {
    const batch = [...new Set(waiting().map((node) => node.title))].slice(0, BATCH);
    try {
      (await server.mathml(batch)).forEach((tree, index) => trees.set(batch[index], tree));
    } catch (failure) {
      if (failure.status === 401) break;
      await pause(10_000);
    }
    for (const node of waiting()) if (trees.has(node.title)) fill(node);
  }
  asking = false;
}

/** For formulas that were shown while there was no key. */
export const resume = () => asking || drawWaiting();
