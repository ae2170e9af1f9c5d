// Copies typed arrays to the C interface's tensors, and back.

import { WhaamError } from "./errors.js";
import { type Call, WORD, bytesAt, invoke, textAt, wordsAt } from "./native.js";

export type Elements =
  | Float32Array
  | Float64Array
  | BigInt64Array
  | BigUint64Array
  | Int32Array
  | Uint32Array
  | Int16Array
  | Uint16Array
  | Int8Array
  | Uint8Array
  | string[];

/** Row-major elements with their shape. */
export interface Tensor {
  data: Elements;
  shape: readonly number[];
  /**
   * NumPy's name of the type, which results always have. An input needs it only where `data` does not
   * show it: "bool" is a Uint8Array, and "float16" and "bfloat16" are the bits in a Uint16Array.
   */
  dtype?: string;
}

/** Tensors by name. */
export type Tensors = Record<string, Tensor>;

/** Where two types have one kind of array, that stands for the first. Any other type takes a byte. */
const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int8: Int8Array,
  uint8: Uint8Array,
  float16: Uint16Array,
  bfloat16: Uint16Array,
  complex64: Float32Array,
  complex128: Float64Array,
};
/** The fields of a `whaam_tensor`. */
const TENSOR_WORDS = 6;

function arrayOf(dtype: string): new (buffer: ArrayBuffer) => Elements {
  return ARRAYS[dtype as keyof typeof ARRAYS] ?? Uint8Array;
}

function isText(data: unknown): data is string[] {
  return Array.isArray(data) && data.every((item) => typeof item === "string");
}

function dtypeOf(name: string, { data, dtype }: Tensor): string {
  if (isText(data)) {
    return "string";
  }
  const candidates = dtype === undefined ? Object.keys(ARRAYS) : [dtype];
  const found = candidates.find((candidate) => data instanceof arrayOf(candidate));
  if (found === undefined) {
    const expected = dtype === undefined ? "a typed array or strings" : `a ${arrayOf(dtype).name}`;
    throw new WhaamError("input", `tensor '${name}': expected its data to be ${expected}`);
  }
  return found;
}

/** The fields of a `whaam_tensor`, in order. */
function write(call: Call, name: string, tensor: Tensor): number[] {
  const isLength = (length: number) => length === length >>> 0;
  if (!Array.isArray(tensor?.shape) || !tensor.shape.every(isLength)) {
    throw new WhaamError("input", `tensor '${name}': expected { data, shape }, with a list of lengths`);
  }
  const dtype = dtypeOf(name, tensor);
  const { data, shape } = tensor;
  const bytes = isText(data) ? new TextEncoder().encode(data.map((text) => `${text}\0`).join("")) : data;
  const lengths = call.bytes(Uint32Array.from(shape));
  return [call.text(name), call.text(dtype), lengths, shape.length, call.bytes(bytes), bytes.byteLength];
}

/**
 * The two arguments that stand for `tensors`: an address and a count.
 * @internal
 */
export function tensorArguments(call: Call, tensors: Tensors): number[] {
  const entries = Object.entries(tensors ?? {});
  const fields = entries.flatMap(([name, tensor]) => write(call, name, tensor));
  return [call.bytes(Uint32Array.from(fields)), entries.length];
}

/**
 * Copies a `whaam_tensors`, and frees it.
 * @internal
 */
export function takeTensors(address: number): Tensors {
  const [items, count] = wordsAt(address, 2);
  const entries: [string, Tensor][] = [];
  for (let index = 0; index < count; index++) {
    const [name, type, shape, rank, data, size] = wordsAt(items + index * TENSOR_WORDS * WORD, TENSOR_WORDS);
    const dtype = textAt(type);
    const bytes = bytesAt(data, size).slice();
    const elements = dtype === "string" ? stringsIn(bytes) : new (arrayOf(dtype))(bytes.buffer);
    entries.push([textAt(name), { data: elements, shape: wordsAt(shape, rank), dtype }]);
  }
  invoke("whaam_tensors_free", address);
  return Object.fromEntries(entries);
}

function stringsIn(bytes: Uint8Array): string[] {
  return new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes).split("\0").slice(0, -1);
}
