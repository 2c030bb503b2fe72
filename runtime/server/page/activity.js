// The model's facts, its speed, and a bar for each of its layers.

import { $, element } from "./dom.js";

const percent = (share) => `${Math.round(100 * share)}%`;

/** With no `props`, the model has not been asked about yet. */
export function showModel(props) {
  const context = props?.default_generation_settings.n_ctx.toLocaleString("en");
  $("facts").textContent = props ? `${props.weights} weights · context of ${context}` : "";
  $("notices").textContent = props?.notices.join(" ") ?? "";
  $("speed").textContent = $("share").textContent = "–";
  setLayers(props?.layers ?? 0);
}

export function showSpeed(tokensPerSecond) {
  $("speed").textContent = tokensPerSecond.toFixed(1);
}

export function showActivity(layers) {
  if ($("layers").children.length !== layers.length) setLayers(layers.length);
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

function setLayers(count) {
  $("layers").replaceChildren(...Array.from({ length: count }, (_, number) => layerRow(number)));
}

function layerRow(number) {
  const [row, bar] = [element("div", "layer"), element("span", "bar")];
  bar.append(...["gpu", "cpu", "gate"].map((place) => element("i", place)));
  row.append(element("span", "", number), bar, element("span", ""));
  return row;
}
