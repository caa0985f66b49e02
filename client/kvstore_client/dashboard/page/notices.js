// Problems, and the outcome of the last button. They float over the page, so that nothing moves for them.

import { draw } from "./drawing.js";
import { button, element, keyed } from "./elements.js";

const OUTCOME_MS = 8000;

let problems = [];
let hidden = new Set();
let outcome = null;
let outcomeTimer;

function redraw() {
  const notice = (kind, text, value) => keyed(value, element(`div.${kind}`, element("p", text), button("Hide", "hideNotice", value)));
  const shown = problems.filter((text) => !hidden.has(text));
  draw({ notices: [shown.map((text) => notice("problem", text, text)), outcome && notice(outcome.kind, outcome.text, "")] });
}

export function showProblems(texts) {
  problems = texts;
  hidden = new Set(texts.filter((text) => hidden.has(text))); // One that comes back is shown again.
  redraw();
}

// `kind` is "done", which goes by itself, or "problem".
export function showOutcome(kind, text) {
  clearTimeout(outcomeTimer);
  outcome = { kind, text };
  if (kind === "done") outcomeTimer = setTimeout(hideNotice, OUTCOME_MS, "");
  redraw();
}

export function hideNotice(problem) {
  if (problem) hidden.add(problem);
  else outcome = null;
  redraw();
}
