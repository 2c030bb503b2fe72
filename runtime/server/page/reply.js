// Asks the model for a chat's last message, and fills it in as it comes.

import { showActivity, showSpeed } from "./activity.js";
import { chatChunks } from "./api.js";
import { describe, listModels, modelFor } from "./models.js";

/** `onProgress` is given what the reply is waiting for, if that is not the model's next token. */
export async function streamReply(chat, onProgress, isShown) {
  const [reply, { signal }] = [chat.messages.at(-1), chat.replying];
  await listModels(signal); // the server may have been started again with others
  const model = modelFor(chat.settings);
  if (model !== chat.messages.at(-3)?.model) chat.dropped = 0; // its context may be larger
  chat.settings.model = reply.model = model;
  const slow = setTimeout(() => onProgress(`Waiting for ${model} to load…`), 1000);
  const described = describe(model, signal).finally(() => clearTimeout(slow));
  const { model_sampling: own } = await described;
  onProgress();

  const { system, temperature, reasoning } = chat.settings;
  const history = chat.messages.slice(chat.dropped, -1).map(({ role, content, reasoning }) => {
    return { role, content, reasoning_content: reasoning };
  });
  const fields = {
    model,
    messages: system.trim() ? [{ role: "system", content: system }, ...history] : history,
    temperature: temperature ?? own.temperature ?? 0.7,
    top_k: own.top_k ?? 40,
    min_p: own.min_p ?? 0.05,
    reasoning_effort: reasoning ? undefined : "none",
    activity: true,
    truncation: "auto",
  };

  const droppedBefore = chat.dropped;
  let [pieces, started] = [0, null];
  for await (const chunk of chatChunks(fields, signal)) {
    const { delta = {}, finish_reason } = chunk.choices[0] ?? {};
    chat.dropped = droppedBefore + (chunk.dropped_messages ?? 0);
    if (delta.reasoning_content)
      reply.reasoning = (reply.reasoning ?? "") + delta.reasoning_content;
    reply.content += delta.content ?? "";
    if (finish_reason) reply.ending = finish_reason;
    onProgress();

    if (delta.content || delta.reasoning_content) {
      started ??= performance.now();
      pieces++;
    }
    if (!isShown()) continue;
    // Nearly every piece is one token. The last chunk has the exact figure.
    if (pieces > 4) showSpeed((1000 * (pieces - 1)) / (performance.now() - started));
    if (chunk.timings) showSpeed(chunk.timings.predicted_per_second);
    if (chunk.activity) showActivity(chunk.activity);
  }
}
