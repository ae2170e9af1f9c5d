//! Generation for the tasks, whose examples are already tensors for an encoder.

use fastrand::Rng;
use whaam_ir::{bail, error};

use super::config::Opening;
use super::decoding::Sequence;
use super::encoder::Encoder;
use super::reply::Usage;
use super::{Generator, Run};
use crate::tensor::NamedTensor;
use crate::{Decoding, Reply, Result};

impl Generator {
    /// The greedy reply to each row of `inputs`. Without `languages`, a model that has some detects
    /// each row's.
    pub(crate) fn replies_to(
        &self,
        inputs: &[NamedTensor],
        languages: Option<Vec<u32>>,
        max_tokens: usize,
    ) -> Result<Vec<Reply>> {
        let opening = self.opening()?;
        let rules = self.rules(&Decoding::new().max_tokens(max_tokens))?;
        let run = self.run_encoder(inputs)?;
        let languages = match languages {
            None if opening.lacks_language() => self.detect(&run)?,
            given => given.unwrap_or_default(),
        };

        let mut batch = Vec::new();
        for row in 0..run.batch_size {
            let tokens = opening.tokens(languages.get(row).copied());
            batch.push(Sequence::new(tokens, false, &rules, Rng::with_seed(0)));
        }
        let mut usage = Usage::default();
        self.run_to_end(&run, &mut batch, &rules, &mut usage)?;
        Ok(batch.into_iter().map(|sequence| Reply::new(sequence, usage)).collect())
    }

    /// Whether each input of a batch gets the reply that it would get alone.
    pub(crate) fn takes_batches(&self) -> bool {
        self.0.encoder.as_ref().is_none_or(Encoder::ignores_padding)
    }

    /// The token of the likeliest language of each row of `inputs`.
    #[cfg(feature = "audio")]
    pub(crate) fn languages_of(&self, inputs: &[NamedTensor]) -> Result<Vec<u32>> {
        self.detect(&self.run_encoder(inputs)?)
    }

    fn detect(&self, run: &Run) -> Result<Vec<u32>> {
        let opening = self.opening()?;
        let logits = self.next_logits(run, &vec![vec![opening.start]; run.batch_size])?;
        let rows = logits.as_slice()?.chunks(self.0.stepper.vocabulary);
        Ok(rows.filter_map(|row| opening.languages.likeliest(row)).collect())
    }

    fn run_encoder(&self, inputs: &[NamedTensor]) -> Result<Run> {
        let Some(encoder) = &self.0.encoder else { bail!(Internal, "the model has no encoder") };
        let batch_size = inputs.first().map_or(0, |input| input.tensor.shape()[0]);
        Ok(Run { id: self.new_run_id(), batch_size, encodings: encoder.run(inputs)? })
    }

    fn opening(&self) -> Result<&Opening> {
        self.0.opening.as_deref().ok_or_else(|| error!(Internal, "the model has no encoder"))
    }
}
