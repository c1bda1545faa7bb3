"use strict";
// What the SVG and the page have in common. Text from a recording is only ever shown through
// textContent, a field's value or a canvas, and never as markup.
const byId = id => document.getElementById(id);
const percent = (part, whole) => (whole ? (100 * part) / whole : 0).toFixed(1) + "%";

// Replaces the middle of a long text, since the ends of a name say the most.
function shortened(text, most) {
  const back = most < 16 ? 0 : (most - 1) >> 1;
  return text.length <= most ? text : text.slice(0, most - 1 - back) + "…" + text.slice(text.length - back);
}

// Shortens a function's name. Its template arguments go first, then its parameters and return type, and
// then its outer scopes.
function abbreviated(name, most) {
  if (name.length <= most) return name;
  let text = name.replace(/\.(cold|constprop|isra|llvm|part)[.\w]*$/, match => (/\d|cold$/.test(match) ? "" : match));
  for (let before; text !== before; ) [before, text] = [text, text.replace(/(?<=\w(?<!operator))<[^<>]*>/g, "‹›")];
  text = text.replaceAll("‹›", "<…>");
  const signed = text.length > most && text.match(/^(?:[^(]* )?([^ (]+)\([^()]*\)(?: const)?$/);
  if (signed && !text.includes("operator")) text = signed[1];
  if (text.length <= most || !/^[^ []+(\.|::)[A-Za-z_<~][^ ]*$/.test(text)) return shortened(text, most);
  const last = text.split(/\.|::/).at(-1);
  return last.length < most ? "…" + text.slice(1 - most) : shortened(last, most);
}

// Returns a test of names, which ignores case. Throws if a regular expression is not valid.
function matcher(text, isRegex) {
  const pattern = new RegExp(isRegex ? text : text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "i");
  return name => pattern.test(name);
}

// The result of a search, in words. `found` has:
// - `names`, a map from each matching name to its weight;
// - `weight`, that of the stacks with such a name, and `ofWakers`, that of those with one in a waker;
// - `unseen`, that of the stacks which go on in frames that the picture lacks.
// `whole` is the weight that they are parts of, which is called `wholeName`.
function describeMatches({ names, weight, ofWakers, unseen }, whole, wholeName) {
  const SHOWN = 5, isInexact = unseen > whole / 2000;
  const sorted = [...names].sort((a, b) => b[1] - a[1]);
  const listed = sorted.slice(0, SHOWN).map(([name, own]) => abbreviated(name, 50) + (names.size > 1 ? ` ${percent(own, whole)}` : ""));
  const rest = names.size > SHOWN ? ` and ${names.size - SHOWN} more` : "";
  const lacking = isInexact ? `, and ${percent(unseen, whole)} has frames too rare to be searched` : "";
  const result = names.size
    ? `${isInexact ? "At least " : ""}${percent(weight, whole)} of ${wholeName} matches${lacking}: ${listed.join(", ")}${rest}.`
    : `No name matches${lacking}.`;
  return result + (ofWakers ? ` That leaves out wakers: ${percent(ofWakers, whole)} has a match in one.` : "");
}
