// The package's public names.

export { type ErrorKind, WhaamError } from "./errors.js";
export { type Bytes, Model, type ModelLike, type Parameter, type TensorInfo, grad, load } from "./model.js";
export {
  Adadelta,
  Adagrad,
  Adam,
  AdamW,
  Adamax,
  BinaryCrossEntropy,
  CTC,
  CrossEntropy,
  Huber,
  KLDivergence,
  L1,
  Lamb,
  LoRA,
  type Loss,
  MSE,
  NextToken,
  type Optimizer,
  RMSprop,
  SGD,
  type Schedule,
  schedule,
} from "./options.js";
export { Session, type SessionOptions } from "./session.js";
export type { Elements, Tensor, Tensors } from "./tensors.js";
export { type FitOptions, type Progress, Trainer, type TrainerOptions } from "./trainer.js";
