// Running a model.

import { type ModelLike, madeFrom } from "./model.js";
import { Call, Handle } from "./native.js";
import { snakeCased } from "./options.js";
import { type Tensors, takeTensors, tensorArguments } from "./tensors.js";

export interface SessionOptions {
  /** The tensors to give, which may be inner ones. */
  outputs?: string[];
  /** Whether the compiler's optional passes run: all or none, or by name. */
  passes?: boolean | Record<string, boolean>;
  /** The most bytes for weights and workspace, or a size such as "200MB". */
  memoryLimit?: number | string;
  seed?: number;
}

/**
 * Calls a function that takes tensors and gives others.
 * @internal
 */
export function computed(name: string, handle: Handle, inputs: Tensors): Tensors {
  return Call.with((call) => takeTensors(call.pointerFrom(name, handle.address, ...tensorArguments(call, inputs))));
}

/** A model that is compiled to run. */
export class Session {
  readonly #handle: Handle;

  constructor(model: ModelLike, options: SessionOptions = {}) {
    this.#handle = new Handle("session", madeFrom("whaam_session_new", model, snakeCased(options)));
  }

  /** Computes the outputs. Open axes may differ from call to call. */
  run(inputs: Tensors): Tensors {
    return computed("whaam_session_run", this.#handle, inputs);
  }

  /** Gives back its memory now. Otherwise that happens some time after it has become unreachable. */
  free(): void {
    this.#handle.free();
  }
}
