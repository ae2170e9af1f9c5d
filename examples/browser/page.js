// Connects the page's controls to the worker, which has the model.

import { Pad } from "./pad.js";

/** @param {string} id */
const element = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

const worker = new Worker("worker.js", { type: "module" });
const pad = new Pad(/** @type {HTMLCanvasElement} */ (element("pad")), askForGuess);
const buttons = Array.from({ length: 10 }, (_, digit) => addButton(digit));
/** @type {number[]} */
const losses = [];
let isLearning = true;
enableControls();

/** @param {number} digit */
function addButton(digit) {
  const button = document.createElement("button");
  const bar = document.createElement("meter");
  bar.ariaHidden = "true";
  button.append(String(digit), bar);
  button.onclick = () => {
    if (button.ariaDisabled === "true") return;
    isLearning = true;
    enableControls();
    element("status").textContent = `Learning your ${digit}…`;
    worker.postMessage({ kind: "correct", pixels: pad.pixels(), digit });
  };
  element("digits").append(button);
  return { button, bar };
}

function enableControls() {
  // A button that is truly disabled would lose the keyboard's focus.
  for (const { button } of buttons) button.ariaDisabled = String(isLearning || pad.isEmpty);
  element("download").toggleAttribute("disabled", isLearning);
}

function askForGuess() {
  enableControls();
  if (pad.isEmpty) {
    element("guess").textContent = "The pad is empty.";
    for (const { bar } of buttons) bar.value = 0;
  } else if (!isLearning) {
    worker.postMessage({ kind: "guess", pixels: pad.pixels() });
  }
}

/** @type {Record<string, (message: any) => void>} */
const HANDLERS = {
  step({ loss }) {
    losses.push(loss);
    const highest = Math.max(...losses);
    const points = losses.map((loss, step) => `${(300 * step) / losses.length},${78 - (76 * loss) / highest}`);
    element("curve").setAttribute("points", points.join(" "));
  },
  learnt({ accuracy, corrections }) {
    isLearning = false;
    const yours = corrections > 0 ? ` It has learnt from ${corrections} of your drawings.` : "";
    element("status").textContent =
      `The model reads ${(100 * accuracy).toFixed(1)}% of the test digits rightly.${yours}`;
    askForGuess();
  },
  guess({ probabilities }) {
    if (pad.isEmpty) return;
    const highest = Math.max(...probabilities);
    element("guess").textContent =
      `The model reads this as ${probabilities.indexOf(highest)}, and is ${Math.round(100 * highest)}% sure.`;
    for (const [digit, { bar }] of buttons.entries()) bar.value = probabilities[digit];
  },
  file({ bytes }) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([bytes]));
    link.download = "digits.onnx";
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  },
  failure({ message }) {
    element("status").textContent = `The model has stopped: ${message}`;
  },
};

worker.onmessage = ({ data }) => HANDLERS[data.kind](data);
worker.onerror = ({ message }) => HANDLERS.failure({ message: message ?? "the package whaam could not be loaded." });
element("clear").onclick = () => pad.clear();
element("download").onclick = () => worker.postMessage({ kind: "export" });
