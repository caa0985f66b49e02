// What the servers are working on now.

import { element, facts, words } from "./elements.js";
import { count, duration } from "./format.js";

// The prompt from left to right: what was reused, what has been computed, and the step that is running.
function progress({ prompt_tokens, reused_tokens, done_tokens, step_tokens }) {
  const reused = Math.min(reused_tokens ?? 0, done_tokens);
  const share = (selector, tokens) => {
    const part = element(selector);
    part.style.width = `${(100 * tokens) / (prompt_tokens || 1)}%`;
    return part;
  };
  return element("div.progress", share("div.reused", reused), share("div.computed", done_tokens - reused), share("div.step", step_tokens));
}

function row(request, worker) {
  return element(
    "li",
    element("p.row", element("b", request.text), element("span.note.whole", duration(request.seconds))),
    progress(request),
    facts(request.counts, request.model !== worker.model && ["for ", words(request.model)]),
  );
}

function server(worker, host) {
  return [
    element("li.server", facts(worker.model && words(worker.model), `pid ${worker.pid}`, worker.host !== host && ["on ", words(worker.host)])),
    worker.requests.map((request) => row(request, worker)),
    worker.requests_left_out && element("li.note", `And ${count(worker.requests_left_out)} more.`),
  ];
}

export function requests({ workers, host }) {
  const busy = workers.filter((worker) => worker.requests.length).sort((one, other) => one.pid - other.pid);
  const total = busy.reduce((sum, worker) => sum + worker.requests.length + worker.requests_left_out, 0);
  return {
    "now-count": [total && element("span", `(${count(total)})`)],
    now: total ? busy.map((worker) => server(worker, host)) : [element("li.note.idle", "No server is working on a request.")],
  };
}
