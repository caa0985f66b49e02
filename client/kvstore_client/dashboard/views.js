// Each function turns the server's figures into the contents of one part of the page.

import { ago, count, duration, element, rate, size, visible } from "./format.js";

const FEWEST_BARS = 10;
const MOST_BARS = 48;
const BAR_SECONDS = [60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86400];

const note = (...text) => element("p.note", ...text);

export function tiles(stats) {
  const tile = (title, figure, detail) => element("section", element("h2", title), element("p.figure", figure), note(detail));
  const since = new Date(stats.counted_since * 1000).toLocaleDateString(undefined, { dateStyle: "medium" });
  return [
    tile("Time saved", duration(stats.seconds_saved), `since ${since}; ${duration(stats.today.seconds_saved)} today`),
    tile("Hit rate", rate(stats), `of all prompt tokens; ${rate(stats.today)} today`),
    tile("Tokens reused", count(stats.tokens_reused), `of ${count(stats.tokens_asked)} asked`),
    tile("SSD writes today", size(stats.bytes_written_today), `${size(stats.unwritten_bytes)} waiting`),
  ];
}

export function history(minutes) {
  if (!minutes.length) return [note("No requests yet.")];
  const now = Date.now() / 1000;
  const step = BAR_SECONDS.find((seconds) => now - minutes[0].time < seconds * (MOST_BARS - 1)) ?? BAR_SECONDS.at(-1);
  const needed = Math.floor(now / step) - Math.floor(minutes[0].time / step) + 1;
  const length = Math.min(Math.max(needed, FEWEST_BARS), MOST_BARS);
  const start = (Math.floor(now / step) - length + 1) * step;
  const sums = Array.from({ length }, () => ({ tokens_asked: 0, tokens_reused: 0 }));
  for (const { time, savings } of minutes) {
    const sum = sums[Math.floor((time - start) / step)];
    for (const name of sum ? Object.keys(sum) : []) sum[name] += savings[name];
  }
  const format = step * length > 86400 ? { dateStyle: "medium", timeStyle: "short" } : { timeStyle: "short" };
  const label = (index) => new Date((start + index * step) * 1000).toLocaleString(undefined, format);
  const bars = sums.map((sum, index) => {
    if (!sum.tokens_asked) return element("div");
    const reused = element("div");
    reused.style.height = rate(sum);
    return Object.assign(element("div.asked", reused), {
      title: `${label(index)}: ${rate(sum)} of ${count(sum.tokens_asked)} tokens`,
    });
  });
  const scale = element("div.scale.note", ["100%", "50%", "0%"].map((text) => element("span", text)));
  const axis = element("div.axis.note", [label(0), label(length / 2), "now"].map((text) => element("span", text)));
  return [element("div.chart", scale, element("div.bars", bars), axis)];
}

export function tiers(stats) {
  const tier = (name, { used_bytes, budget_bytes }) => {
    const amount = budget_bytes ? `${size(used_bytes)} of ${size(budget_bytes)}` : "off";
    const gauge = Object.assign(element("progress"), { max: budget_bytes || 1, value: used_bytes, ariaLabel: name });
    return [element("p.row", element("b", name), element("span", amount)), gauge];
  };
  const served = [["workers", stats.tokens_served_live], ["RAM", stats.ram.tokens_served], ["SSD", stats.ssd.tokens_served]];
  const rows = [...tier("RAM", stats.ram), ...tier("SSD", stats.ssd)];
  if (stats.shared) {
    const moved = `${size(stats.shared.bytes_uploaded)} up, ${size(stats.shared.bytes_downloaded)} down`;
    rows.push(element("p.row", element("b", "Shared"), element("span", moved)));
    served.push(["the shared tier", stats.shared.tokens_served]);
  }
  const sources = served.map(([name, tokens]) => `${count(tokens)} from ${name}`).join(", ");
  const ahead = `Computed ahead while idle: ${count(stats.tokens_ahead)}, of which ${count(stats.tokens_ahead_used)} were used.`;
  return [...rows, note(`Tokens reused since the daemon started: ${sources}.`), note(ahead)];
}

