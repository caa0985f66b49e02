// Changes the page in place, so that an update leaves the focus, selected text and the reader's place alone.

const keyOf = (node) => node.dataset?.key;

function patch(node, wanted) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== wanted.data) node.data = wanted.data;
    return;
  }
  for (const name of node.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (node.getAttribute(name) === value) continue;
    if (name === "style") node.style.cssText = value; // The page's security policy refuses that attribute.
    else node.setAttribute(name, value);
  }
  patchChildren(node, [...wanted.childNodes]);
}

function patchChildren(parent, wanted) {
  const unused = new Set(parent.childNodes);
  const children = wanted.map((each) => {
    const kept = [...unused].find((node) => node.nodeName === each.nodeName && keyOf(node) === keyOf(each));
    if (!kept) return each;
    unused.delete(kept);
    patch(kept, each);
    return kept;
  });
  for (const node of unused) node.remove();
  children.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

const topOf = (node) => node.getBoundingClientRect().top;

// Returns where the focus, the headings and the rows are, of those that are on the screen.
function placesInView() {
  const nodes = scrollY ? [document.activeElement, ...document.querySelectorAll("main :is(h2, li):not(#now *)")] : [];
  return new Map(nodes.map((node) => [node, topOf(node)]).filter(([, top]) => top >= 0 && top < innerHeight));
}

// Scrolls so that the focus is back in its place, or else whatever has moved least. Safari does not do that itself.
function restorePlace(places) {
  const kept = places.has(document.activeElement) ? [document.activeElement] : [...places.keys()];
  const shifts = kept.filter((node) => node.isConnected).map((node) => topOf(node) - places.get(node));
  const [least] = shifts.sort((one, other) => Math.abs(one) - Math.abs(other));
  if (least) scrollBy(0, least);
}

// `parts` has the new children of elements, by their ids.
export function draw(parts) {
  const focused = document.activeElement;
  const section = focused.closest("section");
  const places = placesInView();
  for (const [id, children] of Object.entries(parts)) {
    patchChildren(document.getElementById(id), children.flat(Infinity).filter(Boolean));
  }
  if (document.activeElement !== focused) (focused.isConnected ? focused : section)?.focus({ preventScroll: true });
  restorePlace(places);
}
