// A retry or an edit keeps what it replaces. The first new message holds the `others`, each a list
// of the messages from that point on, and its own `place` among them.

const isWorthKeeping = (messages) => messages.some((each) => each.content || each.files?.length);

/** Every version of the messages from `index` on, oldest first. */
function versionsAt(messages, index) {
  const { others = [], place = 0, ...first } = messages[index];
  return others.toSpliced(place, 0, [first, ...messages.slice(index + 1)]);
}

function showing(messages, index, versions, place) {
  const [first, ...rest] = versions[place];
  const others = versions.toSpliced(place, 1);
  if (others.length) Object.assign(first, { others, place });
  return [...messages.slice(0, index), first, ...rest];
}

/** `messages`, with `fresh` as the newest version from `index` on. */
export function branch(messages, index, fresh) {
  const kept = messages[index] ? versionsAt(messages, index).filter(isWorthKeeping) : [];
  return showing(messages, index, [...kept, fresh], kept.length);
}

export const choose = (messages, index, place) =>
  showing(messages, index, versionsAt(messages, index), place);

/** With those of the other versions. */
export const everyMessage = (messages) =>
  messages.flatMap((message) => [message, ...(message.others ?? []).flatMap(everyMessage)]);
