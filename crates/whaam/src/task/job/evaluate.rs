//! The job that scores a model on a labelled data set.

use whaam_ir::ensure;

use crate::model::classes::{ClassSource, Classes};
use crate::task::job::setup::{Purpose, Setup};
use crate::task::job::verdict;
use crate::trainer::distributed::Ranks;
use crate::trainer::fit::batches::Batches;
use crate::{BatchNorm, Data, JobOptions, Model, Repair, Result, SGD, Scores};

/// Measures the loss and the task's other metrics on `data`, as `whaam eval` does.
///
/// A model that whaam trained needs no options: it records its loss and how it is fed.
pub fn evaluate(model: Model, data: &Data, options: &JobOptions) -> Result<Scores> {
    options.check()?;
    // The file is scored as it is, so nothing that only training needs is done to it.
    let mut trainer_options =
        options.options.clone().repair(Repair::None).batch_norm(BatchNorm::Freeze);
    trainer_options.distributed = None;
    trainer_options.lora = None;
    trainer_options.train.clear();
    trainer_options.freeze.clear();

    let mut setup = Setup::new(&model, data, options, trainer_options, Purpose::Evaluation)?;
    drop(model);
    setup.examples.check_no_renaming()?;
    check_guessed_classes(&setup)?;
    setup.describe_in_model()?;
    let count = setup.examples.count()?;
    options
        .listener
        .note(format_args!("Evaluating {count} examples with {}", setup.describe_loss()?));

    let batch_size = setup.batch_size(options);
    let examples = setup.examples.clone();
    let trainer_options = setup.options.clone();
    // A trainer needs an optimiser. SGD keeps no state, and no step is taken.
    let trainer = setup.compile(Ranks::One, &SGD::new().into(), &trainer_options)?;
    if trainer.needs_reference() {
        options.listener.note(
            "There is no reference model, so a pair counts as right if its chosen answer is the likelier",
        );
    }
    let scores = Batches::new(&trainer, examples, batch_size)?.evaluate(&trainer)?.scores;
    verdict::list_classes(&scores, &options.listener);
    Ok(scores)
}

/// For a model without class names, the data's own are taken in sorted order. That can be right only
/// if the data has every class.
fn check_guessed_classes(setup: &Setup) -> Result<()> {
    let Some(Classes { names: classes, source: ClassSource::Sorted }) = &setup.examples.classes
    else {
        return Ok(());
    };
    let Some(width) = setup.class_count() else { return Ok(()) };
    ensure!(
        classes.len() >= width,
        Data,
        "{}: the model has no class names, and {} names cannot be matched to its {width} outputs; give class numbers",
        setup.examples.name,
        classes.len()
    );
    Ok(())
}
