// The open chat's messages.

import { $, copyOnClick, fromTemplate, onEnter, setText, showOrHide } from "./dom.js";
import { Markdown } from "./markdown.js";

const ENDINGS = {
  stopped: "Stopped.",
  length: "The context is full, so the reply ends here.",
  interrupted: "The page was closed or reloaded before this reply had ended.",
  unfinished: "This reply has not ended. Another tab is writing it, or was closed while it did.",
};

let shown = null; // the chat
let views = [];
let following = true; // whether the newest text is kept in sight

/** `askAgain` takes the place of a question and its text, which may have been edited. */
export function showTranscript(chat, askAgain) {
  const kept = chat === shown ? chat.messages.length : 0;
  for (const { node } of views.splice(kept)) node.remove();
  if (chat !== shown) follow();
  shown = chat;
  chat.messages.forEach((message, at) => {
    if (!views[at]) {
      views[at] = (at % 2 ? replyView : questionView)(chat, at, askAgain);
      $("log").append(views[at].node);
    }
    views[at].update(message);
  });
}

export function follow() {
  following = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

export function formatAgain() {
  for (const view of views) view.formatAgain?.();
}

function questionView(chat, at, askAgain) {
  const node = fromTemplate("question");
  const [dropped, text, form, footer] = node.children;
  const [box, cancel, resend] = form.elements;
  const edit = footer.firstElementChild;

  function setEditing(editing) {
    [form.hidden, text.hidden, footer.hidden] = [!editing, editing, editing];
    if (editing) box.value = text.textContent;
    (editing ? box : edit).focus();
  }
  edit.addEventListener("click", () => setEditing(true));
  cancel.addEventListener("click", () => setEditing(false));
  onEnter(box, () => form.requestSubmit());
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Escape" || event.isComposing) return;
    event.stopPropagation();
    setEditing(false);
  });
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    if (chat.replying || !box.value.trim()) return;
    setEditing(false);
    askAgain(at, box.value);
  });

  function update({ content }) {
    setText(text, content);
    const notice = `The ${at} oldest messages were dropped from the context to make room.`;
    showOrHide(dropped, at && at === chat.dropped ? notice : "");
    edit.disabled = resend.disabled = Boolean(chat.replying);
  }
  return { node, update };
}

function replyView(chat, at, askAgain) {
  const node = fromTemplate("reply");
  const [folded, text, ending, footer] = node.children;
  const [copy, retry, author] = footer.children;
  const [reasoning, answer] = [new Markdown(folded.lastElementChild), new Markdown(text)];

  copyOnClick(copy, () => chat.messages[at].content);
  retry.addEventListener("click", () => askAgain(at - 1, chat.messages[at - 1].content));
  folded.addEventListener("toggle", () => update(chat.messages[at]));

  function update(message) {
    const waiting = Boolean(chat.replying) && at === chat.messages.length - 1;
    node.ariaBusy = waiting;
    text.classList.toggle("waiting", waiting);
    folded.hidden = !message.reasoning;
    setText(folded.firstElementChild, waiting && !message.content ? "Reasoning…" : "Reasoning");
    if (folded.open) reasoning.show(message.reasoning ?? "");
    answer.show(message.content);
    showOrHide(
      ending,
      waiting ? chat.waitingFor : (message.error ?? ENDINGS[message.ending] ?? ""),
    );
    ending.className = message.error ? "error" : "notice";
    footer.hidden = waiting;
    retry.disabled = Boolean(chat.replying);
    setText(author, message.model ?? "");
  }
  return { node, update, formatAgain: () => [reasoning, answer].forEach((one) => one.tryAgain()) };
}

// Only scrolling up lets go of the end: text that grows moves the end away too.
let lastTop = 0;
$("scroller").addEventListener(
  "scroll",
  ({ target: { scrollTop, scrollHeight, clientHeight } }) => {
    if (scrollHeight - scrollTop - clientHeight < 24) following = true;
    else if (scrollTop < lastTop) following = false;
    lastTop = scrollTop;
  },
);
// Nor should what has just been unfolded or opened for editing scroll away.
$("log").addEventListener("click", ({ target }) => {
  if (target.matches("summary, .edit") && !shown.replying) following = false;
});
const resizes = new ResizeObserver(() => following && follow());
resizes.observe($("log"));
resizes.observe($("scroller"));
