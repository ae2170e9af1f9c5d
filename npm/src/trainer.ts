// Training a model.

import { WhaamError } from "./errors.js";
import { type Bytes, Model, type ModelLike, byteArguments, madeFrom } from "./model.js";
import { Call, Handle } from "./native.js";
import { type LoRA, type Loss, type Optimizer, type Schedule, snakeCased } from "./options.js";
import { type SessionOptions, computed } from "./session.js";
import { type Tensors, takeTensors, tensorArguments } from "./tensors.js";

// The values of `whaam_state`.
const CHECKPOINT = 0;
const ADAPTER = 1;

export interface TrainerOptions extends SessionOptions {
  /** A loss, or the name of a tensor to sum. */
  loss: Loss | string;
  /** AdamW by default. */
  optimizer?: Optimizer;
  schedule?: Schedule;
  /** Globs on the names of the parameters that train. */
  train?: string | string[];
  /** Globs on those that do not, which win. */
  freeze?: string | string[];
  lora?: LoRA;
  repair?: "proven" | "all" | "none";
  batchNorm?: "file" | "update" | "freeze";
  /** Every so many steps update as one large batch would. */
  accumulate?: number;
  /** The largest joint norm of the gradients. */
  clipNorm?: number;
  /** Whether to keep only each block's input for the backward pass. */
  recompute?: boolean;
}

/** Where `fit` stands after a step. */
export interface Progress {
  epoch: number;
  step: number;
  totalSteps: number;
  loss: number;
}

export interface FitOptions {
  epochs?: number;
  batchSize?: number;
  shuffle?: boolean;
  /** Is called after each step. If it returns false, `fit` throws an error of the kind "interrupted". */
  callback?: (progress: Progress) => boolean | void;
}

/** A model that is compiled for training, with its current weights and its optimiser's state. */
export class Trainer {
  readonly #handle: Handle;
  #runningFits = 0;

  constructor(model: ModelLike, options: TrainerOptions) {
    this.#handle = new Handle("trainer", madeFrom("whaam_trainer_new", model, snakeCased(options ?? {})));
  }

  /** Learns from the model's inputs and the labels. A failure changes nothing. */
  step(batch: Tensors): { loss: number } {
    return { loss: Call.with((call) => call.numberFrom("whaam_trainer_step", ...this.#arguments(call, batch))) };
  }

  /** Learns from all examples in `data`, in batches, and returns each epoch's mean loss. */
  fit(data: Tensors, { callback, ...options }: FitOptions = {}): { epoch: number; loss: number }[] {
    const onEvent = ({ event, epoch, step, total_steps, loss }: Record<string, unknown>) =>
      event !== "step" || callback?.({ epoch, step, totalSteps: total_steps, loss } as Progress) !== false;
    this.#runningFits++;
    try {
      return Call.with((call) => {
        const settings = [call.json(snakeCased(options)), call.callback(onEvent), 0];
        return call.jsonFrom("whaam_trainer_fit", ...this.#arguments(call, data), ...settings);
      });
    } finally {
      this.#runningFits--;
    }
  }

  /** The `loss` on a batch and, for a classifier, its `accuracy`. */
  evaluate(batch: Tensors): Record<string, number> {
    return Call.with((call) => call.jsonFrom("whaam_trainer_evaluate", ...this.#arguments(call, batch)));
  }

  /** The model's outputs with the current weights. */
  run(inputs: Tensors): Tensors {
    return computed("whaam_trainer_run", this.#handle, inputs);
  }

  /** The gradient of each weight that trains. Nothing changes. */
  gradients(batch: Tensors): Tensors {
    return computed("whaam_trainer_gradients", this.#handle, batch);
  }

  /** The weights that train, and with `buffers` the running statistics too. */
  weights(options: { buffers?: boolean } = {}): Tensors {
    return Call.with((call) =>
      takeTensors(call.pointerFrom("whaam_trainer_weights", this.#handle.address, call.json(options))),
    );
  }

  setWeights(weights: Tensors): void {
    Call.with((call) => call.run("whaam_trainer_set_weights", ...this.#arguments(call, weights)));
  }

  /** The learning rate. */
  get lr(): number {
    return Call.with((call) => call.numberFrom("whaam_trainer_lr", this.#handle.address));
  }

  set lr(lr: number) {
    Call.with((call) => call.run("whaam_trainer_set_lr", this.#handle.address, Number(lr)));
  }

  /** The plain model with the current weights. */
  toModel(): Model {
    return new Model(Call.with((call) => call.pointerFrom("whaam_trainer_to_model", this.#handle.address)));
  }

  /** The contents of that model's ONNX file. */
  export(): Uint8Array<ArrayBuffer> {
    const model = this.toModel();
    try {
      return model.toBytes();
    } finally {
      model.free();
    }
  }

  /** All that is needed to go on training. Python and the command read the same file. */
  saveCheckpoint(): Uint8Array<ArrayBuffer> {
    return this.#save(CHECKPOINT);
  }

  loadCheckpoint(bytes: Bytes): void {
    this.#load(CHECKPOINT, bytes);
  }

  /** The LoRA adapters alone. */
  saveAdapter(): Uint8Array<ArrayBuffer> {
    return this.#save(ADAPTER);
  }

  loadAdapter(bytes: Bytes): void {
    this.#load(ADAPTER, bytes);
  }

  /** Gives back its memory now. Otherwise that happens some time after it has become unreachable. */
  free(): void {
    if (this.#runningFits > 0) {
      throw new WhaamError("options", "a trainer cannot be freed during fit");
    }
    this.#handle.free();
  }

  #arguments(call: Call, tensors: Tensors): number[] {
    return [this.#handle.address, ...tensorArguments(call, tensors)];
  }

  #save(state: number): Uint8Array<ArrayBuffer> {
    return Call.with((call) => call.bytesFrom("whaam_trainer_state_to_bytes", this.#handle.address, state));
  }

  #load(state: number, bytes: Bytes): void {
    Call.with((call) =>
      call.run("whaam_trainer_restore_state_from_bytes", this.#handle.address, state, ...byteArguments(call, bytes)),
    );
  }
}
