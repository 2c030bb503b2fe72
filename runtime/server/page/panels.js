// On a narrow screen, the list and the settings each take the conversation's place in turn.

import { $ } from "./dom.js";

const toggles = [...document.querySelectorAll("header [aria-controls]")];
const panelOf = (toggle) => $(toggle.getAttribute("aria-controls"));

function open(chosen) {
  for (const toggle of toggles) {
    toggle.ariaExpanded = toggle === chosen;
    panelOf(toggle).classList.toggle("open", toggle === chosen);
  }
}

/** Returns the button of the panel that was covering the conversation, if one was. */
export function closePanels() {
  const toggle = toggles.find((toggle) => toggle.ariaExpanded === "true" && toggle.offsetParent);
  open(null);
  return toggle;
}

for (const toggle of toggles) {
  toggle.addEventListener("click", () => open(toggle.ariaExpanded === "true" ? null : toggle));
}
