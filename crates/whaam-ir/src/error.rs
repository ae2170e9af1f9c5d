//! The one error type of all inner crates, which the crate `whaam` also hands to its users.
//!
//! An error is a kind, for programs to act on, and a message for people. The message grows as the
//! error travels outwards, until it reads like `model.onnx: node 'fc' (Gemm): cannot multiply ...`.

use std::fmt;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A file could not be read or written.
    Io,
    /// The model is not valid ONNX.
    Model,
    /// The model is valid, but uses something that whaam lacks.
    Unsupported,
    /// An input is missing, or has the wrong shape, type or values.
    Input,
    /// A data file is malformed or does not fit the model.
    Data,
    /// An option has a value that cannot be used.
    Options,
    /// The loss or the weights stopped being finite.
    Diverged,
    /// The memory that the job needs is not available.
    Memory,
    /// A function of a custom op failed.
    CustomOp,
    /// The user stopped the run.
    Interrupted,
    /// A bug in whaam.
    Internal,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    awaits_inputs: bool,
}

/// A result that fails with [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// An error with this message, as a callback returns to end a job.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string(), awaits_inputs: false }
    }

    /// Says where the failure happened: in which file, node or input.
    #[doc(hidden)]
    pub fn within(self, place: impl fmt::Display) -> Self {
        Self { message: format!("{place}: {}", self.message), ..self }
    }

    /// Marks a model that can be compiled only once its inputs have been seen.
    #[doc(hidden)]
    pub fn awaiting_inputs(self) -> Self {
        Self { awaits_inputs: true, ..self }
    }

    /// Whether it is worth importing the model again with real inputs in hand.
    #[doc(hidden)]
    pub fn awaits_inputs(&self) -> bool {
        self.awaits_inputs
    }

    /// Turns a model's error into an input's. The type rules always blame the model, but a clash
    /// of shapes that shows only once the inputs' sizes are known is the fault of those inputs.
    #[doc(hidden)]
    pub fn blaming_inputs(self) -> Self {
        if self.kind == ErrorKind::Model { self.with_kind(ErrorKind::Input) } else { self }
    }

    /// The same message under another kind.
    #[doc(hidden)]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Makes an [`Error`] from the name of an [`ErrorKind`] and format arguments.
#[macro_export]
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns early with an [`error!`].
#[macro_export]
macro_rules! bail {
    ($($error:tt)+) => { return Err($crate::error!($($error)+).into()) };
}

/// Returns early with an [`error!`] unless the condition holds.
#[macro_export]
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        // The name keeps lints about negated comparisons of floats away from the caller.
        let holds: bool = $condition;
        if !holds {
            $crate::bail!($($error)+);
        }
    }};
}
