// Runs the case that is described on the standard input, and prints its results or its error.

import { readFileSync } from "node:fs";
import { Session, WhaamError, grad } from "whaam";

const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  float16: Uint16Array,
  int64: BigInt64Array,
  int32: Int32Array,
  int16: Int16Array,
  int8: Int8Array,
  uint64: BigUint64Array,
  uint32: Uint32Array,
  uint16: Uint16Array,
};

function converted(tensors, convert) {
  const withData = (tensor) => (tensor.dtype === "string" ? tensor : { ...tensor, data: convert(tensor) });
  return Object.fromEntries(Object.entries(tensors).map(([name, tensor]) => [name, withData(tensor)]));
}

const fromHex = ({ data, dtype }) =>
  new (ARRAYS[dtype] ?? Uint8Array)(Uint8Array.from(Buffer.from(data, "hex")).buffer);
const toHex = ({ data }) => Buffer.from(data.buffer).toString("hex");

const job = JSON.parse(readFileSync(0));
try {
  const file = readFileSync(job.path);
  const inputs = converted(job.inputs, fromHex);
  const results = [];
  for (const model of job.grad ? [file, grad(file, job.grad)] : [file]) {
    for (const passes of [true, false]) {
      const session = new Session(model, { passes });
      results.push(converted(session.run(inputs), toHex), converted(session.run(inputs), toHex));
    }
  }
  console.log(JSON.stringify(results));
} catch (error) {
  if (!(error instanceof WhaamError)) throw error;
  console.log(JSON.stringify({ kind: error.kind, message: error.message }));
}
