// Loads the WebAssembly module, which is the C library, and makes calls into it.

import { WhaamError, kindOf } from "./errors.js";

/** The size of a pointer, and of a `size_t`. */
export const WORD = 4;

type Listener = (event: Record<string, unknown>) => boolean;
type Exports = Record<string, (...args: number[]) => number>;

/** Is given the events of the call that is under way, and says whether to go on. */
let listener: Listener | undefined;
/** A panic leaves the module's memory in an unknown state, so nothing is called after one. */
let fatalError: WhaamError | undefined;

async function readModule(): Promise<BufferSource> {
  const url = new URL("./whaam.wasm", import.meta.url);
  if (url.protocol === "file:") {
    // An import of Node's module would stop a browser's bundler.
    const files = Reflect.get(globalThis, "process").getBuiltinModule("node:fs/promises");
    return files.readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) {
    throw new WhaamError("io", `cannot load ${url}: the status is ${response.status}`);
  }
  return response.arrayBuffer();
}

const host = {
  on_event: (event: number) => (listener?.(JSON.parse(textAt(event))) === false ? 1 : 0),
  on_panic(message: number, size: number) {
    const text = new TextDecoder().decode(bytesAt(message, size));
    fatalError = new WhaamError("internal", `a bug in whaam: ${text}`);
  },
};
const { instance } = await WebAssembly.instantiate(await readModule(), { host });
const memory = instance.exports.memory as WebAssembly.Memory;

/** Calls a function of the module, whose result is a status or an address. */
export function invoke(name: string, ...args: number[]): number {
  if (fatalError) {
    throw fatalError;
  }
  try {
    return (instance.exports as Exports)[name](...args) >>> 0;
  } catch (trap) {
    fatalError ??= new WhaamError("internal", `whaam has stopped, and may be out of memory: ${trap}`);
    throw fatalError;
  }
}

invoke("whaam_report_panics");

/** A view of the module's memory. Any call may make it stale, since the memory can grow. */
export function bytesAt(address: number, size: number): Uint8Array<ArrayBuffer> {
  return new Uint8Array(memory.buffer, address >>> 0, size);
}

export function wordsAt(address: number, count: number): number[] {
  return [...new Uint32Array(memory.buffer, address, count)];
}

export function textAt(address: number): string {
  const rest = new Uint8Array(memory.buffer, address >>> 0);
  return new TextDecoder().decode(rest.subarray(0, rest.indexOf(0)));
}

/** The arguments of one call, which it copies into the module's memory. */
export class Call {
  #allocations: number[] = [];
  #listener?: Listener;
  #thrown?: { error: unknown };

  /** Gives `work` a call, and frees its arguments afterwards. */
  static with<T>(work: (call: Call) => T): T {
    const call = new Call();
    try {
      return work(call);
    } finally {
      for (const allocation of call.#allocations) {
        invoke("whaam_release", allocation);
      }
    }
  }

  /** The address of `size` bytes. */
  space(size: number): number {
    const allocation = size < 2 ** 31 ? invoke("whaam_allocate", size) : 0;
    if (allocation === 0) {
      throw new WhaamError("memory", `cannot allocate ${size} bytes of memory`);
    }
    this.#allocations.push(allocation);
    return wordsAt(allocation, 1)[0];
  }

  bytes(view: ArrayBufferView): number {
    const address = this.space(view.byteLength);
    bytesAt(address, view.byteLength).set(new Uint8Array(view.buffer, view.byteOffset, view.byteLength));
    return address;
  }

  text(text: string): number {
    return this.bytes(new TextEncoder().encode(`${text}\0`));
  }

  json(options: object): number {
    // JSON would make a null of NaN, and that stands for the default.
    const refuseNonFinite = (key: string, value: unknown) => {
      if (typeof value === "number" && !Number.isFinite(value)) {
        throw new WhaamError("options", `${key} cannot be ${value}`);
      }
      return value;
    };
    return this.text(JSON.stringify(options, refuseNonFinite));
  }

  /** A `whaam_callback` that calls `onEvent`. What that throws must not unwind through the module. */
  callback(onEvent: Listener): number {
    this.#listener = (event) => {
      try {
        return onEvent(event);
      } catch (error) {
        this.#thrown = { error };
        return false;
      }
    };
    return invoke("whaam_host_callback");
  }

  /** Calls a function that returns a status. */
  run(name: string, ...args: number[]): void {
    const outerListener = listener;
    listener = this.#listener;
    const status = invoke(name, ...args);
    listener = outerListener;

    for (const warning of JSON.parse(textAt(invoke("whaam_last_warnings")))) {
      console.warn(`whaam: ${warning}`);
    }
    if (this.#thrown) {
      throw this.#thrown.error;
    }
    if (status !== 0) {
      throw new WhaamError(kindOf(status), textAt(invoke("whaam_last_error")));
    }
  }

  /** Calls a function whose last argument gets a pointer, and returns that. */
  pointerFrom(name: string, ...args: number[]): number {
    const result = this.space(WORD);
    this.run(name, ...args, result);
    return wordsAt(result, 1)[0];
  }

  /** Likewise for a number. */
  numberFrom(name: string, ...args: number[]): number {
    const result = this.space(Float64Array.BYTES_PER_ELEMENT);
    this.run(name, ...args, result);
    return new DataView(memory.buffer).getFloat64(result, true);
  }

  /** Likewise for a `whaam_bytes`. */
  bytesFrom(name: string, ...args: number[]): Uint8Array<ArrayBuffer> {
    const result = this.pointerFrom(name, ...args);
    const [data, size] = wordsAt(result, 2);
    const copy = bytesAt(data, size).slice();
    invoke("whaam_bytes_free", result);
    return copy;
  }

  jsonFrom<T>(name: string, ...args: number[]): T {
    return JSON.parse(new TextDecoder().decode(this.bytesFrom(name, ...args)));
  }
}

const unreachableHandles = new FinalizationRegistry<() => void>((free) => {
  if (!fatalError) {
    free();
  }
});

/** A model, a session or a trainer in the module's memory. */
export class Handle {
  readonly #kind: string;
  #address: number;

  constructor(kind: string, address: number) {
    this.#kind = kind;
    this.#address = address;
    unreachableHandles.register(this, () => invoke(`whaam_${kind}_free`, address), this);
  }

  get address(): number {
    if (this.#address === 0) {
      throw new WhaamError("options", `the ${this.#kind} has been freed`);
    }
    return this.#address;
  }

  free(): void {
    unreachableHandles.unregister(this);
    invoke(`whaam_${this.#kind}_free`, this.#address);
    this.#address = 0;
  }
}
