//! The arguments of `whaam generate`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::{ArgGroup, Args};
use whaam::{Data, Decoding, GeneratorOptions};

use super::{Machine, set_if_given, values};

#[derive(Args)]
#[command(group(ArgGroup::new("prompts").required(true).args(["prompt", "data"])))]
pub(crate) struct Generate {
    /// The ONNX file, or a folder with it and its tokenizer
    pub model: PathBuf,
    /// The text to answer or to continue
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub prompt: Option<String>,
    /// A table with a prompt in each row, in a column such as prompt or messages
    #[arg(long, value_name = "PATH")]
    pub data: Option<PathBuf>,
    /// The encoding of a table that is not UTF-8, such as windows-1252
    #[arg(long, value_name = "NAME", requires = "data")]
    encoding: Option<String>,
    /// Hugging Face's tokenizer.json or its folder [default: as trained, or the one beside the model]
    #[arg(long, value_name = "PATH")]
    tokenizer: Option<PathBuf>,
    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw", allow_hyphen_values = true)]
    system: Option<String>,
    /// Continue the prompt as it is, without the chat template
    #[arg(long)]
    raw: bool,
    /// An adapter to apply: a file that whaam saved, or a folder of PEFT's
    #[arg(long, value_name = "PATH")]
    adapter: Option<PathBuf>,
    /// The most tokens of a reply [default: 256]
    #[arg(long, value_name = "N")]
    pub max_tokens: Option<NonZeroUsize>,
    /// Draw each token at random, at this temperature [default: take the likeliest]
    #[arg(long, value_name = "X", value_parser = values::non_negative, allow_negative_numbers = true)]
    temperature: Option<f64>,
    /// Draw only from this many of the likeliest tokens
    #[arg(long, value_name = "N")]
    top_k: Option<NonZeroUsize>,
    /// Draw only from the likeliest tokens that together have this probability
    #[arg(long, value_name = "X", value_parser = values::non_negative, allow_negative_numbers = true)]
    top_p: Option<f64>,
    /// End the reply before this text; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// The seed of the draws
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    machine: Machine,
}

impl Generate {
    pub fn apply_to_data(&self, data: Data) -> Data {
        set_if_given(data, self.encoding.as_ref(), Data::encoding)
    }

    pub fn options(&self) -> GeneratorOptions {
        let mut options = GeneratorOptions::new().options(|options| self.machine.apply(options));
        options = set_if_given(options, self.tokenizer.as_ref(), GeneratorOptions::tokenizer);
        set_if_given(options, self.adapter.as_ref(), GeneratorOptions::adapter)
    }

    pub fn decoding(&self) -> Decoding {
        let mut decoding = Decoding::new().raw(self.raw).seed(self.seed);
        for text in &self.stop {
            decoding = decoding.stop(text);
        }
        decoding = set_if_given(decoding, self.system.as_ref(), Decoding::system);
        decoding = set_if_given(decoding, self.max_tokens.map(usize::from), Decoding::max_tokens);
        decoding = set_if_given(decoding, self.temperature, Decoding::temperature);
        decoding = set_if_given(decoding, self.top_k.map(usize::from), Decoding::top_k);
        set_if_given(decoding, self.top_p, Decoding::top_p)
    }
}
