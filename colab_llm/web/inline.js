// Markdown within a line: code, maths, emphasis and links. One pass, with a bounded stack of open marks.

import { el } from "./dom.js";
import { formula } from "./maths.js";

const MOST_OPEN = 16;
const MARKS =
  /\\[!-/:-@[-`{-~\n]|\$\$?|`+|\*+|_+|~~+|!?\[|\]|\n|<https?:\/\/[^\s<>]+>|\bhttps?:\/\//g;
const TARGET = /\(<?((?:[^\s()<>]|\([^\s()<>]*\))*)>?(?: +"[^"\n]*")?\)/y;
const BARE_URL = /(?:[^\s<>()[\]`*"]|\([^\s<>()[\]]*\))+/y;
// By its opening mark, the rest of a formula. None reads past the next such mark.
const FORMULAS = {
  "\\(": /((?:\\[^()]|[^\\])+)\\\)/y,
  "\\[": /((?:\\[^[\]]|[^\\])+)\\\]/y,
  $$: /((?:\\[^]|[^\\$`])+)\$\$/y,
  // Not prices or variables, as in "$5 or $6", "5 $ or 6 $" and "$HOME/$USER". But "$n$th".
  $: /(?<!\d ?\$)((?! )(?:\\.|[^\\$`\n])+(?<! )| (?:\\.|[^\\$`\n])+ )\$(?=th\b|s\b|[^\w{]|$)/y,
};
const PUNCTUATION = /[\p{P}\p{S}]/u;
// These scripts have no spaces, so a mark stands between their punctuation and their letters.
const UNSPACED = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Hangul}]/u;

/** Nodes and strings. While the text is `growing`, marks that are still open count as closed. */
export function inline(text, growing = false) {
  const out = [];
  const open = []; // each with its mark, and the index of that mark in `out`
  const nextTicks = backtickPairs(text);
  const marks = new RegExp(MARKS);
  let at = 0;

  function push(mark) {
    if (open.push({ mark, index: out.push(mark) - 1 }) > MOST_OPEN) open.shift();
  }

  function code(ticks) {
    const end = nextTicks.get(at) ?? (growing ? text.length : null);
    if (end === null) return out.push(ticks);
    const body = text.slice(at, end).replaceAll("\n", " ");
    const padded = body.startsWith(" ") && body.endsWith(" ") && body.trim();
    out.push(el("code", {}, padded ? body.slice(1, -1) : body));
    at = end + ticks.length;
  }

  /** Wraps all that follows `open[place]` with up to `count` of its marks, and says how many. */
  function close(place, count) {
    const { mark, index } = open.splice(place)[0];
    const used = Math.min(2, count, mark.length);
    const children = out.splice(index).slice(1);
    if (mark.length > used) push(mark.slice(used));
    out.push(el(mark[0] === "~" ? "del" : used === 2 ? "strong" : "em", {}, children));
    return used;
  }

  function emphasis(run) {
    if (run.length > 3) return out.push(run);
    const [opens, closes] = sides(run, text[at - run.length - 1] ?? " ", text[at] ?? " ");
    // Between two letters, one mark does not close two: *a**b**c*
    const fits = ({ mark }) => mark[0] === run[0] && !(opens && mark.length + run.length === 3);
    for (let place; run && closes && (place = open.findLastIndex(fits)) >= 0;) {
      run = run.slice(close(place, run.length));
    }
    if (run && opens) push(run);
    else if (!(growing && at === text.length)) out.push(run);
  }

  function bracket() {
    const place = open.findLastIndex(({ mark }) => mark.endsWith("["));
    const target = place >= 0 && matchAt(TARGET, text, at);
    if (target) {
      at += target[0].length;
      const label = out.splice(open.splice(place)[0].index).slice(1);
      return out.push(link(target[1], label));
    }
    if (place >= 0) open.splice(place, 1);
    out.push("]");
  }

  function bareUrl(scheme) {
    let rest = matchAt(BARE_URL, text, at)?.[0] ?? "";
    while (rest && ".,:;!?'_~".includes(rest.at(-1))) rest = rest.slice(0, -1);
    at += rest.length;
    const inLabel = open.some(({ mark }) => mark.endsWith("["));
    out.push(inLabel ? scheme + rest : link(scheme + rest));
  }

  for (let match; (match = matchAt(marks, text, at));) {
    const [mark] = match;
    out.push(text.slice(at, match.index));
    at = match.index + mark.length;
    const maths = FORMULAS[mark] && matchAt(FORMULAS[mark], text, at);
    if (maths) {
      at += maths[0].length;
      out.push(formula(maths[1], ["$$", "\\["].includes(mark), mark + maths[0]));
    } else if (mark[0] === "$") out.push(mark);
    else if (mark.endsWith("\n")) out.push(el("br"));
    else if (mark[0] === "\\") out.push(mark[1]);
    else if (mark[0] === "`") code(mark);
    else if ("*_~".includes(mark[0])) emphasis(mark);
    else if (mark[0] === "<") out.push(link(mark.slice(1, -1)));
    else if (mark.endsWith("[")) push(mark);
    else if (mark === "]") bracket();
    else bareUrl(mark);
  }
  out.push(text.slice(at));
  while (growing && open.at(-1)?.mark.startsWith("**")) close(open.length - 1, 2);
  return out;
}

function matchAt(pattern, text, index) {
  pattern.lastIndex = index;
  return pattern.exec(text);
}

/** From the end of each run of backticks, to the start of the next run of its length. */
function backtickPairs(text) {
  const pairs = new Map();
  const latestEnd = new Map();
  for (const { 0: run, index } of text.matchAll(/`+/g)) {
    if (latestEnd.has(run)) pairs.set(latestEnd.get(run), index);
    latestEnd.set(run, index + run.length);
  }
  return pairs;
}

/** Whether a run of marks may open and may close emphasis, by CommonMark's flanking rules. */
function sides(run, before, after) {
  // A product or a power, as in 2*3*4, keeps its stars.
  if (/[\w)]/.test(before) && /[\d(]/.test(after)) return [false, false];
  const isEdge = (char) => /\s/.test(char) || PUNCTUATION.test(char) || UNSPACED.test(char);
  const left = !/\s/.test(after) && (!PUNCTUATION.test(after) || isEdge(before));
  const right = !/\s/.test(before) && (!PUNCTUATION.test(before) || isEdge(after));
  if (run[0] !== "_") return [left, right];
  return [
    left && (!right || PUNCTUATION.test(before)),
    right && (!left || PUNCTUATION.test(after)),
  ];
}

/** A link only to the web or to mail. An image comes here too, so it is never loaded. */
function link(address, label = []) {
  if (!label.some(Boolean)) label = [address];
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return el("span", {}, label);
  const attributes = { href: address, title: address, target: "_blank", rel: "noreferrer" };
  return el("a", attributes, label);
}
