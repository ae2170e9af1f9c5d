//! The command's arguments.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::PossibleValuesParser;
use clap::{Args, Parser, Subcommand, ValueEnum};
use whaam::{
    BatchNorm, Data, Device, Loss, Optimizer, Options, Pool, Precision, Repair, Schedule, Tensor,
};

/// Trains and runs ONNX models.
#[derive(Parser)]
#[command(name = "whaam", bin_name = "whaam", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Command,
    /// Print the result as one JSON object
    #[arg(long, global = true)]
    pub json: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Show a model's inputs, outputs and ops, and what would train
    Inspect(Inspect),
    /// Train a model, and write it with its new weights
    Train(Box<Train>),
    /// Measure a model's loss and accuracy
    Eval(Eval),
    /// Compute a model's outputs
    Run(Run),
    /// Write a model that also computes gradients
    Grad(Grad),
    /// Show the time, rate and memory of each kernel, on made-up inputs
    Profile(Profile),
    /// Compare every kernel and some small training runs with the reference
    Selftest(Selftest),
    /// Print the script that makes a shell complete this command
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
pub(crate) struct Selftest {
    /// The device to test: cpu or cuda
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    pub device: Device,
}

#[derive(Args)]
pub(crate) struct Inspect {
    /// The ONNX file
    pub model: PathBuf,
    /// Show the parameters after this much repair: proven, all or none
    #[arg(long, value_name = "LEVEL", default_value = "proven")]
    pub repair: Repair,
}

#[derive(Args)]
pub(crate) struct Grad {
    /// The ONNX file
    pub model: PathBuf,
    /// The tensor to differentiate, summed if it is no scalar
    #[arg(long, value_name = "NAME")]
    pub of: String,
    /// The inputs, parameters or intermediate tensors that get an output grad/NAME
    #[arg(long, value_name = "NAME", num_args = 1.., required = true)]
    pub wrt: Vec<String>,
    /// The name of a new input that weights the sum
    #[arg(long, value_name = "NAME")]
    pub cotangent: Option<String>,
    /// Where to write the model
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
}

/// What every command that computes takes.
#[derive(Args)]
pub(crate) struct Common {
    /// The ONNX file
    pub model: PathBuf,
    /// A table (CSV, TSV, Excel, JSON Lines, Parquet), an .npz, or a folder of images by class
    #[arg(long, value_name = "PATH")]
    pub data: PathBuf,
    /// The column or array with the labels; repeat it for several columns [default: label, labels]
    #[arg(long, value_name = "NAME")]
    label: Vec<String>,
    /// The columns that feed the model, in order [default: as trained, or all but the label]
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    columns: Option<Vec<String>>,
    /// The encoding of a table that is not UTF-8, such as windows-1252
    #[arg(long, value_name = "NAME")]
    encoding: Option<String>,
    /// Hugging Face's tokenizer.json or its folder, for columns of text [default: as trained]
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    /// The most tokens in an example [default: as trained, or 512, or the tokenizer's lower limit]
    #[arg(long, value_name = "N")]
    max_length: Option<NonZeroUsize>,
    /// preprocessor_config.json, timm's config.json or their folder, for images [default: as trained]
    #[arg(long, value_name = "PATH")]
    preprocess: Option<PathBuf>,
    /// The value of an input that the data lacks: a number, true, false, or a list such as 0.5,1
    #[arg(long = "set", value_name = "INPUT=VALUE", value_parser = fixed)]
    pub fixed: Vec<(String, Tensor)>,
    /// The number of examples in a batch [default: 32, or the model's fixed size]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<NonZeroUsize>,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub(crate) struct Machine {
    /// The number of threads [default: one for each available core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The type that large products compute in: f32, bf16, or on a GPU tf32
    #[arg(long, value_name = "NAME", default_value = "f32")]
    precision: Precision,
    /// Where to compute: cpu, cuda or reference
    #[arg(long, value_name = "NAME", default_value = "cpu")]
    device: Device,
    /// The most memory for weights, optimiser state and workspace, such as 800MB or 2GiB
    #[arg(long, value_name = "SIZE", value_parser = |text: &str| parse_size::parse_size(text))]
    memory_limit: Option<u64>,
}

