//! Generating text.
//!
//! | File | Its part |
//! |---|---|
//! | `settings` | Where the tokenizer and the `config` come from |
//! | `config`, `languages` | How a reply starts and ends, and how long it may be |
//! | `prompt` | From a text or messages to tokens |
//! | `request` | From a call's prompts and options to the sequences that start, and their rules |
//! | `encoder` | From an encoder-decoder's input to what its decoder attends to |
//! | `stepper` | From tokens to the next logits, with a KV cache |
//! | `decoding` | From logits to tokens and text, whatever model gives them |
//!
//! [`Generator`] joins the last two in a loop, which `stream` runs a piece at a time, and `encoded`
//! opens to the tasks.

pub(crate) mod config;
mod decoding;
mod encoded;
pub(crate) mod encoder;
mod languages;
pub(crate) mod options;
pub(crate) mod prompt;
pub(crate) mod reply;
mod request;
pub(crate) mod settings;
mod stepper;
mod stream;

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use fastrand::Rng;
use whaam_compile::PlanInfo;
use whaam_data::text::PromptTokenizer;
use whaam_edit::is_encoder_decoder;
use whaam_ir::Tensor;
use whaam_runtime::{InterruptPoint, InterruptPoller};

use self::config::Opening;
use self::decoding::{Ending, Rules, Sequence};
use self::encoder::{Encoder, Parted};
use self::prompt::TablePrompts;
use self::reply::Usage;
use self::settings::Settings;
use self::stepper::{ImportedDecoder, RunId, Stepper};
pub use self::stream::Stream;
use crate::model::metadata::Key;
use crate::tensor::NamedTensor;
use crate::{DType, Data, Decoding, GeneratorOptions, Model, Plan, Prompt, Reply, Result, Trainer};

/// The room beyond a prompt that a cache is made with, so that a usual reply needs no larger one.
const REPLY_ROOM: usize = 1024;

/// A language model or an encoder-decoder, compiled to generate text. It needs the feature `text`.
///
/// Any number of threads may use it, and take turns. Its clones share the model.
///
/// ```
/// use whaam::{Decoding, Generator, Model};
///
/// # std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/decoders/genai"))?;
/// let generator = Generator::new(&Model::load("llama-int4")?)?;
/// let decoding = Decoding::new().max_tokens(8);
/// let reply = generator.generate("What is the capital of Peru?", &decoding)?;
/// let pieces = generator.stream("What is the capital of Peru?", &decoding)?;
/// assert_eq!(pieces.collect::<Result<String, _>>()?, reply.text);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Generator(Arc<Shared>);

struct Shared {
    stepper: Stepper,
    /// An encoder-decoder has both of these.
    encoder: Option<Encoder>,
    opening: Option<Arc<Opening>>,
    tokenizer: Option<Arc<PromptTokenizer>>,
    end_tokens: Vec<u32>,
    /// Whether whaam taught it texts that did not go through the chat template.
    was_taught_raw: bool,
    /// Seeds the calls that bring no seed.
    rng: Mutex<Rng>,
    run_count: AtomicU64,
    /// Held for a whole batch, since batches that took turns step by step would each refill the cache.
    turn: Mutex<()>,
    warnings: Mutex<Vec<String>>,
}

impl Generator {
    /// Compiles `model` with the default options.
    pub fn new(model: &Model) -> Result<Self> {
        Self::with_options(model, &GeneratorOptions::new())
    }

    /// Compiles `model`.
    pub fn with_options(model: &Model, options: &GeneratorOptions) -> Result<Self> {
        let generator = Self::uncompiled(model, options)?;
        let stepper = &generator.0.stepper;
        stepper.prepare(stepper.batch_size(1), 1)?;
        Ok(generator)
    }

    /// The reply to one prompt.
    pub fn generate(&self, prompt: impl Into<Prompt>, decoding: &Decoding) -> Result<Reply> {
        Ok(self.generate_batch(&[prompt.into()], decoding)?.swap_remove(0))
    }

