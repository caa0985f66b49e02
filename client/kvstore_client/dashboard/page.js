// Asks the server every two seconds, and redraws the parts that have changed.

import { element, size, visible } from "./format.js";
import * as views from "./views.js";

const REFRESH_MS = 2000;
const LIST_AGAIN_MS = 10000; // Listing walks all that a model has stored, so it is done less often.

let selected = null;
let listing = { model: null, version: null, at: 0, prompts: null };
let outcome = null; // Of the last pin or eviction.
let latest = Promise.resolve();

class Refusal extends Error {}

async function call(name, request = {}) {
  const response = await fetch(name, { method: "POST", body: JSON.stringify(request) });
  const reply = await response.json();
  if (!response.ok) throw Object.assign(new Refusal(reply.error), { status: response.status });
  return reply;
}

// A part that is the same is left alone, so that it keeps the focus and any selected text.
function show(id, children) {
  const part = document.getElementById(id);
  const drawn = part.cloneNode(false);
  drawn.append(...children.filter(Boolean));
  if (!part.isEqualNode(drawn)) part.replaceChildren(...drawn.childNodes);
}

async function act(name, target, describe) {
  try {
    outcome = element("p.done", describe(size((await call(name, target)).bytes)));
  } catch (error) {
    outcome = element("p.problem", `Could not ${name}: ${visible(error.message)}`);
  }
  const shown = outcome;
  setTimeout(() => outcome === shown && (outcome = null), 8000);
  refresh(true);
}

const actions = {
  select(id) {
    selected = id;
    refresh();
  },
  pin: (target) => act("pin", target, (amount) => `Pinned ${amount} for a day.`),
  unpin: (target) => act("unpin", target, (amount) => `Released ${amount}.`),
  evict: (target, what) => confirm(`Evict ${what}?`) && act("evict", target, (amount) => `Evicted ${amount}.`),
};

async function listPrompts(model, pinnedBytes, atOnce) {
  const version = `${model.bytes} ${model.last_used} ${pinnedBytes}`;
  const isDue = listing.version !== version && Date.now() > listing.at + LIST_AGAIN_MS;
  if (atOnce || listing.model !== model.id || isDue) {
    const prompts = await call("prompts", { model: model.id }).catch((error) => {
      if (error.status !== 400) throw error; // Otherwise it has just been evicted.
    });
    listing = { model: model.id, version, at: Date.now(), prompts };
  }
  return listing.prompts;
}

async function draw(listsAtOnce) {
  const main = document.querySelector("main");
  let notices;
  try {
    const { stats, problems, misses } = await call("overview");
    const model = stats.models.find(({ id }) => id === selected) ?? stats.models[0];
    selected = model?.id;
    const prompts = model && (await listPrompts(model, stats.pinned_bytes, listsAtOnce));
    show("tiles", views.tiles(stats));
    show("history", views.history(stats.history));
    show("tiers", views.tiers(stats));
    show("models", views.models(stats.models, selected, actions));
    show("misses", views.misses(misses));
    show("prompts", views.prompts(prompts, model, actions));
    show("state", ["Live"]);
    notices = problems.map((problem) => element("p.problem", visible(problem)));
    main.hidden = main.inert = false;
  } catch (error) {
    const isDaemon = error instanceof Refusal;
    const text = isDaemon
      ? ["The daemon does not answer. Start it with ", element("code", "kvstore-cli start"), `. (${visible(error.message)})`]
      : ["This dashboard has ended. Run ", element("code", "kvstore-cli dashboard"), " for a new one."];
    show("state", [isDaemon ? "Waiting for the daemon" : "Ended"]);
    notices = [element("p.problem", text)];
    main.inert = true;
  }
  document.body.classList.toggle("away", main.inert);
  show("notices", [...notices, outcome?.cloneNode(true)]);
}

// One at a time, so that an older answer never replaces a newer one.
function refresh(listsAtOnce = false) {
  latest = latest.then(() => draw(listsAtOnce));
  return latest;
}

async function keepRefreshing() {
  if (!document.hidden || !selected) await refresh();
  setTimeout(keepRefreshing, REFRESH_MS);
}

keepRefreshing();
