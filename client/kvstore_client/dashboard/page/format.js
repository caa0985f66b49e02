// Numbers, times and text as people read them.

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 4);
  return power ? `${(bytes / 1024 ** power).toFixed(1)} ${"KMGT"[power - 1]}iB` : `${bytes} B`;
}

export function duration(seconds) {
  if (seconds < 60) return `${seconds.toFixed(1)} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${count(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

export function ago(unixTime) {
  const seconds = Date.now() / 1000 - unixTime;
  const unit = [["d", 86400], ["h", 3600], ["min", 60]].find(([, length]) => seconds >= length);
  return unit ? `${Math.floor(seconds / unit[1])} ${unit[0]} ago` : "just now";
}

export function moment(unixTime, format = { dateStyle: "medium", timeStyle: "short" }) {
  return new Date(unixTime * 1000).toLocaleString(undefined, format);
}

export function rate({ tokens_asked, tokens_reused }) {
  return tokens_asked ? `${((100 * tokens_reused) / tokens_asked).toFixed(1)}%` : "–";
}

// Shows control characters, and the overrides and embeddings that would reorder the text after them.
export function visible(text) {
  const escaped = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replaceAll("\n", "↵").replace(/[\p{Cc}\u202a-\u202e\u2066-\u2069]/gu, escaped);
}

const segmenter = new Intl.Segmenter();

// Splits text into what a reader takes for characters. One emoji may be several code points.
export const characters = (text) => Array.from(segmenter.segment(text), ({ segment }) => segment);
