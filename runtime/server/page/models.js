// The server's models, and the choice among them.

import { showModel } from "./activity.js";
import { json } from "./api.js";
import { $, setText } from "./dom.js";

let names = [];
let described = null; // the name and /props of the model whose facts are shown

/** A chat's own model, or the first if the server does not have that one. */
export const modelFor = ({ model }) => (names.includes(model) ? model : (names[0] ?? null));
export const defaultTemperature = () => described?.props.model_sampling.temperature ?? 0.7;

export async function listModels(signal) {
  const listed = (await json("v1/models", null, signal)).data.map(({ id }) => id);
  if (String(listed) !== String(names)) {
    $("models").replaceChildren(...listed.map((name) => new Option(name, name)));
  }
  names = listed;
  if (!names.length) throw new Error("The server has no models. Add one with `hotcold run`.");
  return names;
}

/** This makes a server of several models load that one. */
export async function describe(name, signal) {
  const props = await json(`props?${new URLSearchParams({ model: name })}`, null, signal);
  if (JSON.stringify({ name, props }) !== JSON.stringify(described)) showModel(props);
  described = { name, props };
  return props;
}

export function showChoice(settings) {
  const name = modelFor(settings);
  $("models").hidden = names.length < 2;
  if ($("models").value !== name) $("models").value = name;
  setText($("model"), names.length === 1 ? name : "");
  if (described && described.name !== name) showModel((described = null));
}
