//! How long and how fast a run trains, unless the user or its task says otherwise.

/// Models with more trainable values than this are nearly always pretrained.
pub(super) const SMALL_MODEL: usize = 2_000_000;
/// No run has fewer by default.
pub(super) const FEWEST_EPOCHS: usize = 3;

/// What the defaults of a run depend on.
pub(crate) struct RunSize {
    /// The number of values in the model's trainable parameters.
    pub parameter_count: usize,
    pub batches_per_epoch: usize,
    pub uses_lora: bool,
}

pub(crate) struct Defaults {
    pub epochs: usize,
    pub lr: f64,
    /// The rate of a new head, if it should learn faster than the rest.
    pub new_head_lr: Option<f64>,
}

impl Defaults {
    /// Weights that start from nothing need many fast steps. Pretrained ones need a few gentle ones.
    pub(super) fn for_size(run: &RunSize) -> Self {
        const SMALL_MODEL_STEPS: usize = 1000;
        const PRETRAINED_STEPS: usize = 150;
        /// Beyond this, a pretrained model only learns a few examples by heart.
        const MOST_PRETRAINED_EPOCHS: usize = 25;
        const FRESH_RATE: f64 = 1e-3;
        const GENTLE_RATE: f64 = 5e-5;

        let epochs_for = |steps: usize| steps.div_ceil(run.batches_per_epoch).max(FEWEST_EPOCHS);
        if run.parameter_count < SMALL_MODEL {
            return Self {
                epochs: epochs_for(SMALL_MODEL_STEPS),
                lr: FRESH_RATE,
                new_head_lr: None,
            };
        }
        let epochs = epochs_for(PRETRAINED_STEPS).min(MOST_PRETRAINED_EPOCHS);
        if run.uses_lora {
            Self { epochs, lr: FRESH_RATE, new_head_lr: None }
        } else {
            Self { epochs, lr: GENTLE_RATE, new_head_lr: Some(FRESH_RATE) }
        }
    }
}