// The target is an attribute, so that a redraw can tell two buttons apart that look alike.
function button(label, target, act, selector = "button") {
  const made = Object.assign(element(selector, label), { onclick: () => act(target) });
  made.dataset.target = JSON.stringify(target);
  return made;
}

export function models(rows, selected, actions) {
  if (!rows.length) {
    return [note("Nothing is stored yet. Run ", element("code", "kvstore-cli serve --model …"), " and send it a prompt.")];
  }
  const titles = ["Model", "Size", "Hit rate", "Time saved", "Today", "Last used", ""];
  const line = (model) => {
    const name = button(visible(model.name), model.id, actions.select, "button.name");
    const target = { model: model.id };
    const cells = [
      [name, note([model.id, visible(model.engine)].filter(Boolean).join(" · "))],
      size(model.bytes),
      rate(model),
      duration(model.seconds_saved),
      duration(model.today.seconds_saved),
      ago(model.last_used),
      [
        button("Pin", target, actions.pin),
        button("Unpin", target, actions.unpin),
        button("Evict", target, () => actions.evict(target, `all that ${visible(model.name)} has stored`)),
      ],
    ];
    return element(model.id === selected ? "tr.selected" : "tr", cells.map((cell) => element("td", cell)));
  };
  return [element("table", element("tr", titles.map((title) => element("th", title))), rows.map(line))];
}

export function misses(rows) {
  const side = (label, fork, text, kind) =>
    element("p.side", element("span.note", label), element("code", `…${visible(fork.before.slice(-40))}`, element(kind, visible(text.slice(0, 60)))));
  const card = (miss) =>
    element(
      "article",
      element(
        "p.row",
        element("b", `${count(miss.tokens_lost)} tokens lost`),
        element("span.note", `${count(miss.count)} request${miss.count > 1 ? "s" : ""}, ${ago(miss.time)}`),
      ),
      note(`${visible(miss.model)}: ${visible(miss.text)}`),
      miss.fork && [side("Stored", miss.fork, miss.fork.stored, "del"), side("Asked", miss.fork, miss.fork.asked, "ins")],
      element("p", miss.advice),
    );
  return rows.length ? rows.map(card) : [note("No tokens were lost since the daemon started.")];
}

export function prompts(listed, model, actions) {
  if (!listed?.prompts.length) return [note("None yet.")];
  const item = (prompt) => {
    const target = { model: model.id, prompt: prompt.id };
    const branches = listed.prompts.filter((other) => other.parent === prompt.id);
    const start = prompt.parent ? `, the first ${count(prompt.shared)} shared` : "";
    return element(
      "li",
      element(
        "div.row",
        element("span", element("b", `${count(prompt.tokens)} tokens`), element("span.note", `${start}; ${ago(prompt.last_used)}`), prompt.pinned && element("span.badge", "pinned")),
        element(
          "span.buttons",
          prompt.pinned ? button("Unpin", target, actions.unpin) : button("Pin", target, actions.pin),
          button("Evict", target, () => actions.evict(target, "this conversation")),
        ),
      ),
      Object.assign(element("code.line", `${prompt.parent ? "…" : ""}${visible(prompt.opening)}`), {
        title: `It ends: …${visible(prompt.preview)}`,
      }),
      branches.length && element("ul", branches.map(item)),
    );
  };
  const older = listed.total - listed.prompts.length;
  return [
    note(`${visible(model.name)} · ${model.id}`),
    element("ul.tree", listed.prompts.filter((prompt) => !prompt.parent).map(item)),
    older && note(`And ${count(older)} older.`),
    !listed.is_text && note("These are token ids: this model's tokenizer was not found."),
  ];
}
