//! Predicts the tag of each word.

use whaam_data::text::WindowPlace;
use whaam_data::{BatchOptions, Table};
use whaam_ir::{IGNORED_LABEL, Tensor, bail, error};

use crate::data::labels::LABELS;
use crate::data::source::Source;
use crate::task::answer::{Answer, Answerer};
use crate::task::classes::argmax;
use crate::task::job::predict::run::ModelRun;
use crate::task::token_classification::head::ExistingHead;
use crate::task::token_classification::{TokenClassification, WINDOW_PLACES};
use crate::tensor::NamedTensor;
use crate::{JobOptions, Model, Result};

pub(super) struct Tagger {
    run: ModelRun,
    /// The output that scores the tags.
    output: String,
    tags: Vec<String>,
}

impl Tagger {
    pub fn new(model: &Model, source: Source<'_>, job: &JobOptions) -> Result<Self> {
        let Some(head) = ExistingHead::of(model, source.data(), job)? else {
            bail!(Model, "the model has no head for each token; whaam train adds one");
        };
        let run =
            ModelRun::new(model.clone(), &TokenClassification, source, job)?.with_least_padding();
        Ok(Self { run, tags: head.names_or_numbers(), output: head.output })
    }
}

impl Answerer for Tagger {
    fn table(&self) -> Option<&Table> {
        self.run.examples.table.as_deref()
    }

    fn answer(&self, _: bool, emit: &mut dyn FnMut(Answer) -> Result<()>) -> Result<()> {
        let word_starts = self.run.examples.target(LABELS)?;
        let places = self.run.examples.target(WINDOW_PLACES)?;
        let mut tags = Vec::new();
        let mut windows_done = 0;
        self.run.for_each_batch(&mut |rows, outputs| {
            let name = &self.output;
            let scores = outputs.iter().find(|output| output.name == *name);
            let scores = scores
                .ok_or_else(|| error!(Options, "'{name}' is no output of the model"))?
                .tensor
                .floats();
            for (&row, scores) in rows.iter().zip(scores.chunks(scores.len() / rows.len())) {
                let marks = word_starts.take(&[row], BatchOptions::default())?.integers();
                for (mark, scores) in marks.into_iter().zip(scores.chunks(self.tags.len())) {
                    if mark != IGNORED_LABEL.into() {
                        tags.push(self.tags[argmax(scores)].as_str());
                    }
                }

                windows_done += 1;
                if windows_done == WindowPlace::read(places, row)?.window_count {
                    let tensor = Tensor::from_texts(&[tags.len()], tags.drain(..))?;
                    emit(Answer { values: vec![NamedTensor::new("tags", tensor)], file: None })?;
                    windows_done = 0;
                }
            }
            Ok(())
        })
    }
}
