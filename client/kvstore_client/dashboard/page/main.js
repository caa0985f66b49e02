// Holds what the user has chosen, keeps the page up to date, and carries out its buttons.

import { call, DaemonAway, DashboardEnded, Refusal } from "./calls.js";
import { conversations, filters, NO_PAGE } from "./conversations.js";
import { draw } from "./drawing.js";
import { element } from "./elements.js";
import { askToEvict, closeDialog, closeDialogIfGone } from "./evicting.js";
import { figures } from "./figures.js";
import { count, moment, size, visible } from "./format.js";
import { misses } from "./misses.js";
import { models } from "./models.js";
import { hideNotice, showOutcome, showProblems } from "./notices.js";
import { requests } from "./requests.js";

const UPDATE_MS = 2000;
const UPDATE_REQUESTS_MS = 1000;
const TYPING_MS = 200;
const PIN_SECONDS = 86400;

const chosen = { model: null, conversationOffset: 0, missOffset: 0 };
const shown = { models: [], conversations: [] };

// ---- Updates ----

function showState(text, problems) {
  draw({ state: [element("span", text)] });
  document.body.classList.toggle("away", text !== "Live");
  showProblems(problems.map(visible));
}

async function listConversations(model) {
  if (!model) return NO_PAGE;
  return call("conversations", { model: model.id, offset: chosen.conversationOffset, ...filters() }).catch((error) => {
    if (error instanceof Refusal) return { ...NO_PAGE, error: visible(error.message) };
    throw error;
  });
}

async function updateStore(isOutdated) {
  const overview = await call("overview", { offset: chosen.missOffset });
  if (isOutdated()) return;
  shown.models = overview.stats.models;
  const model = shown.models.find(({ id }) => id === chosen.model) ?? shown.models[0];
  if (model?.id !== chosen.model) Object.assign(chosen, { model: model?.id, conversationOffset: 0 });
  chosen.missOffset = overview.misses.offset;
  draw({ ...figures(overview.stats), ...models(shown.models, chosen.model), ...misses(overview.misses) });
  document.querySelector("main").hidden = false;
  showState("Live", overview.problems);

  const page = await listConversations(model);
  if (isOutdated()) return;
  shown.conversations = page.prompts;
  chosen.conversationOffset = page.offset ?? 0;
  draw(conversations(page, model));
  await closeDialogIfGone((target) => (target.prompt ? conversationOf(target) : modelOf(target)));
}

let numUpdates = 0;

// An update that a later one has overtaken draws nothing, since the user may have chosen otherwise meanwhile.
async function update() {
  const number = ++numUpdates;
  try {
    await updateStore(() => number !== numUpdates);
  } catch (error) {
    if (error instanceof DashboardEnded) {
      showState("Ended", ["This dashboard has ended. Run `kvstore-cli dashboard` for a new one."]);
    } else if (error instanceof DaemonAway) {
      showState("Waiting for the daemon", [`The daemon does not answer. Start it with \`kvstore-cli start\`. (${error.message})`]);
    } else {
      showState("Not up to date", [`The page could not be updated: ${error.message}`]);
    }
  }
}

async function updateRequests() {
  const reply = await call("requests").catch(() => null); // `update` says why.
  draw(reply ? requests(reply) : { now: [], "now-count": [] });
}

async function repeat(work, milliseconds) {
  await work();
  const again = () => (document.hidden ? setTimeout(again, milliseconds) : repeat(work, milliseconds));
  setTimeout(again, milliseconds);
}

// ---- Buttons ----

const modelOf = (target) => shown.models.find(({ id }) => id === target.model);
const conversationOf = (target) => shown.conversations.find(({ id }) => id === target.prompt);
const nameOf = (target) => (target.prompt ? `conversation ${target.prompt}` : `model ${target.model}`);

// `work` returns the sentence to show, if there is one.
async function act(verb, work) {
  try {
    const sentence = await work();
    if (sentence) showOutcome("done", sentence);
  } catch (error) {
    showOutcome("problem", `Could not ${verb}: ${visible(error.message)}`);
  }
  await update();
}

async function pin(target) {
  const done = await call("pin", { ...target, seconds: PIN_SECONDS });
  const reach = target.prompt ? `its ${count(done.tokens)} tokens so far` : "all that it has now";
  return `Pinned ${nameOf(target)} until ${moment(done.until)}: ${reach}, ${size(done.bytes)}.`;
}

async function unpin(target) {
  const done = await call("pin", { ...target, seconds: 0 });
  return done.bytes ? `Unpinned ${nameOf(target)}: ${size(done.bytes)}.` : `There is now no pin on ${nameOf(target)}.`;
}

async function evict(target) {
  showOutcome("done", `Evicting ${nameOf(target)}…`);
  const done = await call("evict", target);
  return `Evicted ${nameOf(target)}: ${size(done.bytes)}.${done.has_shared_tier ? " The shared tier keeps its copy." : ""}`;
}

function choose(changes) {
  Object.assign(chosen, changes);
  update();
}

const choices = {
  selectModel: (model) => choose({ model, conversationOffset: 0 }),
  pageConversations: (conversationOffset) => choose({ conversationOffset }),
  pageMisses: (missOffset) => choose({ missOffset }),
};

const commands = {
  pin: (target) => act("pin", () => pin(target)),
  unpin: (target) => act("unpin", () => unpin(target)),
  evict: (target) => act("evict", () => askToEvict(target, modelOf(target), conversationOf(target))),
  confirm: () => act("evict", () => evict(closeDialog())),
  cancel: closeDialog,
  hideNotice,
};

document.addEventListener("click", (event) => {
  const { action, value = "null" } = event.target.closest("button:not([aria-disabled=true])")?.dataset ?? {};
  choices[action]?.(JSON.parse(value));
  // By a double click's second half, another row or a dialog may lie under the pointer.
  if (event.detail <= 1) commands[action]?.(JSON.parse(value));
});

let typingTimer;
document.getElementById("filters").addEventListener("input", (event) => {
  clearTimeout(typingTimer);
  chosen.conversationOffset = 0;
  numUpdates++; // One that is under way has the old filters.
  typingTimer = setTimeout(update, event.target.id === "search" ? TYPING_MS : 0);
});

document.addEventListener("visibilitychange", () => document.hidden || update());

repeat(update, UPDATE_MS);
repeat(updateRequests, UPDATE_REQUESTS_MS);
