// Markdown's blocks, as DOM nodes. HTML in the source is text like any other.
// Each line is read once for each level around it, and the levels are bounded.

import { codeBlock } from "./code.js";
import { el } from "./dom.js";
import { inline } from "./inline.js";
import { formula } from "./maths.js";

const DEEPEST = 12;
const FENCE = /^( *)(`{3,}(?=[^`]*$)|~{3,})(.*)/;
const HEADING = /^ {0,3}(#{1,6}) +(\S.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( *)([-*+]|\d{1,9}[.)])(?: {1,4}|$)/;
const MATHS = /^\s*(?:\$\$|\\\[|\\begin\{([a-zA-Z]+\*?)\})/;
const MATHS_LINES = 60;
// What a row's pipe may stand in without ending its cell: an escape, code or a formula.
const CELL_PARTS = /\\.|(?<!`)(`+)[^`]+\1|(?<![\d$])\$[^\s$][^$]*(?<! )\$(?!\d)|\|/g;
const ONLY_MARKS = /^[\s\d.)#>*+_`~|:-]*$/;

/** While the text is `growing`, a last line that may yet become a fence or an item is held back. */
export function markdown(text, growing = false) {
  const lines = text.split(/\r\n?|[\n\u2028\u2029]/);
  if (growing && lines.length > 1 && ONLY_MARKS.test(lines.at(-1))) lines.pop();
  return el("div", {}, blocks(lines, 0, growing));
}

function blocks(lines, depth, growing) {
  const nodes = [];
  let at = 0;
  let pairsFences = true;
  const take = (belongs) => {
    const start = at;
    while (at < lines.length && belongs(lines[at])) at++;
    return lines.slice(start, at);
  };
  const atTheTip = () => growing && at === lines.length;
  const nests = depth < DEEPEST;
  const startsBlock = (line) =>
    [FENCE, HEADING, RULE, ...(nests ? [QUOTE, ITEM] : [])].some((start) => start.test(line));
  const isProse = (line) => line.trim() && !startsBlock(line);
  const startsTable = () => lines[at].includes("|") && alignments(lines[at + 1] ?? "");

  /** Models put a fence with a language inside another of the same length, so those are paired. */
  function closingFence(indent, fence) {
    let first = null;
    for (let end = at, open = 1; end < lines.length; end++) {
      const [, space, marks, info] = FENCE.exec(lines[end].replace(/^\t+/, "    ")) ?? [];
      if (!marks?.startsWith(fence) || space.length > indent.length + 3) continue;
      if (info.trim()) open += pairsFences;
      else if (!--open) return end;
      else first ??= end;
    }
    if (growing) return lines.length;
    pairsFences = false; // so that the rest is not read again for each fence
    return first ?? lines.length;
  }

  function fenced([, indent, fence, info]) {
    at++;
    const body = lines.slice(at, closingFence(indent, fence));
    at += body.length + 1;
    const text = body.map((line) => dedent(line, indent.length)).join("\n");
    return codeBlock(text, info.trim().split(" ", 1)[0]);
  }

  /** How many lines a formula that starts here takes, if it has lines to itself. */
  function mathsLines() {
    const [opener, environment] = MATHS.exec(lines[at]) ?? [];
    if (!opener) return 0;
    const closer = environment ? `\\end{${environment}}` : opener.endsWith("$") ? "$$" : "\\]";
    const ahead = [lines[at].slice(opener.length), ...lines.slice(at + 1, at + MATHS_LINES)];
    const last = ahead.findIndex((line) => line.includes(closer));
    return ahead[last]?.split(closer, 2)[1].trim() === "" ? last + 1 : 0;
  }

  function maths(count) {
    const source = lines
      .slice(at, (at += count))
      .join("\n")
      .trim();
    return formula(source.startsWith("\\begin") ? source : source.slice(2, -2), true, source);
  }

  function quote() {
    const inner = take((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
    return el("blockquote", {}, blocks(inner, depth + 1, atTheTip()));
  }

  function list([, , first]) {
    const isSibling = (line) => ITEM.exec(line)?.[2].at(-1) === first.at(-1) && !RULE.test(line);
    const items = [];
    while (at < lines.length && isSibling(lines[at])) {
      const [marker, indent] = ITEM.exec(lines[at]);
      const opening = lines[at++].slice(marker.length);
      // Models indent by two under "1." as often as by three.
      const rest = take(
        (line) =>
          !line.trim() ||
          indentOf(line) >= indent.length + 2 ||
          (lines[at - 1].trim() && isProse(line)),
      );
      const inner = [opening, ...rest.map((line) => dedent(line, marker.length))];
      items.push(el("li", {}, blocks(inner, depth + 1, atTheTip())));
    }
    const start = parseInt(first);
    return Number.isNaN(start) ? el("ul", {}, items) : el("ol", { start }, items);
  }

  function table(aligned) {
    const row = (tag, line) => {
      const cell = (text, column) => el(tag, { class: aligned[column] }, inline(text));
      return el("tr", {}, cells(line, aligned.length).map(cell));
    };
    const head = el("thead", {}, row("th", lines[at]));
    at += 2;
    const rows = take((line) => line.includes("|") && isProse(line)).map((line) => row("td", line));
    return el("div", { class: "table", tabindex: 0 }, el("table", {}, head, el("tbody", {}, rows)));
  }

  function paragraph() {
    const continues = (line) => isProse(line) && !startsTable() && !mathsLines();
    const text = take(continues).map((line) => line.trim());
    if (atTheTip() && text.at(-1).startsWith("|")) text.pop(); // a table's head, most likely
    return el("p", {}, inline(text.join("\n"), atTheTip()));
  }

  function heading([, marks, text]) {
    at++;
    return el(`h${marks.length}`, {}, inline(text, atTheTip()));
  }

  while (at < lines.length) {
    const line = lines[at];
    let found;
    if (!line.trim()) at++;
    else if ((found = FENCE.exec(line))) nodes.push(fenced(found));
    else if ((found = mathsLines())) nodes.push(maths(found));
    else if ((found = HEADING.exec(line))) nodes.push(heading(found));
    else if (RULE.test(line)) {
      nodes.push(el("hr"));
      at++;
    } else if (nests && QUOTE.test(line)) nodes.push(quote());
    else if (nests && (found = ITEM.exec(line))) nodes.push(list(found));
    else if ((found = startsTable())) nodes.push(table(found));
    else nodes.push(paragraph());
  }
  return nodes;
}

function indentOf(line) {
  return /^[ \t]*/.exec(line)[0].replaceAll("\t", "    ").length;
}

function dedent(line, most) {
  if (most && line.startsWith("\t")) return line.slice(1);
  return line.slice(Math.min(most, /^ */.exec(line)[0].length));
}

/** A pipe in code or maths is kept, unless the row needs it to have its `columns`. */
function cells(line, columns) {
  const inner = line.trim().replace(/^\||(?<!\\)\|$/g, "");
  let found = inner.split(/(?<!\\)\|/);
  if (columns && found.length !== columns) {
    found = inner.replace(CELL_PARTS, (part) => (part === "|" ? "\n" : part)).split("\n");
  }
  return found.map((cell) => cell.trim().replaceAll("\\|", "|"));
}

/** Each column's alignment, if `line` is the one under a table's head. */
function alignments(line) {
  const rules = line.includes("|") && cells(line);
  if (!rules || !rules.every((rule) => /^:?-+:?$/.test(rule))) return null;
  return rules.map((rule) => rule.endsWith(":") && (rule.startsWith(":") ? "center" : "right"));
}
