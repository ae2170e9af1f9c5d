// Losses, optimisers, schedules and adapters. They only hold arguments, which a trainer checks.

/**
 * `options` with the keys of the C interface, which are Python's.
 * @internal
 */
export function snakeCased(options: object): Record<string, unknown> {
  const snakeCase = (key: string) => key.replace(/[A-Z]/g, (capital) => `_${capital.toLowerCase()}`);
  return Object.fromEntries(Object.entries(options).map(([key, value]) => [snakeCase(key), value]));
}

/** An object that becomes JSON for the C interface. */
abstract class Arguments {
  readonly #json: object;

  constructor(options: object) {
    this.#json = snakeCased(options);
  }

  /** @internal */
  toJSON(): object {
    return this.#json;
  }
}

export interface LossOptions {
  /** The name of the labels in a batch. It is "labels" by default. */
  labels?: string;
}

/** What compares an output of the model with labels. */
export abstract class Loss extends Arguments {}

/** The mean negative log-probability of class numbers. It looks through a final Softmax. */
export class CrossEntropy extends Loss {
  constructor(output: string, options?: LossOptions & { axis?: number; weight?: number[]; labelSmoothing?: number }) {
    super({ ...options, type: "CrossEntropy", output });
  }
}

/** The mean cross-entropy of each logit against a probability. It looks through a final Sigmoid. */
export class BinaryCrossEntropy extends Loss {
  constructor(output: string, options?: LossOptions) {
    super({ ...options, type: "BinaryCrossEntropy", output });
  }
}

/** The mean squared error. */
export class MSE extends Loss {
  constructor(output: string, options?: LossOptions) {
    super({ ...options, type: "MSE", output });
  }
}

/** The mean absolute error. */
export class L1 extends Loss {
  constructor(output: string, options?: LossOptions) {
    super({ ...options, type: "L1", output });
  }
}

/** Half the squared error up to `delta`, and a straight line beyond. */
export class Huber extends Loss {
  constructor(output: string, options?: LossOptions & { delta?: number }) {
    super({ ...options, type: "Huber", output });
  }
}

/** The divergence from a teacher's logits, which are the labels. */
export class KLDivergence extends Loss {
  constructor(output: string, options?: LossOptions & { temperature?: number }) {
    super({ ...options, type: "KLDivergence", output });
  }
}

/** The cross-entropy of each position against the next token. */
export class NextToken extends Loss {
  constructor(output: string, options?: LossOptions) {
    super({ ...options, type: "NextToken", output });
  }
}

/** Connectionist temporal classification. Rows of labels are padded with -100. */
export class CTC extends Loss {
  constructor(output: string, options?: LossOptions & { blank?: number; lengths?: string }) {
    super({ ...options, type: "CTC", output });
  }
}

type Arguable<T> = T & { lr?: number; weightDecay?: number };

/** `groups` gives other arguments to the parameters that match a glob. The first match wins. */
export type OptimizerOptions<T> = Arguable<T> & { groups?: Record<string, Arguable<T>> };

interface Moments {
  betas?: [number, number];
  eps?: number;
}

/** What changes the weights. Arguments, defaults and formulas are PyTorch's. */
export abstract class Optimizer extends Arguments {
  protected constructor(type: string, options: OptimizerOptions<object> = {}) {
    const groups = Object.entries(options.groups ?? {}).map(([glob, group]) => [glob, snakeCased(group)]);
    super({ ...options, type, groups: Object.fromEntries(groups) });
  }
}

export class SGD extends Optimizer {
  constructor(options?: OptimizerOptions<{ momentum?: number; dampening?: number; nesterov?: boolean }>) {
    super("SGD", options);
  }
}

export class Adam extends Optimizer {
  constructor(options?: OptimizerOptions<Moments & { amsgrad?: boolean }>) {
    super("Adam", options);
  }
}

export class AdamW extends Optimizer {
  constructor(options?: OptimizerOptions<Moments & { amsgrad?: boolean }>) {
    super("AdamW", options);
  }
}

export class Adamax extends Optimizer {
  constructor(options?: OptimizerOptions<Moments>) {
    super("Adamax", options);
  }
}

export class RMSprop extends Optimizer {
  constructor(options?: OptimizerOptions<{ alpha?: number; eps?: number; momentum?: number; centered?: boolean }>) {
    super("RMSprop", options);
  }
}

export class Adagrad extends Optimizer {
  constructor(options?: OptimizerOptions<{ lrDecay?: number; initialAccumulatorValue?: number; eps?: number }>) {
    super("Adagrad", options);
  }
}

export class Adadelta extends Optimizer {
  constructor(options?: OptimizerOptions<{ rho?: number; eps?: number }>) {
    super("Adadelta", options);
  }
}

export class Lamb extends Optimizer {
  constructor(options?: OptimizerOptions<Moments>) {
    super("Lamb", options);
  }
}

/** Low-rank adapters, which train in place of the linear layers that `targets` matches. */
export class LoRA extends Arguments {
  constructor(options: { rank?: number; alpha?: number; targets?: string | string[] } = {}) {
    super(options);
  }
}

/** A factor on the learning rate. */
export class Schedule extends Arguments {}

/** Each schedule first rises over `warmup` updates. Without `steps`, it is as long as each `fit`. */
export const schedule = {
  /** Falls to 0 in a straight line. */
  linear(steps?: number, options?: { warmup?: number }): Schedule {
    return new Schedule({ ...options, type: "linear", steps });
  },
  /** Falls to 0 along half a cosine. */
  cosine(steps?: number, options?: { warmup?: number }): Schedule {
    return new Schedule({ ...options, type: "cosine", steps });
  },
  /** Is multiplied by `gamma` after each `every` updates. */
  step(every: number, options?: { gamma?: number; warmup?: number }): Schedule {
    return new Schedule({ ...options, type: "step", every });
  },
};
