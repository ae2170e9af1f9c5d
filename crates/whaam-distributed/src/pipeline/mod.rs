//! Pipeline parallelism: each rank is one stage, and holds only some of the model's layers.
//!
//! A batch is cut into micro-batches. Their activations pass forward from stage to stage, and their
//! gradients backward. When all are through, each stage updates its own weights, so the result is
//! that of one process on the whole batch.
//!
//! `partition` decides which nodes go to which stage, `stage` builds one stage's program, and `run`
//! calls that program and sends its results on. `handover` lets a call pause while it waits for
//! gradients, so that it keeps its activations.

mod handover;
mod partition;
mod run;
mod stage;

use handover::Handover;
pub(crate) use partition::Balance;
pub(crate) use run::StageRunner;
pub(crate) use stage::build;

/// The entries of a stage's program, in order.
///
/// Beside the parts of the batch that it needs, each takes *wires*: inputs that come from another
/// stage or from the code that runs the pipeline.
#[derive(Clone, Copy, Debug, PartialEq)]
enum StageEntry {
    /// Takes the activations of the stage before, and gives those for the next. The last stage gives
    /// the model's outputs.
    Run,
    /// Like [`Self::Run`], but the last stage gives the metrics.
    Evaluate,
    /// Like [`Self::Run`], in training mode. The last stage does not need it.
    Forward,
    /// Takes what [`Self::Forward`] took, and the gradients from the next stage. Computes the forward
    /// pass, adds to the weights' stored gradients, and gives the gradients for the stage before. The
    /// last stage then also gives the loss's sum and count, and the next values of the slots that the
    /// model itself updates.
    Backward,
    /// Does the work of [`Self::Forward`] and [`Self::Backward`] with a single forward pass. It pauses
    /// between the two, for the [`Handover`]. The last stage does not need it.
    Pausing,
    /// Takes nothing, and sets the weights' stored gradients to zero.
    Clear,
    /// Takes the loss's count for the whole batch. Gives the gradients of this stage's weights.
    Gradients,
    /// Takes that count and the hyperparameters, and updates this stage's weights.
    Step,
    /// Takes that count, and only adds to the accumulated gradients. It exists only on request.
    Accumulate,
}

/// How one stage's program is connected to the rest of the pipeline.
pub(crate) struct StageLayout {
    /// For each of the model's slots, the ranks that hold it, in order.
    pub holders: Vec<Vec<usize>>,
    /// The slots that a gradient reaches, in all stages.
    trained: Vec<usize>,
    /// The positions of the wires among the program's inputs.
    wires: Vec<usize>,
    /// For each result of [`StageEntry::Forward`], whether the next stage sends back its gradient.
    gets_gradient: Vec<bool>,
    handover: Handover,
    /// Whether a batch runs in micro-batches. BatchNorm in training mode must see all of it at once.
    cuts_batch: bool,
}
