// The savings, their chart, and the tiers.

import { element, facts, gauge, keyed, note } from "./elements.js";
import { count, duration, moment, rate, size } from "./format.js";

const FEWEST_BARS = 10;
const MOST_BARS = 48;
const BAR_SECONDS = [60, 300, 900, 1800, 3600, 3 * 3600, 6 * 3600, 86400];

function tiles(stats) {
  const tile = (title, figure, ...details) => element("section", element("h2", title), element("p.figure", figure), facts(...details));
  const since = moment(stats.counted_since, { dateStyle: "medium" });
  return [
    tile("Time saved", duration(stats.seconds_saved), `since ${since}`, `${duration(stats.today.seconds_saved)} today`),
    tile("Hit rate", rate(stats), "of prompt tokens", `${rate(stats.today)} today`),
    tile("Tokens reused", count(stats.tokens_reused), `of ${count(stats.tokens_asked)} asked`),
    tile("SSD writes today", size(stats.bytes_written_today), `${size(stats.unwritten_bytes)} waiting`),
  ];
}

// Sums the minutes over equal spans, of which the last is the present one.
function spansOf(minutes) {
  const now = Date.now() / 1000;
  const first = minutes[0]?.time ?? now;
  const step = BAR_SECONDS.find((seconds) => now - first < seconds * (MOST_BARS - 1)) ?? BAR_SECONDS.at(-1);
  const needed = Math.floor(now / step) - Math.floor(first / step) + 1;
  const length = Math.min(Math.max(needed, FEWEST_BARS), MOST_BARS);
  const start = (Math.floor(now / step) - length + 1) * step;
  const format = step * length > 86400 ? undefined : { timeStyle: "short" };
  const spans = Array.from({ length }, (_, index) => ({ label: moment(start + index * step, format), tokens_asked: 0, tokens_reused: 0 }));
  for (const { time, savings } of minutes) {
    const span = spans[Math.floor((time - start) / step)];
    if (!span) continue;
    span.tokens_asked += savings.tokens_asked;
    span.tokens_reused += savings.tokens_reused;
  }
  return spans;
}

function chart(spans) {
  const bar = (span) => {
    if (!span.tokens_asked) return element("div");
    const reused = element("div");
    reused.style.height = rate(span);
    return element("div.asked", reused);
  };
  const labels = (selector, texts) => element(selector, texts.map((text) => element("span", text)));
  return element(
    "div.chart",
    labels("div.scale.note", ["100%", "50%", "0%"]),
    element("div.bars", spans.map(bar)),
    labels("div.axis.note", [spans[0].label, "now"]),
  );
}

function tiers(stats) {
  const row = (name, amount) => element("p.row", element("b", name), element("span", amount));
  const tier = (name, { used_bytes, budget_bytes }) => [
    row(name, budget_bytes ? `${size(used_bytes)} of ${size(budget_bytes)}` : "off"),
    gauge(name, used_bytes, budget_bytes),
  ];
  const served = [["workers", stats.tokens_served_live], ["RAM", stats.ram.tokens_served], ["SSD", stats.ssd.tokens_served]];
  const rows = [tier("RAM", stats.ram), tier("SSD", stats.ssd)];
  if (stats.shared) {
    rows.push(row("Shared", `${size(stats.shared.bytes_uploaded)} up, ${size(stats.shared.bytes_downloaded)} down`));
    served.push(["the shared tier", stats.shared.tokens_served]);
  }
  const sources = served.map(([name, tokens]) => `${count(tokens)} from ${name}`).join(", ");
  return [
    rows,
    stats.pinned_bytes && row("Pinned", size(stats.pinned_bytes)),
    note(`Tokens reused since the daemon started: ${sources}.`),
    note(`Computed ahead while idle: ${count(stats.tokens_ahead)}, of which ${count(stats.tokens_ahead_used)} were used.`),
  ];
}

export function figures(stats) {
  const spans = spansOf(stats.history);
  const line = (span) => keyed(span.label, element("tr", [span.label, rate(span), count(span.tokens_asked)].map((text) => element("td", text))));
  return {
    tiles: tiles(stats),
    history: [chart(spans)],
    "history-figures": spans.filter((span) => span.tokens_asked).map(line),
    tiers: tiers(stats),
  };
}
