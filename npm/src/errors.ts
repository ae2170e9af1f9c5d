/** The kinds of failure, in the order of the C interface's statuses from 1 on. */
const KINDS = [
  "options",
  "model",
  "unsupported",
  "input",
  "data",
  "io",
  "memory",
  "diverged",
  "interrupted",
  "internal",
] as const;

export type ErrorKind = (typeof KINDS)[number];

/** What every failure throws. Unless its kind is "internal", all objects stay usable. */
export class WhaamError extends Error {
  override readonly name = "WhaamError";
  readonly kind: ErrorKind;

  /** @internal */
  constructor(kind: ErrorKind, message: string) {
    super(message);
    this.kind = kind;
  }
}

/** @internal */
export function kindOf(status: number): ErrorKind {
  return KINDS[status - 1] ?? "internal";
}
