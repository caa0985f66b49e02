// One page of the misses, each with the text at which it parted from what is stored.

import { element, keyed, note, pager, words } from "./elements.js";
import { ago, characters, count, counted, visible } from "./format.js";

const SHOWN_BEFORE = 30;
const SHOWN_AFTER = 60;

// The two may part inside what reads as one character, as two shades of an emoji do. All of that one is marked.
function side(label, mark, before, after) {
  const all = characters(before + after);
  let numShared = 0;
  for (let length = 0; numShared < all.length && (length += all[numShared].length) <= before.length; ) numShared++;
  const shared = all.slice(Math.max(numShared - SHOWN_BEFORE, 0), numShared).join("");
  const own = all.slice(numShared, numShared + SHOWN_AFTER).join("");
  return element("p.side", element("span.note", label), element("code", element("bdi", `…${visible(shared)}`, element(mark, visible(own)), "…")));
}

function row(miss) {
  const { fork } = miss;
  return keyed(
    `${miss.model_id} ${miss.kind} ${miss.matched}`,
    element(
      "li",
      element("p.row", element("b", `${count(miss.tokens_lost)} tokens lost`), element("span.note", `${counted(miss.count, "request")}, ${ago(miss.time)}`)),
      note(words(miss.model), ": ", words(miss.text)),
      fork && [side("Stored", "del", fork.before, fork.stored), side("Asked", "ins", fork.before, fork.asked)],
      element("p", miss.advice),
    ),
  );
}

export function misses(page) {
  return {
    "miss-pages": pager("pageMisses", page),
    misses: [page.rows.map(row), page.remark && element("li.note", page.remark)],
  };
}
