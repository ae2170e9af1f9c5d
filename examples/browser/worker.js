// Trains the digit recogniser, away from the page's thread.

import { AdamW, CrossEntropy, Trainer } from "./node_modules/whaam/dist/index.js";

/** @typedef {{pixels: Float32Array, digit: number}} Drawing */

/** A correction is learnt among this many old examples, so that those are not forgotten. */
const REHEARSED = 60;
const FEWEST_STEPS = 30;
const MOST_STEPS = 200;
/** A correction has been learnt once its loss is below this. */
const LOW_LOSS = 0.1;

/** @param {string} name */
async function download(name) {
  const response = await fetch(`../digits/${name}`);
  if (!response.ok) throw new Error(`${response.url} gave the status ${response.status}.`);
  return response;
}

/**
 * @param {string} name
 * @returns {Promise<Drawing[]>}
 */
async function readDrawings(name) {
  const lines = (await (await download(name)).text()).trim().split("\n").slice(1);
  const rows = lines.map((line) => Float32Array.from(line.split(","), Number));
  return rows.map((row) => ({ pixels: row.subarray(0, 64), digit: row[64] }));
}

/** @param {Drawing[]} drawings */
function batchOf(drawings) {
  return {
    pixels: { data: Float32Array.from(drawings.flatMap(({ pixels }) => [...pixels])), shape: [drawings.length, 64] },
    labels: { data: BigInt64Array.from(drawings, ({ digit }) => BigInt(digit)), shape: [drawings.length] },
  };
}

/**
 * @param {Drawing[]} drawings
 * @param {number} count
 */
function sample(drawings, count) {
  return Array.from({ length: count }, () => drawings[Math.floor(Math.random() * drawings.length)]);
}

async function start() {
  const model = await (await download("model.onnx")).arrayBuffer();
  const examples = await readDrawings("train.csv");
  const test = batchOf(await readDrawings("test.csv"));
  const trainer = new Trainer(model, { loss: new CrossEntropy("logits"), optimizer: new AdamW({ lr: 2e-3 }) });
  /** @type {Drawing[]} */
  const corrections = [];
  const report = () => postMessage({ kind: "learnt", ...trainer.evaluate(test), corrections: corrections.length });

  /** @type {Record<string, (message: Drawing) => void>} */
  const handlers = {
    guess({ pixels }) {
      const { logits } = trainer.run({ pixels: { data: pixels, shape: [1, 64] } });
      const odds = Array.from(/** @type {Float32Array} */ (logits.data), Math.exp);
      const total = odds.reduce((sum, value) => sum + value);
      postMessage({ kind: "guess", probabilities: odds.map((value) => value / total) });
    },
    correct(drawing) {
      corrections.push(drawing);
      for (let step = 0; step < MOST_STEPS; step++) {
        const batch = batchOf([drawing, ...sample(corrections, 3), ...sample(examples, REHEARSED)]);
        postMessage({ kind: "step", loss: trainer.step(batch).loss });
        if (step >= FEWEST_STEPS && trainer.evaluate(batchOf([drawing])).loss < LOW_LOSS) break;
      }
      report();
    },
    export() {
      postMessage({ kind: "file", bytes: trainer.export() });
    },
  };
  onmessage = ({ data }) => handlers[data.kind](data);

  trainer.fit(batchOf(examples), { epochs: 8, callback: ({ loss }) => postMessage({ kind: "step", loss }) });
  report();
}

start().catch((error) => postMessage({ kind: "failure", message: error.message }));
