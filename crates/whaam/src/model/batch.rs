//! Lifts a model's fixed batch size for the length of a job. What is exported keeps its own shapes.

use whaam_edit::FixedBatch;
use whaam_ir::bail;
use whaam_onnx::{Document, ImportSettings};

use crate::model::TYPICAL;
use crate::{CustomOp, JobOptions, Model, Options, Result};

impl Model {
    /// The one size of batch that it takes, if it has one. Inputs that `options` fix do not count.
    pub(crate) fn fixed_batch(&self, options: &Options) -> Option<FixedBatch> {
        let settings: Vec<_> = options.fixed.iter().map(|input| input.name.as_str()).collect();
        FixedBatch::of(&self.document, &settings)
    }

    /// This model for any size of batch. It fails unless the graph shows that examples do not mix.
    pub(crate) fn with_open_batch(&self, options: &Options) -> Result<Self> {
        let Some(fixed) = self.fixed_batch(options) else { return Ok(self.clone()) };
        let ops: Vec<_> = options.ops.iter().map(CustomOp::inner).collect();
        let settings = ImportSettings { ops: &ops, ..TYPICAL };
        let import = |document: &Document| {
            whaam_onnx::import(document, &self.table, &document.graph().output_names(), &settings)
        };
        Ok(Self { document: fixed.lift(&self.document, &import)?, ..self.clone() })
    }
}

/// Whether a job lifts the fixed batch of `model`. It does if the user names another size, or else
/// if it can and that `is_default`.
pub(crate) fn lifts_batch(model: &Model, job: &JobOptions, is_default: bool) -> Result<bool> {
    let Some(FixedBatch { size, inputs }) = model.fixed_batch(&job.options) else {
        return Ok(false);
    };
    let asked = job.batch_size.filter(|&asked| asked != size);
    if asked.is_none() && !is_default {
        return Ok(false);
    }
    let input = &inputs[0];
    match (model.with_open_batch(&job.options), asked) {
        (Ok(_), _) => {
            job.listener.note(format_args!(
                "The model's fixed batch of {size} is lifted for this job, since its examples do not mix"
            ));
            Ok(true)
        }
        (Err(why), Some(asked)) => {
            bail!(
                Options,
                "input '{input}' takes only batches of {size}, not {asked}, and that cannot be lifted: {why}"
            )
        }
        (Err(why), None) => {
            job.listener
                .note(format_args!("The model's fixed batch of {size} cannot be lifted: {why}"));
            Ok(false)
        }
    }
}