#[derive(Args)]
pub(crate) struct Profile {
    /// The ONNX file
    pub model: PathBuf,
    /// Profile a training step with AdamW instead of inference
    #[arg(long)]
    pub training: bool,
    /// The tensor that the loss judges [default: the only output, or logits]
    #[arg(long, value_name = "NAME", requires = "training")]
    pub output: Option<String>,
    /// The length of the inputs' first axis, where it is open [default: 1, or 32 for training]
    #[arg(long, value_name = "N")]
    pub batch_size: Option<NonZeroUsize>,
    /// The length of every other open axis
    #[arg(long, value_name = "N", default_value = "128")]
    pub length: NonZeroUsize,
    /// Also write a trace that Perfetto opens
    #[arg(long, value_name = "FILE")]
    pub trace: Option<PathBuf>,
    #[command(flatten)]
    pub machine: Machine,
}

#[derive(Args)]
pub(crate) struct Eval {
    #[command(flatten)]
    pub common: Common,
    /// The tensor that the loss judges [default: the only output, or logits]
    #[arg(long, value_name = "NAME")]
    pub output: Option<String>,
    #[arg(long, value_name = "NAME", value_parser = loss_name, help = loss_help())]
    pub loss: Option<String>,
}

#[derive(Args)]
pub(crate) struct Train {
    #[command(flatten)]
    pub task: Eval,
    /// Where to write the trained model
    #[arg(long, value_name = "FILE")]
    pub out: PathBuf,
    /// Data to evaluate on after each epoch, or the share of --data to hold out for that
    #[arg(long, value_name = "PATH|FRACTION", value_parser = validation)]
    pub validation: Option<Validation>,
    /// The number of passes over the data [default: 3, or 1,000 steps for a small model]
    #[arg(long, value_name = "N")]
    pub epochs: Option<NonZeroUsize>,
    #[arg(long, value_name = "NAME", default_value = "adamw")]
    #[arg(value_parser = Optimizer::from_name, help = optimizer_help())]
    pub optimizer: Optimizer,
    /// How the rate falls after its warm-up; step is to a tenth after each third of the run
    #[arg(long, value_name = "NAME", ignore_case = true, default_value = "linear")]
    #[arg(value_parser = PossibleValuesParser::new(Schedule::names()))]
    pub schedule: String,
    /// The number of updates over which the rate rises [default: a twentieth of the run]
    #[arg(long, value_name = "STEPS")]
    pub warmup: Option<u64>,
    /// The peak learning rate [default: 1e-3 for adapters, a new head and under two million
    /// parameters, else 5e-5]
    #[arg(long, value_name = "X", value_parser = rate, allow_negative_numbers = true)]
    pub lr: Option<f64>,
    /// How the processes of mpiexec or srun share the work: data, sharded or pipeline [default: data
    /// under a launcher]
    #[arg(long, value_name = "MODE")]
    pub distributed: Option<whaam::Distributed>,
    /// The number of batches whose gradients make one update
    #[arg(long, value_name = "N", default_value = "1")]
    pub accumulate: NonZeroUsize,
    /// Scale the gradients down where their joint norm is above this
    #[arg(long, value_name = "X", value_parser = rate, allow_negative_numbers = true)]
    pub clip_norm: Option<f64>,
    /// The seed for shuffling, holding data out, dropout, flips, crops and adapters
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// Random changes to the images that train
    #[arg(long, value_name = "NAMES", value_delimiter = ',')]
    pub augment: Vec<Augment>,
    /// Stop after this many epochs without a lower validation loss, and export the best
    #[arg(long, value_name = "EPOCHS", requires = "validation")]
    pub patience: Option<NonZeroUsize>,
    /// Write an HTML page with the curves, the confusion matrix and the settings
    #[arg(long, value_name = "FILE")]
    pub report: Option<PathBuf>,
    #[command(flatten)]
    pub choice: Choice,
    #[command(flatten)]
    pub saving: Saving,
}

