// Two versions on the same pictures of one tenant.

import { el, table } from "./dom.js";
import { count, outlook, percent, plural } from "./format.js";

const MOST_CLASSES = 20;
const VERDICTS = {
  too_little: ["plain", "Too little to tell"],
  no_clear_difference: ["plain", "No clear difference"],
  better: ["good", "Better"],
  worse: ["bad", "Worse"],
  mixed: ["warn", "Better in one way, worse in another"],
};

function rate({ count: part, total, share, low, high }) {
  if (!total) return "–";
  return el("span", {}, percent(share), el("small", {}, `${count(part)} of ${count(total)}; ${percent(low)} to ${percent(high)}`));
}

export function comparisonView({ verdict, summary, pictures, agreement, live, staged, classes }) {
  const [tone, title] = VERDICTS[verdict];
  const versions = [live, staged].map((side) => `Version ${side.version}`);
  const both = (title, cell) => [title, cell(live), cell(staged)];
  const worst = classes.toSorted((one, other) => other.staged.count - other.live.count - (one.staged.count - one.live.count));
  return [
    el("p", { class: `lead ${tone}` }, title),
    el("p", {}, summary),
    pictures > 0 && el("p", { class: "quiet" }, `They give the same label for ${percent(agreement.share)} of ${plural(pictures, "picture")}. Ranges are 95% intervals.`),
    table(["", ...versions], [
      both("Its calibration expects", (side) => outlook(side.outlook)),
      both("Accepted", (side) => rate(side.accepted)),
      both("Wrong, of the accepted", (side) => rate(side.accepted_errors)),
      both("Wrong, of all", (side) => rate(side.errors)),
    ], "even"),
    classes.length > 0 && table(
      ["Errors by true class", ...versions],
      worst.slice(0, MOST_CLASSES).map((own) => [own.label ?? el("i", {}, "none of the classes"), rate(own.live), rate(own.staged)]),
      "even",
    ),
    classes.length > MOST_CLASSES && el("small", {}, `The ${MOST_CLASSES} worst hit of ${count(classes.length)} classes.`),
  ];
}
