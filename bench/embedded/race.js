// Times a training step of the benchmark's mlp and cnn in WebAssembly, beside TensorFlow.js, on one thread.
//
//     node race.js FOLDER_WITH_THE_ONNX_FILES

import { readFileSync } from "node:fs";
import * as tf from "@tensorflow/tfjs";
import { setThreadsCount } from "@tensorflow/tfjs-backend-wasm";
import { AdamW, CrossEntropy, Trainer } from "whaam";

const ROUNDS = 3;
const SECONDS = 1;
/** A step this slow is timed only once, since compiling is next to none of it. */
const SLOW_MILLISECONDS = 10_000;
const CLASSES = 10;

/** @param {number} filters */
const block = (filters) => [
  tf.layers.conv2d({ filters, kernelSize: 3, padding: "same", activation: "relu" }),
  tf.layers.maxPooling2d({ poolSize: 2 }),
];
/** @param {number} units */
const hidden = (units) => tf.layers.dense({ units, activation: "relu" });

/** TensorFlow.js has the channels last. With one channel, the pixels are in the same order. */
const WORKLOADS = [
  { name: "mlp", shape: [128, 784], theirShape: [128, 784], layers: () => [hidden(1024), hidden(1024)] },
  {
    name: "cnn",
    shape: [64, 1, 28, 28],
    theirShape: [64, 28, 28, 1],
    layers: () => [...block(32), ...block(64), tf.layers.flatten(), hidden(128)],
  },
];

/**
 * A step on the fastest back end that can take one.
 * @param {(typeof WORKLOADS)[number]} workload
 * @param {Float32Array} pixels
 * @param {number[]} labels
 */
async function theirStep({ theirShape, layers }, pixels, labels) {
  for (const backend of ["wasm", "cpu"]) {
    await tf.setBackend(backend);
    const input = tf.layers.inputLayer({ inputShape: theirShape.slice(1) });
    const model = tf.sequential({ layers: [input, ...layers(), tf.layers.dense({ units: CLASSES })] });
    const x = tf.tensor(pixels, theirShape);
    const y = tf.oneHot(labels, CLASSES);
    const optimizer = tf.train.adam(1e-3);
    const loss = () => tf.losses.softmaxCrossEntropy(y, model.apply(x));
    const step = () => tf.tidy(() => optimizer.minimize(loss, true).dataSync()[0]);
    try {
      const start = performance.now();
      step();
      return { backend, step, firstTime: performance.now() - start };
    } catch (error) {
      console.log(`TensorFlow.js cannot train it on ${backend}: ${error.message}`);
    }
  }
  throw new Error("no back end can train it");
}

/** @param {() => number} step */
function milliseconds(step) {
  const start = performance.now();
  let steps = 0;
  while (performance.now() - start < 1000 * SECONDS) {
    step();
    steps++;
  }
  return (performance.now() - start) / steps;
}

/** @param {number[]} times */
const median = (times) => times.toSorted((left, right) => left - right)[times.length >> 1];

setThreadsCount(1);
tf.enableProdMode();
for (const workload of WORKLOADS) {
  const { name, shape } = workload;
  const pixels = Float32Array.from({ length: shape.reduce((count, length) => count * length) }, (_, at) =>
    Math.sin(at),
  );
  const labels = Array.from({ length: shape[0] }, (_, at) => at % CLASSES);
  const batch = { x: { data: pixels, shape }, labels: { data: BigInt64Array.from(labels, BigInt), shape: [shape[0]] } };
  const model = readFileSync(`${process.argv[2]}/${name}.onnx`);
  const trainer = new Trainer(model, { loss: new CrossEntropy("logits"), optimizer: new AdamW() });
  trainer.step(batch);
  const theirs = await theirStep(workload, pixels, labels);

  const rounds = Array.from({ length: ROUNDS }, () => ({
    ours: milliseconds(() => trainer.step(batch)),
    theirs: theirs.firstTime > SLOW_MILLISECONDS ? theirs.firstTime : milliseconds(theirs.step),
  }));
  const ourTime = median(rounds.map((round) => round.ours));
  const theirTime = median(rounds.map((round) => round.theirs));
  const times = `whaam ${ourTime.toFixed(1)} ms, TensorFlow.js (${theirs.backend}) ${theirTime.toFixed(1)} ms`;
  console.log(`${name}: ${times}, ${(theirTime / ourTime).toFixed(2)} times`);
}
