// The open chat, and what the user does to it.

import { explain, useKey } from "./api.js";
import { $, download, onEnter, onTouchScreen, setText, showOrHide } from "./dom.js";
import { showList, titleOf } from "./list.js";
import { defaultTemperature, describe, listModels, showChoice } from "./models.js";
import { closePanels } from "./panels.js";
import { streamReply } from "./reply.js";
import * as store from "./store.js";
import { follow, formatAgain, showTranscript } from "./transcript.js";

const SAVE_EVERY = 500; // milliseconds, during a reply
const TROUBLES = {
  full: "This browser's storage is full, so the latest changes are not saved. Delete a chat to make room.",
  blocked:
    "This browser does not let the page store anything, so chats and settings last only until it is closed or reloaded.",
  newer:
    "A newer hotcold saved this browser's settings, so changes to them are kept only with each chat.",
};

let current = store.newChat();
let deleted = null; // the chat that Undo brings back

function show() {
  const address = current.messages.length ? `#${current.id}` : "";
  if (location.hash !== address) history.replaceState(null, "", address || location.pathname);
  document.title = current.messages.length ? `${titleOf(current)} · hotcold` : "hotcold";
  showTranscript(current, askAgain);
  showList(store.newestFirst(), current, remove);
  showSettings(current.settings);
  // One button is both, so that it keeps the focus.
  setText($("send"), current.replying ? "Stop" : "Send");
  $("send").classList.toggle("stop", Boolean(current.replying));
  $("unsaved").hidden = !store.unsavedChats().length && !store.settingsAreUnsaved();
  setText($("unsaved").firstElementChild, TROUBLES[store.trouble] ?? "");
  for (const button of document.querySelectorAll(".download"))
    button.hidden = !current.messages.length;
}

function showSettings(settings) {
  const { system, temperature, reasoning } = settings;
  showChoice(settings);
  if ($("system").value !== system) $("system").value = system;
  if (document.activeElement !== $("temperature")) $("temperature").value = temperature ?? "";
  $("temperature").placeholder = defaultTemperature();
  $("reasoning").checked = reasoning;
}

function changeSettings(changes) {
  store.keepSettings(Object.assign(current.settings, changes));
  if (current.messages.length) store.save(current);
  else show();
}

function announce(text, undoable = null) {
  deleted = undoable;
  $("news").hidden = !text;
  $("undo").hidden = !deleted;
  setText($("news-text"), text);
}

function showError(error) {
  showOrHide($("error"), error ? explain(error) : "");
  $("unlock").hidden = error?.status !== 401;
  if (error?.status === 401) $("key").focus();
}

/** On a touch screen, focusing the box would cover half of the page with a keyboard. */
function focusComposer() {
  closePanels();
  $(onTouchScreen() ? "send" : "text").focus();
}

function setDraft(text) {
  $("text").value = text;
  store.forThisTab.set("draft", text);
}

function open(chat) {
  if (chat !== current && chat.messages.length) history.pushState(null, "", `#${chat.id}`);
  else if (location.hash && !chat.messages.length) history.pushState(null, "", location.pathname);
  current = chat;
  show();
}

function openAddress() {
  const chat = store.find(location.hash.slice(1));
  if (chat?.messages.length) current = chat;
  else if (location.hash || current.messages.length) current = store.newChat();
  if (location.hash && current !== chat) announce("This browser has no chat at that address.");
  show();
}

function remove(chat) {
  const name = titleOf(chat);
  if (chat.unreadable && !confirm(`${name}: delete it for good?`)) return;
  chat.replying?.abort();
  if (chat === current) current = store.newChat();
  store.forget(chat);
  announce(`Deleted “${name}”.`, chat.unreadable ? null : chat);
  $(chat.unreadable ? "dismiss" : "undo").focus();
}

function send() {
  const text = $("text").value;
  if (current.replying || !text.trim()) return;
  setDraft("");
  ask(current, current.messages.length, text);
}

/** Later turns are never thrown away: the chat branches instead. */
function askAgain(at, text) {
  if (at < current.messages.length - 2) {
    const messages = structuredClone(current.messages.slice(0, at + 2));
    open(Object.assign(store.newChat(current.settings), { messages }));
    announce("This goes on as a new chat. The earlier one is still in the list, whole.");
  }
  focusComposer();
  ask(current, at, text);
}

