//! The arguments of `whaam train`, and the job's options that they stand for.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use whaam::{Augment, BatchNorm, Distributed, JobOptions, Optimizer, Options, Repair, Schedule};

use super::values::{self, Validation};
use super::{Eval, set_if_given};

#[derive(Args)]
pub(crate) struct Train {
    #[command(flatten)]
    pub eval: Eval,
    /// Where to write the trained model. If MODEL is a folder, so is this, unless it ends in .onnx
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    /// Data to evaluate on after each epoch, or the share of --data to hold out for that
    #[arg(long, value_name = "PATH|FRACTION", value_parser = values::validation)]
    pub validation: Option<Validation>,
    /// The number of passes over the data [default: 3, or 1,000 steps for a small model]. A pretrained model gets more if 3 make too few steps
    #[arg(long, value_name = "N")]
    pub epochs: Option<NonZeroUsize>,
    /// End the run after this many steps; without --epochs, it lasts exactly that long
    #[arg(long, value_name = "N")]
    pub max_steps: Option<NonZeroUsize>,
    #[arg(long, value_name = "NAME", default_value = "adamw")]
    #[arg(value_parser = Optimizer::from_name, help = values::optimizer_help())]
    pub optimizer: Optimizer,
    /// How the rate falls after its warm-up; step divides it by ten after each third of the run
    #[arg(long, value_name = "NAME", ignore_case = true, default_value = "linear")]
    #[arg(value_parser = PossibleValuesParser::new(Schedule::names()))]
    pub schedule: String,
    /// The number of updates over which the rate rises [default: a twentieth of the run]
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<u64>,
    /// The peak learning rate [default: 1e-3 for adapters, a new head and under two million
    /// parameters, else 5e-5]
    #[arg(long, value_name = "X", value_parser = values::non_negative, allow_negative_numbers = true)]
    pub lr: Option<f64>,
    /// How strongly weights are drawn towards 0 [default: 0.01 for adamw and lamb, else 0]
    #[arg(long, value_name = "X", value_parser = values::non_negative, allow_negative_numbers = true)]
    pub weight_decay: Option<f64>,
    /// Make each class count the same in training, however few examples it has
    #[arg(long, value_name = "NAME", value_parser = ["balanced"])]
    pub class_weight: Option<String>,
    /// The column or array that says how much each example counts in training
    #[arg(long, value_name = "COLUMN")]
    pub sample_weight: Option<String>,
    /// How the processes of mpiexec or srun share the work: data, sharded or pipeline [default: data
    /// under a launcher]
    #[arg(long, value_name = "MODE")]
    pub distributed: Option<Distributed>,
    /// The number of batches whose gradients make one update
    #[arg(long, value_name = "N", default_value = "1")]
    pub accumulate: NonZeroUsize,
    /// Scale the gradients down where their joint norm is above this
    #[arg(long, value_name = "X", value_parser = values::non_negative, allow_negative_numbers = true)]
    pub clip_norm: Option<f64>,
    /// The seed for shuffling, holding data out, dropout, flips, crops and adapters
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Random changes to the images that train
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    #[arg(value_parser = PossibleValuesParser::new(["flip", "crop"]).try_map(|name| name.parse::<Augment>()))]
    pub augment: Vec<Augment>,
    /// Stop after this many epochs without a better validation, and export the best
    #[arg(long, value_name = "EPOCHS", requires = "validation")]
    pub patience: Option<NonZeroUsize>,
    /// Export the epoch with the best validation by this metric, which --patience then follows too
    #[arg(long, value_name = "METRIC", requires = "validation")]
    pub best: Option<String>,
    /// Log each step to a .csv or .jsonl file, or else to a folder that TensorBoard reads
    #[arg(long, value_name = "PATH")]
    pub log: Option<PathBuf>,
    /// Write an HTML page with the curves, the classes, the worst mistakes and the settings
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    /// Also learn this model's outputs, such as a quantised file's float original; needs no labels
    #[arg(long, value_name = "MODEL")]
    pub teacher: Option<PathBuf>,
    #[command(flatten)]
    pub selection: Selection,
    #[command(flatten)]
    pub checkpoints: Checkpoints,
}

