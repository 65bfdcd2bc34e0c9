// One image, as the model saw it, and its decision at each α.

import { call, tenantPath } from "./api.js";
import { byId, el, pill, show } from "./dom.js";
import { REASONS, percent, standing, warningPill } from "./format.js";

const decision = ({ reason }) => (reason ? pill("warn", `Rejected: ${reason}`) : pill("good", "Accepted"));

function sentence({ reason, score, threshold }) {
  if (threshold === null) return "Everything is rejected, since the policy cannot be kept.";
  const against = `Its score of ${score.toFixed(2)} is ${score >= threshold ? "at or over" : "under"} the threshold of ${threshold.toFixed(2)}.`;
  return reason ? `${against} ${REASONS[reason] ?? reason}.` : against;
}

function scaleWarning({ image_warning: warning }) {
  if (!warning) return null;
  const state = warning === "out_of_range" ? "beyond the model's range" : warning.replace("_", " ");
  const cure = "Scale it to its file's full range, or fit a model on such pictures.";
  return el("p", { class: "outcome bad" }, `The picture is ${state}, and may be on another scale, such as 12 bits in a 16-bit file. ${cure}`);
}

function explanation(fileName, { image, result, by_alpha: outcomes }) {
  const row = (outcome) => {
    const alpha = outcome.alpha === result.alpha ? el("b", {}, `${outcome.alpha} (now)`) : String(outcome.alpha);
    const differs = standing(outcome) !== standing(result) && el("small", {}, standing(outcome));
    const cells = [outcome.label, percent(outcome.confidence), [decision(outcome), differs]];
    return el("tr", {}, el("th", { scope: "row" }, alpha), cells.map((cell) => el("td", {}, cell)));
  };
  const titles = ["α", "Label", "Confidence", "Decision"].map((title) => el("th", { scope: "col" }, title));
  return el(
    "div",
    { class: "seen" },
    el("figure", {}, el("img", { src: image, alt: "The image as the model saw it" }), el("figcaption", { class: "small quiet" }, fileName, ", as the model saw it")),
    el(
      "div",
      {},
      el("p", { class: "row" }, el("span", { class: "lead" }, result.label), decision(result), warningPill(result.warning)),
      scaleWarning(result),
      el("p", {}, sentence(result)),
      el("p", { class: "quiet" }, `Standing: ${standing(result)}.`),
      el("table", {}, el("thead", {}, el("tr", {}, titles)), el("tbody", {}, outcomes.map(row))),
    ),
  );
}

export function trialPanel() {
  const [card, input, output] = ["trial", "trial-file", "trial-result"].map(byId);
  let name, file, policy;
  let latest = 0;

  async function explain(chosen) {
    const turn = ++latest;
    file = chosen;
    if (!file) return show(output);
    show(output, el("p", { class: "outcome" }, `Looking at ${file.name}…`));
    const body = new FormData();
    body.append("file", file, "image");
    try {
      const reply = await call("POST", `${tenantPath(name)}/explain`, { body });
      if (turn === latest) show(output, explanation(file.name, reply));
    } catch (error) {
      if (turn === latest) show(output, el("p", { class: "outcome bad" }, `${file.name}: ${error.message}`));
    }
  }

  input.addEventListener("change", () => explain(input.files[0]));
  for (const type of ["dragover", "dragleave", "drop"]) {
    card.addEventListener(type, (event) => {
      event.preventDefault();
      card.classList.toggle("dragging", type === "dragover");
      if (type !== "drop" || !event.dataTransfer.files.length) return;
      input.value = "";
      explain(event.dataTransfer.files[0]);
    });
  }

  return {
    open(next) {
      [name, input.value] = [next, ""];
      explain(undefined);
    },
    render(tenant) {
      const present = `${tenant.revision} ${tenant.serving_version} ${tenant.mix} ${tenant.calibrating} ${standing(tenant)}`;
      if (file && present !== policy) explain(file);
      policy = present;
    },
  };
}
