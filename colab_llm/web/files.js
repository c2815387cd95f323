// What attachments hold, by id: text, or an image's data URL. It would not fit localStorage.

export const unsaved = new Map(); // those that the database had no room for

let database;

async function transact(mode, action) {
  database ??= new Promise((resolve, reject) => {
    const opening = indexedDB.open("colab_llm.v1");
    opening.onupgradeneeded = () => opening.result.createObjectStore("files");
    opening.onsuccess = () => resolve(opening.result);
    opening.onerror = reject;
  });
  const transaction = (await database).transaction("files", mode);
  const request = action(transaction.objectStore("files"));
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = reject;
  });
}

/** undefined if the browser has lost it. */
export const get = async (id) =>
  unsaved.get(id) ?? transact("readonly", (store) => store.get(id)).catch(() => undefined);

export const getAll = async (ids) =>
  Object.fromEntries(await Promise.all(ids.map(async (id) => [id, await get(id)])));

export async function putAll(contents) {
  for (const [id, content] of Object.entries(contents)) {
    if (typeof content !== "string") continue;
    await transact("readwrite", (store) => store.put(content, id)).catch(() =>
      unsaved.set(id, content),
    );
  }
}

/** Removes them, and returns what `putAll` needs to bring them back. */
export async function take(ids) {
  const contents = await getAll(ids);
  for (const id of ids) {
    unsaved.delete(id);
    await transact("readwrite", (store) => store.delete(id)).catch(() => {});
  }
  return contents;
}
