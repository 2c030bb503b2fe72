// Chats and settings in localStorage, which every tab shares. docs/chat-page.md has the format.
//
// Each chat has a key of its own, and a tab writes only over the text that it last saw there.

const VERSION = 1;
const CHAT = "hotcold.chat.";
const SETTINGS = "hotcold.settings";
const DEFAULTS = { model: null, system: "", temperature: null, reasoning: true };

const chats = new Map();

/** Sends "change", and "moved" or "deleted" with a chat that another tab has got in the way of. */
export const events = new EventTarget();
const tell = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

/** Why the last write failed: "full", "blocked" or "newer". */
export let trouble = null;
/** The settings for new chats, while they are only in memory. */
let unsavedSettings = null;

export const forThisTab = {
  get: (name) => attempt(() => sessionStorage.getItem(name)),
  set: (name, text) => attempt(() => sessionStorage.setItem(name, text)),
};

function attempt(action) {
  try {
    return action();
  } catch {
    return null;
  }
}

const read = (key) => attempt(() => localStorage.getItem(key));
const parse = (text) => attempt(() => JSON.parse(text));

function write(key, text) {
  try {
    localStorage.setItem(key, text);
    return true;
  } catch (error) {
    trouble = error.name === "QuotaExceededError" ? "full" : "blocked";
    return false;
  }
}

// crypto.randomUUID needs TLS or localhost.
const newId = () => crypto.getRandomValues(new BigUint64Array(1))[0].toString(36);
const isText = (value) => typeof value === "string";

function areSettings({ model, system, temperature, reasoning }) {
  const named = model === null || isText(model);
  const numeric = temperature === null || Number.isFinite(temperature);
  return named && numeric && isText(system) && typeof reasoning === "boolean";
}

function isChat({ updated, settings, dropped, messages }) {
  const inTurn = ({ role, content }, at) =>
    role === (at % 2 ? "assistant" : "user") && isText(content);
  const paired = messages.length > 0 && messages.length % 2 === 0 && messages.every(inTurn);
  return paired && areSettings(settings) && Number.isFinite(updated) && Number.isInteger(dropped);
}

function parseChat(text) {
  const record = parse(text);
  if (record?.version === VERSION && attempt(() => isChat(record))) {
    const { updated, settings, dropped, messages } = record;
    return { updated, settings, dropped, messages, unreadable: null };
  }
  const unreadable = record?.version > VERSION ? "Saved by a newer hotcold" : "A damaged chat";
  return { updated: 0, dropped: 0, messages: [], unreadable };
}

export function newChat(settings = lastSettings()) {
  return {
    id: newId(),
    updated: Date.now(),
    settings: { ...settings },
    dropped: 0, // how many of the oldest messages the model no longer sees
    messages: [],
    // The rest is not stored.
    seen: null, // the stored text, as this tab last read or wrote it
    unsaved: false,
    unreadable: null, // why it cannot be opened
    replying: null, // the AbortController of a reply that is under way
    waitingFor: "", // said in place of that reply, until it begins
  };
}

export const find = (id) => chats.get(id);
export const newestFirst = () => [...chats.values()].sort((a, b) => b.updated - a.updated);
export const unsavedChats = () => newestFirst().filter((chat) => chat.unsaved);
export const settingsAreUnsaved = () => unsavedSettings !== null;

export function save(chat) {
  if (!chat.messages.length) return forget(chat);
  if (read(CHAT + chat.id) !== chat.seen) {
    chats.delete(chat.id);
    load(chat.id);
    Object.assign(chat, { id: newId(), seen: null });
    tell("moved", chat);
  }
  const { updated, settings, dropped, messages } = chat;
  const text = JSON.stringify({ version: VERSION, updated, settings, dropped, messages });
  chat.unsaved = !write(CHAT + chat.id, text);
  if (!chat.unsaved) chat.seen = text;
  chats.set(chat.id, chat);
  tell("change");
}

/** Saving it again brings it back. */
export function forget(chat) {
  if (read(CHAT + chat.id) === chat.seen) attempt(() => localStorage.removeItem(CHAT + chat.id));
  chats.delete(chat.id);
  Object.assign(chat, { seen: null, unsaved: false });
  refresh();
}

/** Takes in what other tabs have done, and uses any room that has come free. */
export function refresh() {
  const keys = attempt(() => Object.keys(localStorage)) ?? [];
  const ids = keys.filter((key) => key.startsWith(CHAT)).map((key) => key.slice(CHAT.length));
  for (const id of new Set([...ids, ...chats.keys()])) {
    const chat = chats.get(id);
    if (chat?.unsaved || (chat?.replying && read(CHAT + id) !== chat.seen)) save(chat);
    else load(id);
  }
  if (unsavedSettings) keepSettings(unsavedSettings);
  tell("change");
}

function load(id) {
  const [text, chat] = [read(CHAT + id), chats.get(id) ?? newChat(DEFAULTS)];
  if (text === chat.seen) return;
  chat.seen = text;
  if (text !== null) return chats.set(id, Object.assign(chat, { id }, parseChat(text)));
  chats.delete(id);
  tell("deleted", chat);
}

/** A tab keeps its own, so that another cannot replace a system message that no chat holds yet. */
function lastSettings() {
  const records = [forThisTab.get(SETTINGS), read(SETTINGS)].map(parse);
  const usable = (record) =>
    record?.version === VERSION && attempt(() => areSettings(record.settings));
  return unsavedSettings ?? records.find(usable)?.settings ?? DEFAULTS;
}

export function keepSettings(settings) {
  const text = JSON.stringify({ version: VERSION, settings });
  forThisTab.set(SETTINGS, text);
  const newer = parse(read(SETTINGS))?.version > VERSION;
  if (newer) trouble = "newer";
  unsavedSettings = !newer && write(SETTINGS, text) ? null : { ...settings };
}
