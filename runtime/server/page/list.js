// The list of chats.

import { $, fromTemplate, setText } from "./dom.js";

const list = $("chats").querySelector("ul");
const entries = new Map(); // by chat, so that an entry keeps the focus while others change

export function titleOf(chat) {
  if (chat.unreadable) return chat.unreadable;
  const text = chat.messages[0].content.slice(0, 1000).trim().replace(/\s+/g, " ");
  return text.length > 50 ? `${[...text].slice(0, 48).join("")}…` : text;
}

export function showList(chats, current, remove) {
  for (const [chat, entry] of entries) {
    if (chats.includes(chat)) continue;
    entry.remove();
    entries.delete(chat);
  }
  chats.forEach((chat, at) => {
    if (!entries.has(chat)) {
      entries.set(chat, fromTemplate("chat-entry"));
      entries.get(chat).lastElementChild.addEventListener("click", () => remove(chat));
    }
    const entry = entries.get(chat);
    const [link, button] = entry.children;
    setText(link, titleOf(chat));
    if (chat.unreadable) link.removeAttribute("href");
    else link.href = `#${chat.id}`;
    link.ariaCurrent = chat === current ? "page" : null;
    link.dataset.detail = detailOf(chat);
    button.ariaLabel = button.title = `Delete: ${titleOf(chat)}`;
    if (list.children[at] !== entry) list.insertBefore(entry, list.children[at] ?? null);
  });
}

const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });

function detailOf(chat) {
  if (chat.unreadable) return "It cannot be opened here";
  if (chat.unsaved) return "Not saved";
  return chat.replying ? "Replying…" : dates.format(chat.updated);
}