    /// The reply to each of `prompts`. Several run at once, which is faster than one after the other.
    pub fn generate_batch(&self, prompts: &[Prompt], decoding: &Decoding) -> Result<Vec<Reply>> {
        let rules = self.rules(decoding)?;
        // Prompts of about the same length waste the fewest steps on each other.
        let mut numbered: Vec<_> =
            self.sequences(prompts, &rules)?.into_iter().enumerate().collect();
        numbered.sort_by_key(|(_, sequence)| std::cmp::Reverse(sequence.input_len()));
        let (positions, mut sequences): (Vec<_>, Vec<_>) = numbered.into_iter().unzip();

        let together = if self.takes_batches() { prompts.len() } else { 1 };
        let batch_size = self.0.stepper.batch_size(together);
        let mut usage = Usage::default();
        for batch in sequences.chunks_mut(batch_size) {
            let _turn = self.0.turn.lock().unwrap_or_else(PoisonError::into_inner);
            let run = self.start_run(batch, batch_size, &rules, &mut usage)?;
            self.run_to_end(&run, batch, &rules, &mut usage)?;
        }

        let mut numbered: Vec<_> = positions.into_iter().zip(sequences).collect();
        numbered.sort_by_key(|(position, _)| *position);
        Ok(numbered.into_iter().map(|(_, sequence)| Reply::new(sequence, usage)).collect())
    }

    /// The reply's text in pieces, each computed when it is asked for. No piece has a part of a
    /// character or of a stop text.
    pub fn stream(&self, prompt: impl Into<Prompt>, decoding: &Decoding) -> Result<Stream> {
        Stream::start(self, prompt.into(), decoding)
    }

    /// Takes what the user should know since the last call, such as that no KV cache can be kept.
    pub fn take_warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.0.stepper.take_warning());
        warnings.append(&mut self.0.warnings.lock().unwrap_or_else(PoisonError::into_inner));
        warnings
    }
}

/// For the command and the Python package.
#[doc(hidden)]
impl Generator {
    /// Like [`with_options`](Self::with_options), but it compiles only when it has seen its prompts.
    pub fn uncompiled(model: &Model, options: &GeneratorOptions) -> Result<Self> {
        let GeneratorOptions { tokenizer, adapter, options } = options;
        let model = match adapter {
            Some(path) => model.with_adapter(path)?,
            None => model.clone(),
        };
        options.check()?;
        let Settings { recipe, config } = Settings::read(&model, tokenizer.as_deref())?;
        let tokenizer = recipe.map(PromptTokenizer::new).transpose()?;
        let mut encoder = None;
        let mut opening = None;
        let decoder = if is_encoder_decoder(&model.document) {
            opening = Some(Arc::new(config.required_opening()?.clone()));
            let parted = Parted::new(&model, options)?;
            encoder = Some(parted.encoder);
            parted.decoder
        } else {
            ImportedDecoder::new(&model, options)?
        };
        let usual_context = tokenizer.as_ref().and_then(PromptTokenizer::stated_max_length);
        let columns: Vec<String> = model.recorded(Key::Columns)?.unwrap_or_default();
        let stepper = Stepper::new(decoder, options, config.context, usual_context);
        Ok(Self(Arc::new(Shared {
            stepper: stepper.map_err(|error| model.naming_file(error))?,
            encoder,
            opening,
            end_tokens: config.all_end_tokens(tokenizer.as_ref()),
            tokenizer: tokenizer.map(Arc::new),
            was_taught_raw: columns == ["text"] || columns == ["prompt", "completion"],
            rng: Mutex::new(Rng::with_seed(options.seed)),
            run_count: AtomicU64::new(0),
            turn: Mutex::default(),
            warnings: Mutex::default(),
        })))
    }

    /// The prompts in the rows of `data`, and a note on how they were read.
    pub fn read_prompts(data: &Data, model: &Model) -> Result<(Vec<Prompt>, String)> {
        let TablePrompts { prompts, note, .. } = data.prompts(model)?;
        Ok((prompts, note))
    }

    /// Describes the step that adds a second token, with each kernel's time.
    pub fn profile(&self) -> Result<Plan> {
        let stepper = &self.0.stepper;
        let run = self.new_run_id();
        let encodings = self.encodings(&vec![&[0][..]; stepper.batch_size(1)])?;
        let mut profile = PlanInfo::default();
        for len in 1..=2 {
            let rows = vec![vec![0; len]; stepper.batch_size(1)];
            stepper.next_logits(run, &rows, &encodings, Some(&mut profile))?;
        }
        Ok(Plan::new(profile))
    }
}

/// One batch's place in the model.
struct Run {
    id: RunId,
    batch_size: usize,
    /// What an encoder has made of the batch.
    encodings: Vec<NamedTensor>,
}

