// One page of a model's conversations, and the filters that choose them.

import { element, facts, keyed, pager, storeButtons, withAttributes, words } from "./elements.js";
import { ago, count, counted, moment, size } from "./format.js";

const ALL_TENANTS = "*";

const search = document.getElementById("search");
const tenant = document.getElementById("tenant");
const pinned = document.getElementById("pinned");

// The controls themselves hold the filters, and no update writes to them.
export function filters() {
  const isForAll = tenant.selectedIndex <= 0;
  return { search: search.value.trim(), tenant: isForAll ? null : tenant.value, pinned: pinned.checked };
}

function pinOf(conversation) {
  const scope = conversation.pin_scope === "model" ? "Pinned with its model" : "Pinned";
  const reach = conversation.pinned_tokens < conversation.tokens ? `, as far as token ${count(conversation.pinned_tokens)}` : "";
  return element("span.pin", `${scope} until ${moment(conversation.pinned_until)}${reach}`);
}

// Returns the parts that tell a conversation from any other, for its row and for a dialog.
export function describe(conversation) {
  const { id, opening, preview, settings } = conversation;
  return {
    opening: element("p.opening", words(opening.trim() || preview.trim())),
    ending: element("p.ending", element("span.note", "Ends"), words(preview.trim())),
    facts: facts(
      element("code.id", id),
      conversation.tenant && ["tenant ", element("code.id", conversation.tenant)],
      counted(conversation.tokens, "token"),
      size(conversation.bytes),
      settings && words(settings),
      `used ${ago(conversation.last_used)}`,
      conversation.pinned && pinOf(conversation),
    ),
  };
}

function row(conversation, model) {
  const { opening, ending, facts } = describe(conversation);
  const buttons = storeButtons({ model: model.id, prompt: conversation.id }, conversation.id, { canUnpin: conversation.pinned });
  return keyed(`${model.id} ${conversation.id}`, element("li", element("div.row", opening, buttons), ending, facts));
}

function tenantOptions(tenants) {
  const chosen = filters().tenant;
  const isListed = chosen === null || tenants.some(({ label }) => label === chosen);
  const option = (value, text) => keyed(value, withAttributes(element("option", text), { value }));
  const offered = [...tenants, ...(isListed ? [] : [{ label: chosen, count: 0 }])].sort((one, other) => one.label.localeCompare(other.label));
  return [option(ALL_TENANTS, "All tenants"), offered.map((each) => option(each.label, `${each.label || "No tenant"} (${count(each.count)})`))];
}

function remark(page) {
  if (page.error) return `They cannot be listed: ${page.error}`;
  if (!page.total) return "None is stored.";
  if (!page.matching) return `None of the ${count(page.total)} matches.`;
  return !page.is_text && "These are token ids, since this model's tokenizer was not found.";
}

export const NO_PAGE = { prompts: [], tenants: [], total: 0, matching: 0 };

export function conversations(page, model) {
  return {
    "conversations-of": [model && element("span", "of ", words(model.name))],
    tenant: tenantOptions(page.tenants),
    "conversation-pages": pager("pageConversations", page),
    conversations: [page.prompts.map((each) => row(each, model)), remark(page) && element("li.note", remark(page))],
  };
}
