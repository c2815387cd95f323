// Attachments: from a file to what the model is sent, and how one looks.
// A message lists its own as `files`, each `{id, name, kind}`, where the kind is "image" or "text".

import { el, icon, iconButton } from "./dom.js";
import * as files from "./files.js";
import * as models from "./models.js";
import * as server from "./server.js";
import { newId } from "./storage.js";

const MB = 2 ** 20;
const LONGEST_SIDE = 1568; // in pixels. Models shrink an image further

/** Stores the file's content. Throws an Error that tells the user why it cannot be attached. */
export async function attach(file) {
  const isImage = file.type.startsWith("image/") && !file.type.includes("svg");
  const isPdf = (await file.slice(0, 5).text()) === "%PDF-" || file.type === "application/pdf";
  const [read, most] = isImage ? [readImage, 50] : isPdf ? [server.pdfText, 8] : [readText, 1];
  if (file.size > most * MB) throw new Error(`It is over ${most} MB. Attach a part of it.`);
  const id = newId();
  await files.putAll({ [id]: await read(file) });
  return { id, name: file.name, kind: isImage ? "image" : "text" };
}

/** Drawn again: upright, small enough to send with each turn, and without a photo's location. */
async function readImage(file) {
  if (!models.chosen()?.sees) {
    throw new Error(
      models.chosen()
        ? "This model cannot see images. Paste the text, or ask the owner for a model that sees."
        : "The model is not ready. Attach images once it is.",
    );
  }
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error("This browser cannot read that image. Save it as PNG or JPEG.");
  });
  const canvas = drawn(bitmap, LONGEST_SIDE);
  const lossless = canvas.toDataURL("image/png");
  return lossless.length < MB / 2 ? lossless : canvas.toDataURL("image/jpeg", 0.88);
}

function drawn(bitmap, longestSide) {
  const scale = Math.min(1, longestSide / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const canvas = el("canvas", { width, height });
  const pen = Object.assign(canvas.getContext("2d"), { imageSmoothingQuality: "high" });
  pen.fillStyle = "white"; // behind what is transparent
  pen.fillRect(0, 0, width, height);
  pen.drawImage(bitmap, 0, 0, width, height);
  return canvas;
}

async function readText(file) {
  const text = await file.text();
  if (/[\0\ufffd]/.test(text)) {
    throw new Error("It is not an image, a PDF or UTF-8 text. Save it as one of those.");
  }
  if (!text.trim()) throw new Error("It is empty.");
  return text.replaceAll("\r\n", "\n");
}

/** The `content` of a message in a request: text, or parts if it has images for the model. */
export async function contentOf({ content, files: attached = [] }) {
  const images = [];
  const texts = [];
  for (const { id, name, kind } of attached) {
    const held = await files.get(id);
    if (held && kind === "text")
      texts.push(`<file name=${JSON.stringify(name)}>\n${held}\n</file>`);
    else if (held && models.chosen()?.sees !== false) images.push(held);
    else texts.push(`[${name} was attached here, but cannot be shown to you.]`);
  }
  const text = [...texts, content].filter(Boolean).join("\n\n");
  if (!images.length) return text;
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return text ? [...parts, { type: "text", text }] : parts;
}

export function chip({ id, name, kind }, remove) {
  const picture = icon("file");
  if (kind === "image")
    thumbnail(id).then(
      (canvas) => picture.replaceWith(canvas),
      () => {},
    );
  const button = remove && iconButton("close", `Remove ${name}`, remove);
  return el("li", { class: "chip", title: name }, picture, el("span", {}, name), button);
}

/** A canvas, since the page's policy lets an `img` load nothing but the server's own files. */
async function thumbnail(id) {
  const bytes = Uint8Array.from(atob((await files.get(id)).split(",")[1]), (c) => c.charCodeAt(0));
  return drawn(await createImageBitmap(new Blob([bytes])), 480);
}
