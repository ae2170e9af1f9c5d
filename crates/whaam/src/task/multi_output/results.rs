//! The metrics and the predictions of each output, under that output's name.

use whaam_ir::{Program, Tensor};
use whaam_train::LabelKind;

use super::formula::JUDGED_EACH;
use super::plan::Plan;
use crate::task::classes::{ClassDecoder, Exclusivity};
use crate::task::figures::class_scores;
use crate::task::judge::{Evaluation, Judge, JudgedBatch};
use crate::task::scores::{LossSum, Tally};
use crate::task::{self, Decoder, Output};
use crate::tensor::NamedTensor;
use crate::{Model, Result, Scores};

pub(super) struct OutputsJudge {
    plan: Plan,
    /// One for each output.
    tallies: Vec<Tally>,
}

impl OutputsJudge {
    pub fn new(plan: Plan) -> Self {
        Self { tallies: vec![Tally::default(); plan.0.len()], plan }
    }
}

impl Judge for OutputsJudge {
    fn add(&mut self, batch: &JudgedBatch<'_>) -> Result<()> {
        let total = |shares: &Tensor| shares.floats().iter().sum();
        let (judged, _) = batch.judged.as_chunks::<JUDGED_EACH>();
        for ((part, tally), judged) in self.plan.0.iter().zip(&mut self.tallies).zip(judged) {
            let [sums, counts, predictions, labels] = judged;
            tally.loss.add(LossSum { sum: total(sums), count: total(counts) });
            tally.count(predictions, labels, task::with_loss(&part.loss_kind()?));
        }
        Ok(())
    }

    /// The loss is summed anew, since a batch may have more labels for one output than for another.
    fn finish(self: Box<Self>, _loss: f64) -> Result<Evaluation> {
        let parts = || self.plan.0.iter().zip(&self.tallies);
        let mut scores =
            Scores::of_loss(parts().map(|(part, tally)| part.weight * tally.loss.mean()).sum());
        let mut classes = Vec::new();
        for (part, tally) in parts() {
            let task = task::with_loss(&part.loss_kind()?);
            for (name, value) in task.scores(tally).iter() {
                scores = scores.with(&format!("{}/{name}", part.output), value);
            }
            for mut class in class_scores(&task.classes(tally), &part.class_names()) {
                class.name = format!("{}/{}", part.output, class.name);
                classes.push(class);
            }
        }
        Ok(Evaluation::new(scores.with_classes(classes)))
    }
}

/// Gives the class and the probabilities of each output that classifies.
pub(super) struct OutputsDecoder(Vec<OutputDecoder>);

struct OutputDecoder {
    output: String,
    classes: ClassDecoder,
}

impl OutputsDecoder {
    /// For the outputs of `program`, which are those of `model`.
    pub fn new(plan: &Plan, model: &Model, program: &Program) -> Result<Self> {
        let outputs = model.output_names();
        let mut decoders = Vec::new();
        for part in &plan.0 {
            let exclusivity = match part.loss_kind()?.labels() {
                LabelKind::Classes { .. } => Exclusivity::OneClass,
                LabelKind::Probabilities => Exclusivity::AnyNumber,
                _ => continue,
            };
            let Some(position) = outputs.iter().position(|name| *name == part.output) else {
                continue;
            };
            let output = Output::read(model, &part.output, program, position);
            if let Some(classes) = ClassDecoder::new(output, part.class_names(), exclusivity) {
                decoders.push(OutputDecoder { output: part.output.clone(), classes });
            }
        }
        Ok(Self(decoders))
    }
}

impl Decoder for OutputsDecoder {
    fn decode(&self, outputs: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
        let mut columns = Vec::new();
        for OutputDecoder { output, classes } in &self.0 {
            for NamedTensor { name, tensor } in classes.decode(outputs)? {
                columns.push(NamedTensor::new(format!("{output}/{name}"), tensor));
            }
        }
        Ok(columns)
    }
}