/** Puts the question at that place in the chat, and gets its reply. */
async function ask(chat, at, text) {
  const before = { messages: chat.messages, dropped: chat.dropped };
  const reply = { role: "assistant", content: "", ending: "unfinished" };
  chat.messages = [...chat.messages.slice(0, at), { role: "user", content: text }, reply];
  Object.assign(chat, { updated: Date.now(), replying: new AbortController(), waitingFor: "" });
  showError(null);
  store.save(chat);
  follow();

  const save = () => store.find(chat.id) === chat && store.save(chat); // unless it was deleted
  const saving = setInterval(save, SAVE_EVERY);
  const onProgress = (waitingFor = "") => {
    chat.waitingFor = waitingFor;
    showTranscript(current, askAgain);
  };
  try {
    await streamReply(chat, onProgress, () => chat === current);
  } catch (error) {
    if (error.name === "AbortError") reply.ending = "stopped";
    else if (reply.ending !== "interrupted") {
      Object.assign(reply, { ending: "failed", error: explain(error) });
      const isNew = text !== before.messages[at]?.content;
      // If nothing came, the chat is as it was, and a new text is handed back where there is room.
      if (!reply.content && !reply.reasoning && chat === current && !(isNew && $("text").value)) {
        Object.assign(chat, before);
        if (isNew) setDraft(text);
        showError(error);
      }
    }
  }
  clearInterval(saving);
  chat.replying = null;
  save();
  formatAgain();
}

function asMarkdown({ settings: { system }, messages }) {
  const section = (title, text) => (text ? `## ${title}\n\n${text}\n\n` : "");
  const turn = ({ role, content, reasoning }) =>
    section("Reasoning", reasoning) + section(role === "user" ? "You" : "Reply", content);
  return section("System message", system) + messages.map(turn).join("");
}

async function connect() {
  try {
    const names = await listModels();
    show();
    showError(null);
    formatAgain();
    if (names.length === 1) await describe(names[0]);
  } catch (error) {
    showError(error);
    if (error.status === 503) setTimeout(connect, 1000); // the model is loading
  }
  show();
}

onEnter($("text"), send);
$("text").addEventListener("input", () => store.forThisTab.set("draft", $("text").value));
$("send").addEventListener("click", (event) => {
  if (event.detail > 1) return; // a double click would undo itself
  if (current.replying) current.replying.abort();
  else send();
});
$("clear").addEventListener("click", () => {
  open(store.newChat());
  focusComposer();
});
$("chats").addEventListener("click", (event) => {
  if (event.target.href && !event.ctrlKey && !event.metaKey && !event.shiftKey) {
    event.preventDefault();
    open(store.find(event.target.hash.slice(1)));
    focusComposer();
  }
});
$("undo").addEventListener("click", () => {
  store.save(deleted);
  open(deleted);
  announce("");
  focusComposer();
});
$("dismiss").addEventListener("click", () => {
  announce("");
  focusComposer();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  useKey($("key").value);
  $("key").value = "";
  focusComposer();
  connect();
});
for (const button of document.querySelectorAll(".download")) {
  button.addEventListener("click", () => download(`chat-${current.id}.md`, asMarkdown(current)));
}

$("models").addEventListener("change", ({ target }) => changeSettings({ model: target.value }));
$("system").addEventListener("input", ({ target }) => changeSettings({ system: target.value }));
$("reasoning").addEventListener("change", ({ target }) =>
  changeSettings({ reasoning: target.checked }),
);
$("temperature").addEventListener("input", ({ target: { value, valueAsNumber } }) => {
  changeSettings({ temperature: value ? Math.min(2, Math.max(0, valueAsNumber)) : null });
});
$("temperature").addEventListener("blur", () => showSettings(current.settings));

addEventListener("keydown", (event) => {
  if (event.key !== "Escape" || event.isComposing) return;
  const toggle = closePanels();
  if (toggle) return toggle.focus();
  current.replying?.abort();
  $("text").focus();
});
addEventListener("popstate", openAddress);
addEventListener("storage", store.refresh);
addEventListener("pageshow", store.refresh); // a page that was put to sleep heard nothing
addEventListener("beforeunload", (event) => {
  if (store.unsavedChats().length) event.preventDefault();
});
addEventListener("pagehide", () => {
  for (const chat of store.newestFirst().filter((chat) => chat.replying)) {
    chat.messages.at(-1).ending = "interrupted";
    store.save(chat);
  }
});

store.events.addEventListener("moved", () => {
  announce(
    "Another tab changed this chat at the same time, so this tab's version is now a chat of its own.",
  );
});
store.events.addEventListener("deleted", ({ detail: chat }) => {
  if (chat !== current) return;
  current = store.newChat();
  announce(`Another tab deleted “${titleOf(chat)}”.`, chat);
});

$("text").value = store.forThisTab.get("draft") ?? "";
store.refresh();
store.events.addEventListener("change", () => {
  if (current.unreadable) openAddress();
  else show();
});
openAddress();
connect();
