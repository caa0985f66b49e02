// The stored models. One is selected, and its conversations are listed.

import { button, command, element, facts, keyed, storeButtons, withAttributes, words } from "./elements.js";
import { ago, duration, rate, size, visible } from "./format.js";

function row(model, isSelected) {
  const name = withAttributes(button(words(model.name), "selectModel", model.id), { class: "name", "aria-pressed": isSelected });
  return keyed(
    model.id,
    element(
      isSelected ? "li.selected" : "li",
      element("div.row", name, storeButtons({ model: model.id }, `all of ${visible(model.name)}`)),
      facts(element("code.id", model.id), model.engine && words(model.engine), size(model.bytes), `used ${ago(model.last_used)}`),
      facts(`hit rate ${rate(model)}`, `saved ${duration(model.seconds_saved)}`, `${duration(model.today.seconds_saved)} today`),
    ),
  );
}

export function models(stored, selected) {
  // By name, since an order by use would move the buttons under the pointer.
  const sorted = stored.toSorted((one, other) => one.name.localeCompare(other.name) || one.id.localeCompare(other.id));
  const advice = element("li.note", "Nothing is stored. Run ", command("kvstore-cli serve --model …"), " and send it a prompt.");
  return { models: stored.length ? sorted.map((model) => row(model, model.id === selected)) : [advice] };
}