impl Generator {
    fn start_run(
        &self,
        batch: &[Sequence],
        batch_size: usize,
        rules: &Rules,
        usage: &mut Usage,
    ) -> Result<Run> {
        usage.prompt_tokens += batch.iter().map(Sequence::input_len).sum::<usize>();
        let longest = batch.iter().map(Sequence::prompt_len).max().unwrap_or(1);
        let usual_room = if self.0.encoder.is_some() { 0 } else { REPLY_ROOM };
        let room = rules.decoding.max_tokens.unwrap_or(options::DEFAULT_MAX_TOKENS).min(usual_room);
        self.0.stepper.prepare(batch_size, (longest + room).min(rules.context))?;

        let started = Instant::now();
        let sources = batch.iter().map(|sequence| &sequence.source[..]).cycle();
        let encodings = self.encodings(&Vec::from_iter(sources.take(batch_size)))?;
        usage.prompt_time += started.elapsed();
        Ok(Run { id: self.new_run_id(), batch_size, encodings })
    }

    /// What the encoder makes of `sources`, if there is one.
    fn encodings(&self, sources: &[&[u32]]) -> Result<Vec<NamedTensor>> {
        match &self.0.encoder {
            Some(encoder) => encoder.run(&encoder.inputs_for(sources)?),
            None => Ok(Vec::new()),
        }
    }

    fn run_to_end(
        &self,
        run: &Run,
        batch: &mut [Sequence],
        rules: &Rules,
        usage: &mut Usage,
    ) -> Result<()> {
        let mut interrupts = InterruptPoller::start();
        while self.step(run, batch, rules, usage)? {
            // A handler of the user's must wait, since it may call this generator.
            interrupts.check(InterruptPoint::Commit)?;
        }
        Ok(())
    }

    fn next_logits(&self, run: &Run, rows: &[Vec<u32>]) -> Result<Tensor> {
        let logits = self.0.stepper.next_logits(run.id, rows, &run.encodings, None)?;
        if logits.dtype() == DType::F32 { Ok(logits) } else { logits.view().cast(DType::F32) }
    }

    fn new_run_id(&self) -> RunId {
        RunId(self.0.run_count.fetch_add(1, Ordering::Relaxed))
    }

    /// Runs the model once more for `batch`. Returns false instead if all its replies have ended.
    fn step(
        &self,
        run: &Run,
        batch: &mut [Sequence],
        rules: &Rules,
        usage: &mut Usage,
    ) -> Result<bool> {
        let Some(len) = decoding::next_length(batch) else { return Ok(false) };
        let stepper = &self.0.stepper;
        let started = Instant::now();
        let logits = self.next_logits(run, &decoding::rows(batch, len, run.batch_size))?;
        let rows = logits.as_slice()?.chunks(stepper.vocabulary);
        let chosen =
            decoding::advance(batch, len, rows, rules).inspect_err(|_| stepper.discard_cache())?;
        usage.add_step(&chosen, started.elapsed());

        if batch.iter().any(|sequence| sequence.ending == Some(Ending::Context)) {
            self.warn(format!(
                "a reply was cut where the model's context of {} tokens ends",
                rules.context
            ));
        }
        Ok(true)
    }

    fn warn(&self, warning: String) {
        let mut warnings = self.0.warnings.lock().unwrap_or_else(PoisonError::into_inner);
        if !warnings.contains(&warning) {
            warnings.push(warning);
        }
    }
}

impl Trainer {
    /// The reply to `prompt` with the current weights. It needs the feature `text`.
    ///
    /// Each call compiles them anew, so for many prompts make a [`Generator`] from
    /// [`to_model`](Self::to_model).
    pub fn generate(&self, prompt: impl Into<Prompt>, decoding: &Decoding) -> Result<Reply> {
        self.generator(GeneratorOptions::new())?.generate(prompt, decoding)
    }

    /// For the Python package: a generator with the current weights, on the trainer's device.
    #[doc(hidden)]
    pub fn generator(&self, options: GeneratorOptions) -> Result<Generator> {
        Generator::uncompiled(&self.to_model()?, &options.options(|_| self.inference_options()))
    }
}

impl fmt::Debug for Generator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Generator")
            .field("context", &self.0.stepper.context)
            .finish_non_exhaustive()
    }
}
