// Models: reading and writing them, and making one from another.

import { WhaamError } from "./errors.js";
import { Call, Handle } from "./native.js";
import type { Loss } from "./options.js";

/** The contents of a file. */
export type Bytes = Uint8Array | ArrayBuffer;

/** A model, or the contents of an ONNX file that has its weights inside. */
export type ModelLike = Model | Bytes;

/** An input or an output. An axis is a length, a name, or null. */
export interface TensorInfo {
  name: string;
  dtype: string | null;
  shape: (number | string | null)[] | null;
}

/** A stored tensor. `origin` is its name in the source model, and `reason` why it trains or not. */
export interface Parameter {
  name: string;
  origin: string | null;
  dtype: string;
  shape: number[];
  trainable: boolean;
  reason: string;
}

interface Description {
  inputs: TensorInfo[];
  outputs: TensorInfo[];
  parameters: Parameter[];
  classes: string[] | null;
}

/** An ONNX model in memory. `load` makes one. */
export class Model {
  /** @internal */
  readonly handle: Handle;

  /** @internal */
  constructor(address: number) {
    this.handle = new Handle("model", address);
  }

  /** The inputs that a run needs. */
  get inputs(): TensorInfo[] {
    return this.#describe().inputs;
  }

  get outputs(): TensorInfo[] {
    return this.#describe().outputs;
  }

  get parameters(): Parameter[] {
    return this.#describe().parameters;
  }

  /** The names of the classes in the order of the output, if it has named ones. */
  get classes(): string[] | null {
    return this.#describe().classes;
  }

  /** This model with a new linear layer on `tensor`, which by default replaces the last one. */
  withHead(tensor = "auto", options: { classes?: number | string[]; pool?: string; mask?: string } = {}): Model {
    return derived("whaam_model_with_head", this, { ...options, tensor });
  }

  /** The contents of its ONNX file. */
  toBytes(): Uint8Array<ArrayBuffer> {
    return Call.with((call) => call.bytesFrom("whaam_model_to_bytes", this.handle.address));
  }

  /** Gives back its memory now. Otherwise that happens some time after it has become unreachable. */
  free(): void {
    this.handle.free();
  }

  #describe(): Description {
    return Call.with((call) => call.jsonFrom("whaam_model_describe", this.handle.address));
  }
}

/**
 * The two arguments that stand for a file's contents: an address and a size.
 * @internal
 */
export function byteArguments(call: Call, bytes: Bytes): number[] {
  const view = bytes instanceof ArrayBuffer ? new Uint8Array(bytes) : bytes;
  if (!ArrayBuffer.isView(view)) {
    throw new WhaamError("options", `expected a file's contents as a Uint8Array or an ArrayBuffer, found ${bytes}`);
  }
  return [call.bytes(view), view.byteLength];
}

/**
 * Calls a function that takes a model and options, and gives a handle.
 * @internal
 */
export function madeFrom(name: string, model: ModelLike, options: object): number {
  const loaded = load(model);
  try {
    return Call.with((call) => call.pointerFrom(name, loaded.handle.address, call.json(options)));
  } finally {
    if (loaded !== model) {
      loaded.free();
    }
  }
}

function derived(name: string, model: ModelLike, options: object): Model {
  return new Model(madeFrom(name, model, options));
}

/** Reads a model. */
export function load(model: ModelLike): Model {
  if (model instanceof Model) {
    return model;
  }
  return new Model(Call.with((call) => call.pointerFrom("whaam_model_from_bytes", ...byteArguments(call, model))));
}

/**
 * `model` with an output `grad/x` for each tensor `x` in `wrt`. That is the gradient of a loss, or of a
 * named tensor's sum. With `cotangent`, a new input of that name weights it.
 */
export function grad(model: ModelLike, options: { of: Loss | string; wrt: string[]; cotangent?: string }): Model {
  return derived("whaam_model_grad", model, options);
}
