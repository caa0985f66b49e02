// The dialog that names what Evict is about to remove.

import { call, Refusal } from "./calls.js";
import { describe } from "./conversations.js";
import { draw } from "./drawing.js";
import { command, element, facts, note, withAttributes, words } from "./elements.js";
import { counted, size } from "./format.js";
import { showOutcome } from "./notices.js";

const dialog = document.querySelector("dialog");

let asked = null; // The target of the open dialog.

const title = (text) => withAttributes(element("h2", text), { id: "question-title" });

function aboutConversation(conversation, model, preview) {
  const { opening, ending, facts } = describe(conversation);
  return [
    title("Evict this conversation?"),
    element("div.subject", opening, ending, facts, note("Of ", words(model.name))),
    element("p", `This removes ${size(preview.bytes)}${conversation.pinned ? ", though it is pinned" : ""}. What it shares with other conversations stays.`),
  ];
}

function aboutModel(model, preview) {
  return [
    title("Evict all of this model?"),
    element("div.subject", element("p.opening", words(model.name)), facts(element("code.id", model.id), model.engine && words(model.engine))),
    element("p", `This removes ${size(preview.bytes)}: ${counted(preview.conversations, "conversation")}, whatever the tenant or the pin.`),
  ];
}

function aboutSharedTier({ model, prompt }) {
  const line = `kvstore-cli evict ${model}${prompt ? ` --prompt ${prompt}` : ""} --shared`;
  return element("p", "The shared tier keeps its copy. To remove that too, cancel and run ", command(line), ".");
}

// `conversation` is absent if the target is the whole model.
export async function askToEvict(target, model, conversation) {
  const preview = await call("preview", target);
  const subject = conversation ? aboutConversation(conversation, model, preview) : aboutModel(model, preview);
  draw({ question: [subject, preview.has_shared_tier && aboutSharedTier(target)] });
  asked = target;
  dialog.showModal();
}

// Returns the target that the dialog was about.
export function closeDialog() {
  const target = asked;
  asked = null;
  dialog.close();
  draw({ question: [] });
  return target;
}

dialog.addEventListener("close", () => dialog.open || closeDialog()); // Escape closes it too.

// Closes the dialog if its subject has been evicted from elsewhere, since it shows that text.
export async function closeDialogIfGone(isListed) {
  const target = asked;
  if (!target || isListed(target)) return;
  const isGone = await call("preview", target).then(
    () => false,
    (error) => error instanceof Refusal,
  );
  if (isGone && asked === target) {
    closeDialog();
    showOutcome("done", "That has been evicted meanwhile.");
  }
}
