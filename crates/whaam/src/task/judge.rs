//! How a task measures a model in its own way, and what it shows of that in the report.
//!
//! Every rank sees all targets of every batch, with what all ranks computed for it. So a judge gives the
//! same result on each, and needs no knowledge of them.

use whaam_ir::{Tensor, error};

use crate::data::examples::Examples;
use crate::task::scores::Confusion;
use crate::tensor::NamedTensor;
use crate::{Result, Scores, Trainer};

/// One evaluation that is about to start.
pub(crate) struct Trial<'a> {
    pub trainer: &'a Trainer,
    pub examples: &'a Examples,
    /// Whether [`Evaluation::sections`] will be shown.
    pub is_for_report: bool,
}

/// Adds up a task's metrics over the batches of one evaluation.
pub(crate) trait Judge {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()>;

    /// The result, whose scores start with the mean `loss`.
    fn finish(self: Box<Self>, loss: f64) -> Result<Evaluation>;
}

/// A batch on which the loss has just been computed.
pub(crate) struct JudgedBatch<'a> {
    /// The rows of the examples' arrays that it holds.
    pub rows: &'a [usize],
    /// Its inputs, and the targets that the loss takes. Other ranks' rows of the inputs may be blank.
    pub tensors: &'a [NamedTensor],
    /// See [`whaam_train::LossTerms::judged`].
    pub judged: &'a [Tensor],
}

impl JudgedBatch<'_> {
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let found = self.tensors.iter().find(|named| named.name == name);
        found.map(|named| &named.tensor).ok_or_else(|| error!(Internal, "a batch lacks '{name}'"))
    }
}

/// How a model did on a whole data set.
pub(crate) struct Evaluation {
    pub scores: Scores,
    /// It is set if the predictions are classes.
    pub confusion: Option<Confusion>,
    /// A few answers, for the same rows each time. The report shows them before and after training.
    pub samples: Vec<Sample>,
    pub sections: Vec<Section>,
}

impl Evaluation {
    pub fn new(scores: Scores) -> Self {
        Self { scores, confusion: None, samples: Vec::new(), sections: Vec::new() }
    }
}

/// The text that a model gave for one example.
pub(crate) struct Sample {
    pub row: usize,
    pub input: String,
    pub expected: String,
    pub found: String,
}

/// A table in the report.
pub(crate) struct Section {
    pub title: String,
    /// A sentence that says how to read it, or nothing.
    pub note: String,
    pub columns: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

pub(crate) enum Cell {
    Text(String),
    /// A picture, as the bytes of a PNG file.
    Png(Vec<u8>),
}
