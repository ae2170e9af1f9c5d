//! Predicts the embedding of each text.

use whaam_data::Table;
use whaam_ir::{DType, Tensor};

use crate::data::source::Source;
use crate::task::answer::{Answer, Answerer};
use crate::task::embedding::Embedding;
use crate::task::embedding::pooling::Pooling;
use crate::task::job::predict::run::ModelRun;
use crate::tensor::NamedTensor;
use crate::{Head, JobOptions, Model, Result};

pub(super) struct Embedder {
    /// Its only output is the pooled vectors.
    run: ModelRun,
    normalizes: bool,
}

impl Embedder {
    pub fn new(model: &Model, source: Source<'_>, job: &JobOptions) -> Result<Self> {
        let pooling = Pooling::find(model, source.data(), job)?;
        let head = Head::new(&pooling.output).pool(pooling.pool()?.unwrap_or_default());
        let run = ModelRun::new(model.with_head(&head)?, &Embedding, source, job)?;
        Ok(Self { run, normalizes: pooling.normalizes })
    }
}

impl Answerer for Embedder {
    fn table(&self) -> Option<&Table> {
        self.run.examples.table.as_deref()
    }

    fn answer(&self, _: bool, emit: &mut dyn FnMut(Answer) -> Result<()>) -> Result<()> {
        self.run.for_each_batch(&mut |_, outputs| {
            let embeddings = &outputs[0].tensor;
            let width = embeddings.shape()[1];
            for embedding in embeddings.floats().chunks(width.max(1)) {
                let norm = embedding.iter().map(|value| value * value).sum::<f64>().sqrt();
                let divisor = if self.normalizes && norm > 0.0 { norm } else { 1.0 };
                let values = embedding.iter().map(|value| value / divisor);
                let tensor = Tensor::from_floats(DType::F32, &[width], values)?;
                emit(Answer { values: vec![NamedTensor::new("embedding", tensor)], file: None })?;
            }
            Ok(())
        })
    }
}
