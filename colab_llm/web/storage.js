// The browser's storage, which may be full or switched off. Other versions' entries are left alone.

export const PREFIX = "colab_llm.v1.";

function attempt(action, otherwise) {
  try {
    return action();
  } catch {
    return otherwise;
  }
}

export const read = (name) => attempt(() => localStorage.getItem(PREFIX + name), null);

/** Whether it was stored. null removes the entry. */
export const write = (name, text) =>
  attempt(() => {
    if (text === null) localStorage.removeItem(PREFIX + name);
    else localStorage.setItem(PREFIX + name, text);
    return true;
  }, false);

export const names = () =>
  attempt(() => Object.keys(localStorage), [])
    .filter((key) => key.startsWith(PREFIX))
    .map((key) => key.slice(PREFIX.length));

export const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");

export const parse = (text) => attempt(() => JSON.parse(text), null);
