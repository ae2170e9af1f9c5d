//! The command's arguments, and the library's options that they stand for.
//!
//! The doc comments on the fields are the help that users read.

pub(crate) mod generate;
mod train;
mod values;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::{Args, Parser, Subcommand};
use whaam::{Data, Device, JobOptions, Options, Pool, Precision, Repair};

pub(crate) use self::train::Train;
use self::values::{FixedInput, LossWeight};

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
    /// Evaluate a model: its loss on a data set, and metrics such as accuracy
    Eval(Eval),
    /// Predict: compute a model's outputs for each example
    Run(Run),
    /// Have a language model answer or continue a prompt
    Generate(generate::Generate),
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
    /// The ONNX file, or a folder with it
    pub model: PathBuf,
    /// Show the parameters after this much repair: proven, all or none
    #[arg(long, value_name = "LEVEL", default_value = "proven")]
    pub repair: Repair,
    /// Also list the inner tensors, which --head, --output and a custom loss can name
    #[arg(long)]
    pub tensors: bool,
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

/// What every command that reads data takes.
#[derive(Args)]
pub(crate) struct Common {
    /// The ONNX file, or a folder with it and its tokenizer
    pub model: PathBuf,
    /// A table (CSV, TSV, Excel, JSON Lines, Parquet, CoNLL), an .npz, a folder of pictures or clips, YOLO's data.yaml or COCO's JSON
    #[arg(long, value_name = "PATH")]
    pub data: PathBuf,
    /// The column or array with the labels; repeat it for several columns, or as OUTPUT=NAME for several outputs [default: label, labels]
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
    /// preprocessor_config.json, timm's config.json or their folder, for pictures or sound [default: as trained]
    #[arg(long, value_name = "PATH")]
    preprocess: Option<PathBuf>,
    /// The value of an input that the data lacks: a number, true, false, or a list such as 0.5,1
    #[arg(long = "set", value_name = "INPUT=VALUE", value_parser = values::fixed_input)]
    fixed: Vec<FixedInput>,
    /// How a sequence becomes one vector: mean, first (the CLS token) or last [default: mean]. Embeddings take what the model's folder states
    #[arg(long, value_name = "NAME")]
    pool: Option<Pool>,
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
    /// The type that large matmuls compute in: f32, bf16, or on a GPU tf32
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
    /// The tensor that the loss is taken on [default: the only output, or logits]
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
    /// The tensor that the loss is taken on; repeat it for several outputs [default: the only output, or logits]
    #[arg(long, value_name = "NAME")]
    pub output: Vec<String>,
    #[arg(long, value_name = "NAME", help = values::task_help())]
    pub task: Option<String>,
    #[arg(long, value_name = "NAME", value_parser = values::loss_name, help = values::loss_help())]
    pub loss: Vec<String>,
    /// What the loss of one of several outputs is multiplied by; may be repeated [default: 1]
    #[arg(long, value_name = "OUTPUT=X", value_parser = values::loss_weight)]
    loss_weight: Vec<LossWeight>,
}

#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub common: Common,
    #[arg(long, value_name = "NAME", help = values::task_help())]
    pub task: Option<String>,
    /// An .npz or CSV file for the outputs, or a folder for masks and pictures [default: CSV on standard output]
    #[arg(long, value_name = "FILE")]
    pub out: Option<PathBuf>,
}

/// Applies the builder `set` to `target` if the argument was given.
fn set_if_given<T, V>(target: T, argument: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
    match argument {
        Some(value) => set(target, value),
        None => target,
    }
}

impl Machine {
    fn apply(&self, options: Options) -> Options {
        let mut options = options.device(self.device).precision(self.precision);
        options = set_if_given(options, self.threads.map(usize::from), Options::threads);
        let memory_limit = self.memory_limit.map(|bytes| bytes.try_into().unwrap_or(usize::MAX));
        set_if_given(options, memory_limit, Options::memory_limit)
    }
}

impl Common {
    pub fn data(&self) -> Data {
        self.data_at(&self.data)
    }

    /// The data at `path`, read as the arguments say.
    fn data_at(&self, path: &Path) -> Data {
        let mut data = Data::from_path(path);
        for name in &self.label {
            data = data.label(name);
        }
        if let Some(names) = &self.columns {
            data = data.columns(names.iter().map(|name| name.trim()));
        }
        data = set_if_given(data, self.encoding.as_ref(), Data::encoding);
        data = set_if_given(data, self.tokenizer.as_ref(), Data::tokenizer);
        data = set_if_given(data, self.max_length.map(usize::from), Data::max_length);
        set_if_given(data, self.preprocess.as_ref(), Data::preprocess)
    }

    pub fn job_options(&self) -> JobOptions {
        let mut job = JobOptions::new().options(|options| self.machine.apply(options));
        for input in &self.fixed {
            job = job.options(|options| options.fixed(&input.name, input.value.clone()));
        }
        job = set_if_given(job, self.pool, JobOptions::pool);
        set_if_given(job, self.batch_size.map(usize::from), JobOptions::batch_size)
    }
}

impl Profile {
    pub fn job_options(&self) -> JobOptions {
        let mut job = JobOptions::new().options(|options| self.machine.apply(options));
        job = job.training(self.training).length(self.length.get());
        job = set_if_given(job, self.output.as_ref(), JobOptions::output);
        set_if_given(job, self.batch_size.map(usize::from), JobOptions::batch_size)
    }
}

impl Run {
    pub fn job_options(&self) -> JobOptions {
        let job = set_if_given(self.common.job_options(), self.task.as_ref(), JobOptions::task);
        set_if_given(job, self.out.as_ref(), JobOptions::out)
    }
}

impl Eval {
    pub fn job_options(&self) -> JobOptions {
        let mut job = self.common.job_options().outputs(&self.output);
        for name in &self.loss {
            job = job.loss(name);
        }
        for LossWeight { output, weight } in &self.loss_weight {
            job = job.loss_weight(output, *weight);
        }
        set_if_given(job, self.task.as_ref(), JobOptions::task)
    }
}