#[derive(Args)]
#[command(next_help_heading = "What trains")]
pub(crate) struct Selection {
    /// Train only the parameters whose name or origin matches; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub train: Vec<String>,
    /// Keep the parameters that match as they are; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub freeze: Vec<String>,
    /// Train adapters of this rank in place of the model's own weights
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// Scale the adapters by this over their rank [default: the rank]
    #[arg(long, value_name = "X", requires = "lora")]
    pub lora_alpha: Option<f64>,
    /// Also write the adapters alone: to a .safetensors file, or else as a folder that PEFT loads
    #[arg(long, value_name = "PATH", requires = "lora")]
    pub adapter_out: Option<PathBuf>,
    /// The weights that get adapters; may be repeated [default: all linear layers but the last]
    #[arg(long, value_name = "GLOB", requires = "lora")]
    pub lora_targets: Vec<String>,
    /// Put a new head on this tensor. auto replaces the final linear layer, or uses the first output
    #[arg(long, value_name = "TENSOR", conflicts_with = "output")]
    pub head: Option<String>,
    /// Which weights to restore that an exporter merged, split or deleted: proven, all or none
    #[arg(long, value_name = "LEVEL", default_value = "proven")]
    pub repair: Repair,
    /// Whether BatchNorm's running statistics change: update, freeze, or file for what each node says
    #[arg(long, value_name = "MODE", default_value = "file")]
    pub batch_norm: BatchNorm,
}

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
pub(crate) struct Checkpoints {
    /// Keep a checkpoint in this folder [default: FILE.checkpoint, on Ctrl-C]
    #[arg(long, value_name = "DIR")]
    pub checkpoint: Option<PathBuf>,
    /// The number of steps between checkpoints [default: an epoch, or 500 if that is fewer]
    #[arg(long, value_name = "STEPS")]
    pub checkpoint_every: Option<NonZeroUsize>,
    /// Go on from the checkpoint, if there is one
    #[arg(long)]
    pub resume: bool,
}

impl Train {
    pub fn job_options(&self) -> JobOptions {
        let mut job = self.eval.job_options().out(&self.out);
        job = job.optimizer(self.optimizer.name()).schedule(&self.schedule);
        job = match &self.validation {
            Some(Validation::Path(path)) => job.validation(self.eval.common.data_at(path)),
            Some(Validation::Share(share)) => job.validation_share(*share),
            None => job,
        };
        job = set_if_given(job, self.epochs.map(usize::from), JobOptions::epochs);
        job = set_if_given(job, self.max_steps.map(usize::from), JobOptions::max_steps);
        job = set_if_given(job, self.weight_decay, JobOptions::weight_decay);
        job = set_if_given(job, self.class_weight.as_ref(), JobOptions::class_weight);
        job = set_if_given(job, self.sample_weight.as_ref(), JobOptions::sample_weight);
        job = set_if_given(job, self.best.as_ref(), JobOptions::best);
        job = set_if_given(job, self.log.as_ref(), JobOptions::log);
        job = set_if_given(job, self.warmup, JobOptions::warmup);
        job = set_if_given(job, self.lr, JobOptions::lr);
        job = set_if_given(job, self.patience.map(usize::from), JobOptions::patience);
        job = set_if_given(job, self.report.as_ref(), JobOptions::report);
        for &change in &self.augment {
            job = job.augment(change);
        }
        job = job.options(|options| {
            let mut options = options.seed(self.seed).accumulate(self.accumulate.get());
            options = set_if_given(options, self.clip_norm, Options::clip_norm);
            set_if_given(options, self.distributed, Options::distributed)
        });
        job = set_if_given(job, self.teacher.as_ref(), JobOptions::teacher);
        self.checkpoints.apply(self.selection.apply(job))
    }
}

impl Selection {
    fn apply(&self, mut job: JobOptions) -> JobOptions {
        for pattern in &self.train {
            job = job.options(|options| options.train(pattern));
        }
        for pattern in &self.freeze {
            job = job.options(|options| options.freeze(pattern));
        }
        if let Some(rank) = self.lora {
            job = job.lora(rank.get()).lora_targets(&self.lora_targets);
            job = set_if_given(job, self.lora_alpha, JobOptions::lora_alpha);
            job = set_if_given(job, self.adapter_out.as_ref(), JobOptions::adapter_out);
        }
        if let Some(tensor) = &self.head {
            job = job.head(tensor);
        }
        job.options(|options| options.repair(self.repair).batch_norm(self.batch_norm))
    }
}

impl Checkpoints {
    fn apply(&self, mut job: JobOptions) -> JobOptions {
        job = set_if_given(job, self.checkpoint.as_ref(), JobOptions::checkpoint);
        job =
            set_if_given(job, self.checkpoint_every.map(usize::from), JobOptions::checkpoint_every);
        job.resume(self.resume)
    }
}
