//! The settings of a run: what the arguments say, and the defaults for the rest.

use indicatif::HumanCount;
use whaam::internal::{Rule, RunSchedule};
use whaam::{LoRA, Optimizer, Options, Result};

use crate::arguments::{Choice, Train};
use crate::inspect::trainable_count;
use crate::task::Task;

/// Larger models are nearly always pretrained, and want a gentler and shorter run.
const SMALL_MODEL: usize = 2_000_000;
const SMALL_MODEL_STEPS: usize = 1000;
/// The rates of weights that start from nothing, and of pretrained ones.
const FRESH_RATE: f64 = 1e-3;
const GENTLE_RATE: f64 = 5e-5;

pub(crate) struct Settings {
    pub epochs: usize,
    pub optimizer: Optimizer,
    pub options: Options,
    /// All that decides the result, in words. A resumed run must agree on it.
    pub listed: Vec<(&'static str, String)>,
    pub summary: String,
}

fn chosen(choice: &Choice, options: Options) -> Options {
    let options = choice.train.iter().fold(options, Options::train);
    let options = choice.freeze.iter().fold(options, Options::freeze);
    let lora = choice
        .lora
        .map(|rank| choice.lora_targets.iter().fold(LoRA::new(rank.get()), LoRA::target));
    lora.into_iter()
        .fold(options, Options::lora)
        .repair(choice.repair)
        .batch_norm(choice.batch_norm)
}

impl Settings {
    /// For training on `count` of the task's examples.
    pub fn new(arguments: &Train, task: &Task, count: usize) -> Result<Self> {
        let Train { choice, seed, accumulate, .. } = arguments;
        let (is_small, batch_size) =
            (trainable_count(&task.model.stored_parameters()) < SMALL_MODEL, task.batch_size);
        let batches = count.div_ceil(batch_size);
        let epochs = arguments.epochs.map_or(
            if is_small { SMALL_MODEL_STEPS.div_ceil(batches).max(3) } else { 3 },
            usize::from,
        );
        let steps = batches.saturating_mul(epochs);
        let updates = steps.div_ceil(accumulate.get()) as u64;
        let warmup = arguments.warmup.unwrap_or(updates.div_ceil(20));
        let RunSchedule { schedule, decay } =
            RunSchedule::new(&arguments.schedule, warmup, updates)?;

        let is_fresh = is_small || choice.lora.is_some();
        let rule: Rule = arguments.optimizer.name().parse()?;
        let given = arguments.lr.or(rule.finds_step_size().then_some(1.0));
        let lr = given.unwrap_or(if is_fresh { FRESH_RATE } else { GENTLE_RATE });
        let head = if given.is_none() && !is_fresh { task.model.untrained()? } else { Vec::new() };
        let peak = if head.is_empty() {
            format!("{lr:e}")
        } else {
            format!("{lr:e} ({FRESH_RATE:e} for the new head)")
        };
        let at_rate = |lr| arguments.optimizer.clone().argument("lr", lr);
        let mut optimizer = at_rate(lr);
        for name in head {
            optimizer = optimizer.group(name, at_rate(FRESH_RATE));
        }

        let options = arguments
            .task
            .common
            .options()
            .seed(*seed)
            .outputs([&task.output])
            .accumulate(accumulate.get());
        let options = arguments
            .clip_norm
            .into_iter()
            .fold(chosen(choice, options.schedule(schedule)), Options::clip_norm);
        let options = crate::ranks::mode(arguments).into_iter().fold(options, Options::distributed);
        let (name, lower) = (arguments.optimizer.name(), |own: &dyn std::fmt::Debug| {
            format!("{own:?}").to_lowercase()
        });
        let fixed = arguments
            .task
            .common
            .fixed
            .iter()
            .map(|(name, value)| format!("{name}={:?}", value.0.floats()));
        let listed = [
            ("loss", task.describe_loss()),
            ("optimiser", name.into()),
            ("peak rate", peak.clone()),
            ("schedule", format!("warms up over {warmup} updates and {decay}")),
            ("batches to an update", accumulate.to_string()),
            ("clipping norm", arguments.clip_norm.map(|norm| norm.to_string()).unwrap_or_default()),
            ("patience", arguments.patience.map(|epochs| epochs.to_string()).unwrap_or_default()),
            ("seed", seed.to_string()),
            (
                "head",
                choice
                    .head
                    .as_ref()
                    .map(|tensor| format!("on {tensor}, {} pooling", lower(&choice.pool)))
                    .unwrap_or_default(),
            ),
            ("train", choice.train.join(" ")),
            ("freeze", choice.freeze.join(" ")),
            ("LoRA rank", choice.lora.map(|rank| rank.to_string()).unwrap_or_default()),
            ("LoRA targets", choice.lora_targets.join(" ")),
            ("repair", lower(&choice.repair)),
            ("BatchNorm", lower(&choice.batch_norm)),
            (
                "augmentation",
                arguments.augment.iter().map(|own| lower(own)).collect::<Vec<_>>().join(", "),
            ),
            ("fixed inputs", fixed.collect::<Vec<_>>().join(" ")),
        ];
        let summary = format!(
            "{} examples with {}\n{epochs} epochs of batches of {batch_size} ({steps} steps), seed {seed}\n\
             {name} at a rate that warms up to {peak} over {warmup} updates and {decay}",
            HumanCount(count as u64),
            task.describe_loss(),
        );
        Ok(Self { epochs, optimizer, options, listed: listed.into(), summary })
    }
}
