// Trains the digits in Node, and makes the mistakes that users make.

import assert from "node:assert/strict";
import { readFileSync, writeFileSync } from "node:fs";
import test from "node:test";
import * as whaam from "whaam";

const model = readFileSync("../digits/model.onnx");
const loss = new whaam.CrossEntropy("logits");

function digits(name, count) {
  const lines = readFileSync(`../digits/${name}.csv`, "utf8").trim().split("\n").slice(1).slice(0, count);
  const rows = lines.map((line) => line.split(",").map(Number));
  return {
    pixels: { data: Float32Array.from(rows.flatMap((row) => row.slice(0, 64))), shape: [rows.length, 64] },
    labels: { data: BigInt64Array.from(rows, (row) => BigInt(row[64])), shape: [rows.length] },
  };
}
const batch = digits("train", 16);

test("the digits reach 96%", () => {
  const trainer = new whaam.Trainer(model, {
    loss,
    optimizer: new whaam.AdamW({ lr: 3e-3 }),
    schedule: whaam.schedule.cosine(),
  });
  assert.equal(trainer.fit(digits("train"), { epochs: 10, batchSize: 32 }).length, 10);
  const { accuracy } = trainer.evaluate(digits("test"));
  assert.ok(accuracy >= 0.96, `${accuracy}`);
  writeFileSync("trained.onnx", trainer.export());
  writeFileSync("checkpoint", trainer.saveCheckpoint());
});

test("a step of SGD subtracts the gradient, at each group's rate", () => {
  const optimizer = new whaam.SGD({ lr: 0.5, groups: { "*bias": { lr: 0, weightDecay: 0 } } });
  const trainer = new whaam.Trainer(model, { loss, optimizer });
  const before = trainer.weights();
  const gradients = trainer.gradients(batch);
  trainer.step(batch);
  for (const [name, { data }] of Object.entries(trainer.weights())) {
    const lr = name.endsWith("bias") ? 0 : 0.5;
    assert.ok(
      data.every((value, at) => Math.abs(value - before[name].data[at] + lr * gradients[name].data[at]) < 1e-6),
      name,
    );
  }
  trainer.setWeights(before);
  assert.deepEqual(trainer.gradients(batch), gradients);
  trainer.lr = 0.25;
  assert.equal(trainer.lr, 0.25);
});

test("every optimiser lowers the loss", () => {
  for (const name of ["SGD", "Adam", "AdamW", "Adamax", "RMSprop", "Adagrad", "Adadelta", "Lamb"]) {
    const trainer = new whaam.Trainer(model, { loss, optimizer: new whaam[name]({ lr: 1e-4 }), clipNorm: 10 });
    assert.ok(trainer.step(batch).loss > trainer.step(batch).loss, name);
  }
});

test("checkpoints and adapters restore", () => {
  const options = { loss, lora: new whaam.LoRA({ rank: 2, targets: "*" }) };
  const trainer = new whaam.Trainer(model, options);
  trainer.step(batch);
  const adapted = new whaam.Trainer(model, options);
  adapted.loadAdapter(trainer.saveAdapter());
  assert.deepEqual(adapted.run(batch), trainer.run(batch));
  const resumed = new whaam.Trainer(model, options);
  resumed.loadCheckpoint(trainer.saveCheckpoint().buffer);
  for (let step = 0; step < 2; step++) assert.deepEqual(resumed.step(batch), trainer.step(batch));
});

test("a new head has its classes", () => {
  const headed = whaam.load(model).withHead("auto", { classes: ["odd", "even"] });
  assert.deepEqual(whaam.load(headed.toBytes()).classes, ["odd", "even"]);
  assert.deepEqual(new whaam.Session(headed).run({ pixels: batch.pixels }).logits.shape, [16, 2]);
});

test("strings cross in both directions", () => {
  const x = { data: ["\ufeffcafé", "", "tea"], shape: [3], dtype: "string" };
  assert.deepEqual(new whaam.Session(readFileSync("strings.onnx")).run({ x }).y, x);
});

test("a mistake throws, and changes nothing", () => {
  const trainer = new whaam.Trainer(model, { loss });
  const before = trainer.evaluate(batch);
  const scalar = { x: { data: new Float32Array(1), shape: [] } };
  const mistakes = [
    [() => whaam.load("model.onnx"), "options", /Uint8Array/],
    [() => whaam.load(model.subarray(0, 999)), "model", /./],
    [() => new whaam.Trainer(model), "options", /loss/],
    [() => new whaam.Trainer(model, { loss, clipNorm: NaN }), "options", /NaN/],
    [() => new whaam.Session(model, { output: "logits" }), "options", /output/],
    [() => new whaam.Session(readFileSync("huge.onnx")).run(scalar), "memory", /memory/],
    [() => new whaam.Session(readFileSync("four-gibibytes.onnx")).run(scalar), "memory", /memory/],
    [() => trainer.step({ ...batch, labels: batch.labels.data }), "input", /'labels'.*shape/],
    [() => trainer.step({ ...batch, labels: { data: [1, 2], shape: [2] } }), "input", /typed array/],
    [() => trainer.step({ ...batch, pixels: { ...batch.pixels, shape: [15, 64] } }), "input", /'pixels'/],
    [() => trainer.step({ pixels: batch.pixels }), "input", /labels/],
  ];
  for (const [mistake, kind, message] of mistakes) assert.throws(mistake, { name: "WhaamError", kind, message });
  assert.deepEqual(trainer.evaluate(batch), before);
  trainer.free();
  assert.throws(() => trainer.step(batch), /freed/);
});

test("a callback can stop fit, or throw", () => {
  const trainer = new whaam.Trainer(model, { loss });
  const steps = [];
  const callback = ({ step }) => steps.push(step) < 2;
  assert.throws(() => trainer.fit(batch, { batchSize: 4, callback }), { kind: "interrupted" });
  assert.deepEqual(steps, [1, 2]);
  assert.throws(() => trainer.fit(batch, { callback: () => trainer.free() }), /during fit/);
  assert.ok(trainer.step(batch).loss > 0);
});
