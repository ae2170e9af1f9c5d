//! How a task gives predictions that are no row of the model's outputs, such as texts, tags or boxes.

use std::path::PathBuf;

use whaam_data::Table;

use crate::Result;
use crate::tensor::NamedTensor;

/// A model with the data that it is to answer.
pub(crate) trait Answerer: Send + Sync {
    /// The table whose rows are answered one by one, if there is one. Its cells go before the answers.
    fn table(&self) -> Option<&Table>;

    /// Gives each example's answer to `emit`, in order, as soon as it is known.
    fn answer(&self, wants_files: bool, emit: &mut dyn FnMut(Answer) -> Result<()>) -> Result<()>;
}

/// What a task predicts for one example.
pub(crate) struct Answer {
    /// They have the same names for all examples, and may differ in shape.
    pub values: Vec<NamedTensor>,
    pub file: Option<AnswerFile>,
}

/// An answer as a file, such as a mask.
pub(crate) struct AnswerFile {
    /// Its path within the folder that the user names.
    pub name: PathBuf,
    pub bytes: Vec<u8>,
}
