//! Sets up a run in which some examples or classes count more than others.

use whaam_data::Array;
use whaam_ir::ensure;
use whaam_train::{LabelKind, LossKind};

use crate::data::sample_weights::{self, SAMPLE_WEIGHTS};
use crate::data::source::Source;
use crate::task::job::setup::Setup;
use crate::task::multi_output;
use crate::{Data, JobOptions, Result};

/// The weight of each example of `data`, if the job names a column for that. It then feeds no input.
pub(super) fn take_sample_weights(data: &mut Data, job: &JobOptions) -> Result<Option<Array>> {
    let Some(name) = &job.sample_weight else { return Ok(None) };
    data.set_aside.push(name.clone());
    sample_weights::read(&mut Source::open(data)?, name).map(Some)
}

/// Gives the loss of `setup` the input for weights, if the job needs one.
pub(super) fn apply(
    setup: &mut Setup,
    sample_weights: Option<Array>,
    job: &JobOptions,
) -> Result<()> {
    if sample_weights.is_none() && !job.balances_classes() {
        return Ok(());
    }
    let kind = &setup.loss.0.kind;
    let loss = kind.name();
    ensure!(
        !job.balances_classes() || kind.classifies(),
        Options,
        "class_weight needs a loss on the classes of one output, and this run's is {loss}"
    );
    // Its formula has made the input itself.
    if !multi_output::is(setup.task) {
        let has_terms = !matches!(kind.labels(), LabelKind::None | LabelKind::Targets);
        ensure!(
            has_terms && *kind != LossKind::Dpo,
            Unsupported,
            "the loss {loss} takes no sample_weight"
        );
        setup.import.add_weights();
    }

    if let Some(weights) = sample_weights {
        let row_count = weights.shape()[0];
        let example_count = setup.examples.row_count();
        ensure!(
            row_count == example_count,
            Data,
            "{}: there are {row_count} weights, but {example_count} examples",
            setup.examples.name
        );
        setup.examples.add_target(SAMPLE_WEIGHTS, weights);
    }
    Ok(())
}