#[derive(Args)]
#[command(next_help_heading = "What trains")]
pub(crate) struct Choice {
    /// Train only the parameters whose name or origin matches; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub train: Vec<String>,
    /// Keep the parameters that match as they are; may be repeated
    #[arg(long, value_name = "GLOB")]
    pub freeze: Vec<String>,
    /// Train adapters of this rank in place of the model's own weights
    #[arg(long, value_name = "RANK")]
    pub lora: Option<NonZeroUsize>,
    /// The weights that get adapters; may be repeated [default: all linear layers but the last]
    #[arg(long, value_name = "GLOB", requires = "lora")]
    pub lora_targets: Vec<String>,
    /// Put a new head on this tensor. auto replaces the final linear layer, or uses the first output
    #[arg(long, value_name = "TENSOR", conflicts_with = "output")]
    pub head: Option<String>,
    /// How the head pools a sequence: mean, first or last
    #[arg(long, value_name = "NAME", default_value = "mean", requires = "head")]
    pub pool: Pool,
    /// How much of an exporter's damage to undo: proven, all or none
    #[arg(long, value_name = "LEVEL", default_value = "proven")]
    pub repair: Repair,
    /// What BatchNorm's running statistics do: file, update or freeze
    #[arg(long, value_name = "MODE", default_value = "file")]
    pub batch_norm: BatchNorm,
}

#[derive(Args)]
#[command(next_help_heading = "Checkpoints")]
pub(crate) struct Saving {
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

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub common: Common,
    /// An .npz or CSV file for the outputs [default: CSV on standard output]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

/// The names as a choice: "a, b or c".
fn one_of(names: &[&str]) -> String {
    match names {
        [others @ .., last] if !others.is_empty() => format!("{} or {last}", others.join(", ")),
        _ => names.concat(),
    }
}

fn loss_help() -> String {
    format!("{} [default: as trained, or what the labels call for]", one_of(&Loss::names()))
}

fn optimizer_help() -> String {
    one_of(&Optimizer::names()).to_lowercase()
}

/// `name`, if it is that of a loss.
fn loss_name(name: &str) -> whaam::Result<String> {
    Loss::from_name(name, "").map(|_| name.into())
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum Augment {
    Flip,
    Crop,
}

#[derive(Clone)]
pub(crate) enum Validation {
    Path(PathBuf),
    Fraction(f64),
}

fn validation(text: &str) -> Result<Validation, &'static str> {
    match text.parse::<f64>() {
        Ok(share) if share > 0.0 && share < 1.0 => Ok(Validation::Fraction(share)),
        Ok(_) if !Path::new(text).exists() => Err("a fraction must be above 0 and below 1"),
        _ => Ok(Validation::Path(text.into())),
    }
}

fn fixed(text: &str) -> Result<(String, Tensor), &'static str> {
    let (name, value) = text.rsplit_once('=').ok_or("expected INPUT=VALUE")?;
    let number = |text: &str| {
        let truth = text.trim().to_lowercase().parse::<bool>().ok().map(f64::from);
        truth.or(text.trim().parse().ok()).filter(|number| !number.is_nan())
    };
    let numbers: Option<Vec<_>> = value.trim_matches(['[', ']']).split(',').map(number).collect();
    let tensor = numbers.and_then(|numbers| Tensor::new(&numbers, &[numbers.len()]).ok());
    Ok((name.into(), tensor.ok_or("expected a number, true, false, or a list such as 0.5,1")?))
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse()
        .ok()
        .filter(|rate: &f64| rate.is_finite() && *rate >= 0.0)
        .ok_or("expected a number, at least 0")
}

impl Common {
    /// The data at `path`, read as the arguments say.
    pub fn data_at(&self, path: &Path) -> Data {
        let data = self.label.iter().fold(Data::from_path(path), Data::label);
        let data = self
            .columns
            .iter()
            .fold(data, |data, names| data.columns(names.iter().map(|name| name.trim())));
        let data = self.tokenizer.iter().fold(data, Data::tokenizer);
        let data = self.max_length.map(usize::from).into_iter().fold(data, Data::max_length);
        let data = self.preprocess.iter().fold(data, Data::preprocess);
        self.encoding.iter().fold(data, Data::encoding)
    }

    pub fn options(&self) -> Options {
        self.fixed
            .iter()
            .cloned()
            .fold(self.machine.options(), |options, (name, value)| options.fixed(name, value))
    }
}

impl Machine {
    pub fn options(&self) -> Options {
        let options = self
            .threads
            .map(usize::from)
            .into_iter()
            .fold(Options::new().device(self.device).precision(self.precision), Options::threads);
        crate::output::warn(options.warnings());
        self.memory_limit.iter().fold(options, |options, &bytes| {
            options.memory_limit(bytes.try_into().unwrap_or(usize::MAX))
        })
    }
}
