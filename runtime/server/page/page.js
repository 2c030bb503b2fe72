// All text goes in through textContent, so nothing that a model or a user writes is markup.

const $ = (id) => document.getElementById(id);
const percent = (share) => `${Math.round(100 * share)}%`;

let messages = [];
let sampling = {}; // the model's own settings, or else the page's
let replying = null; // the AbortController of the reply that is under way

function element(tag, className, text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function say(kind, text) {
  const paragraph = element("p", kind, text);
  paragraph.dir = "auto";
  $("log").append(paragraph);
  $("log").scrollTop = $("log").scrollHeight;
  return paragraph;
}

function extend(paragraph, text) {
  const log = $("log");
  const following = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  paragraph.append(text);
  if (following) log.scrollTop = log.scrollHeight;
}

async function call(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json" };
  if (key) headers.Authorization = `Bearer ${key}`;
  const response = await fetch(path, { ...options, headers });
  $("unlock").hidden = response.status !== 401;
  if (response.status === 401) {
    $("key").focus();
    throw new Error(key ? "That API key is wrong." : "Enter this server's API key below.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let pending = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (pending + part.value).split("\n\n");
    pending = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") continue;
      const chunk = JSON.parse(event.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function showError(error) {
  const offline = error instanceof TypeError;
  say("error", offline ? "The server cannot be reached. Is it still running?" : error.message);
}

function layerRow(number) {
  const [row, bar] = [element("div", "layer"), element("span", "bar")];
  bar.append(...["gpu", "cpu", "gate"].map((place) => element("i", place)));
  row.append(element("span", "", number), bar, element("span", ""));
  return row;
}

function showActivity(layers) {
  layers.forEach(({ selected, gpu, cpu }, number) => {
    const [, bar, label] = $("layers").children[number].children;
    [gpu, cpu, Math.max(0, selected - gpu - cpu)].forEach((share, place) => {
      bar.children[place].style.width = `${100 * share}%`;
    });
    label.textContent = percent(gpu + cpu);
  });
  const total = layers.reduce((sum, { gpu, cpu }) => sum + gpu + cpu, 0);
  $("share").textContent = percent(total / layers.length);
}

async function describeModel() {
  const props = await (await call("props")).json();
  const context = props.default_generation_settings.n_ctx.toLocaleString("en");
  $("model").textContent = `${props.model_alias} · ${props.weights} · context of ${context}`;
  const own = props.model_sampling;
  sampling = { top_k: own.top_k ?? 40, min_p: own.min_p ?? 0.05 };
  // The default shows only until the user has typed a value.
  $("temperature").defaultValue = own.temperature ?? 0.7;
  $("notices").textContent = props.notices.join(" ");
  $("layers").replaceChildren(...Array.from({ length: props.layers }, (_, n) => layerRow(n)));
}

function setReplying(controller) {
  replying = controller;
  $("send").hidden = Boolean(controller);
  $("stop").hidden = !controller;
}

async function streamReply(conversation, paragraph, signal) {
  if (!$("layers").children.length) await describeModel();
  const system = $("system").value.trim() ? [{ role: "system", content: $("system").value }] : [];
  const body = JSON.stringify({
    messages: [...system, ...conversation],
    temperature: $("temperature").valueAsNumber || 0,
    ...sampling,
    stream: true,
    activity: true,
    truncation: "auto",
  });
  const response = await call("v1/chat/completions", { method: "POST", body, signal });
  let started = null;
  let pieces = 0;
  for await (const chunk of chunksOf(response)) {
    if (started === null && chunk.dropped_messages) {
      conversation.splice(0, chunk.dropped_messages);
      const notice = `The context is nearly full, so the ${chunk.dropped_messages} oldest messages were dropped.`;
      paragraph.before(element("p", "notice", notice));
    }
    started ??= performance.now();
    const [{ delta, finish_reason }] = chunk.choices;
    if (delta.content) extend(paragraph, delta.content);
    // Nearly every piece is one token. The last chunk has the exact figure.
    if (delta.content && ++pieces > 4) {
      $("speed").textContent = ((1000 * (pieces - 1)) / (performance.now() - started)).toFixed(1);
    }
    if (chunk.timings) $("speed").textContent = chunk.timings.predicted_per_second.toFixed(1);
    if (chunk.activity) showActivity(chunk.activity);
    if (finish_reason === "length") say("notice", "The context is full, so the reply ends here.");
  }
}

async function send(text) {
  const conversation = messages; // "New chat" may replace the list meanwhile
  conversation.push({ role: "user", content: text.toWellFormed() });
  const [question, answer] = [say("user", text), say("assistant waiting", "")];
  setReplying(new AbortController());
  let failed = false;
  try {
    await streamReply(conversation, answer, replying.signal);
  } catch (error) {
    failed = true;
    if (error.name !== "AbortError") showError(error);
    else if (conversation === messages) say("notice", "Stopped.");
  }
  answer.classList.remove("waiting");
  if (failed && !answer.textContent) {
    // Hand the message back, to be changed or sent again.
    conversation.pop();
    question.remove();
    answer.remove();
    if (conversation === messages) $("text").value ||= text;
  } else {
    conversation.push({ role: "assistant", content: answer.textContent });
  }
  setReplying(null);
}

$("ask").addEventListener("submit", (event) => {
  event.preventDefault();
  const text = $("text").value;
  if (replying || !text.trim()) return;
  $("text").value = "";
  $("text").focus();
  send(text);
});
$("text").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("ask").requestSubmit();
});
$("stop").addEventListener("click", () => replying?.abort());
$("clear").addEventListener("click", () => {
  messages = [];
  replying?.abort();
  $("log").replaceChildren();
  $("text").focus();
});
$("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim().replace(/[^ -~]/g, "?"));
  $("key").value = "";
  for (const error of $("log").querySelectorAll(".error")) error.remove();
  describeModel().then(() => $("text").focus(), showError);
});

describeModel().catch(showError);
