//! Runs a decoder: from some sequences of tokens to the logits that follow each.
//!
//! The KV cache is state of the engine, so its size is compiled in. A call that needs more room, or
//! has another number of sequences, compiles the model again.

use std::sync::{Mutex, PoisonError};

use whaam_compile::{CachingDecoder, DecoderInputs, KvCache, PlanInfo};
use whaam_edit::{DECODER_TOKENS, Decoder, DecoderRole, no_decoder};
use whaam_ir::{DType, Program, Tensor, ensure};
use whaam_runtime::{Engine, InterruptPoint, InterruptPoller};

use crate::task::language_model::is_hidden_state;
use crate::tensor::{NamedTensor, as_engine_feed};
use crate::{Error, ErrorKind, Model, Options, Result};

const RUN: usize = 0;
/// The room of a new cache. Its memory is touched only as it fills, but each token reads its mask.
const LEAST_CAPACITY: usize = 1024;
/// The same for an encoder-decoder, whose replies are short and have no prompt before them.
const LEAST_CAPACITY_AFTER_ENCODER: usize = 128;
/// A long prompt runs in parts of this many tokens, which bounds its workspace.
const PROMPT_CHUNK: usize = 256;
/// The most sequences that run at once.
const BATCH_SIZE: usize = 8;

/// What tells one run of decoding from the others that share a model.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct RunId(pub u64);

pub(super) struct Stepper {
    /// The model as it was imported.
    program: Program,
    inputs: DecoderInputs,
    options: Options,
    token_dtype: DType,
    fixed_batch_size: Option<usize>,
    /// The number of tokens in each run, if the model fixes it.
    fixed_length: Option<usize>,
    pub vocabulary: usize,
    /// The most tokens in a sequence, if anything limits it.
    pub context: Option<usize>,
    compiled: Mutex<Option<Compiled>>,
    /// Why the whole sequence is run for each token, until the user has been told.
    uncached_reason: Mutex<Option<Error>>,
}

struct Compiled {
    engine: Box<dyn Engine>,
    /// Without one, the engine takes whole sequences, in a batch of any size.
    cache: Option<Cache>,
}

struct Cache {
    batch_size: usize,
    capacity: usize,
    length_slot: usize,
    /// See [`CachingDecoder::switches`].
    switches: Vec<usize>,
    /// The run whose tokens it holds, and how many of them.
    owner: Option<RunId>,
    length: usize,
}

/// A decoder's program, with what its inputs and its output are.
pub(super) struct ImportedDecoder {
    pub program: Program,
    pub inputs: DecoderInputs,
    pub logits: String,
}

impl ImportedDecoder {
    /// For a model that is nothing but a decoder.
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let decoder = Decoder::read(&model.document).map_err(|error| model.naming_file(error))?;
        let names = |role| decoder.names(role);
        let inputs = DecoderInputs {
            tokens: names(DecoderRole::Tokens).next().unwrap_or_default(),
            attention_mask: names(DecoderRole::Mask).next(),
            positions: names(DecoderRole::Positions)
                .chain(names(DecoderRole::CachePositions))
                .collect(),
            past: names(DecoderRole::Past).collect(),
        };
        let mut outputs = model.output_names();
        outputs.retain(|name| *name != decoder.logits && !inputs.past.is_empty());
        outputs.insert(0, decoder.logits.clone());
        let model =
            model.derived(decoder.for_generation(model.document.clone())?, model.table.clone());
        let program = options.import_to_generate(model, &outputs)?;
        Ok(Self { program, inputs, logits: decoder.logits })
    }
}

impl Stepper {
    /// `stated_context` is from the model's settings, and `usual_context` counts if nothing else says.
    pub fn new(
        decoder: ImportedDecoder,
        options: &Options,
        stated_context: Option<usize>,
        usual_context: Option<usize>,
    ) -> Result<Self> {
        let ImportedDecoder { program, inputs, logits: output } = decoder;
        let tables = inputs.table_sizes(&program);
        let logits = program.graph.ty(program.entries[0].outputs[0]);
        let is_scores = logits.dtype.is_float() && !is_hidden_state(&output);
        let width = if is_scores && logits.rank() == 3 { logits.shape[2].size() } else { None };
        // A few of the tokens that a model reads may be ones that it never writes.
        let covers_tokens = |width: &usize| tables.tokens.is_none_or(|rows| *width > rows / 2);
        let Some(vocabulary) = width.filter(covers_tokens) else {
            return Err(no_decoder(format_args!(
                "its output '{output}' is {logits}, which is not logits over its vocabulary for each position"
            )));
        };

        let [batch, length] = inputs.token_axes(&program)?;
        let fixed_length = length.size();
        // With a cache, one token at a time is no limit.
        let length_limit =
            if inputs.past.is_empty() || fixed_length != Some(1) { fixed_length } else { None };
        let limits = [stated_context, tables.positions, length_limit];
        let token_port = program.feeds.iter().find(|port| port.name == inputs.tokens);
        Ok(Self {
            token_dtype: token_port.map_or(DType::I64, |port| port.ty.dtype),
            program,
            inputs,
            options: options.for_generation(),
            fixed_batch_size: batch.size(),
            fixed_length,
            vocabulary,
            context: limits.into_iter().flatten().min().or(usual_context),
            compiled: Mutex::default(),
            uncached_reason: Mutex::default(),
        })
    }

    /// How many sequences run at once, when there are `count`.
    pub fn batch_size(&self, count: usize) -> usize {
        self.fixed_batch_size.unwrap_or(count.min(BATCH_SIZE)).max(1)
    }

    /// Says once that no cache is used, if that is so.
    pub fn take_warning(&self) -> Option<String> {
        let reason = self.uncached_reason.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        Some(format!(
            "the whole sequence is run again for each token, since no KV cache can be kept: {reason}"
        ))
    }

    /// Compiles now what `batch_size` sequences of `len` tokens will need.
    pub fn prepare(&self, batch_size: usize, len: usize) -> Result<()> {
        self.with_compiled(batch_size, len, |_| Ok(()))
    }

    /// The logits after each of `rows`, which have the same length, as `[rows, 1, vocabulary]`. In one
    /// `run`, each call's rows go on from those of the call before. `encodings` are an encoder's.
    pub fn next_logits(
        &self,
        run: RunId,
        rows: &[Vec<u32>],
        encodings: &[NamedTensor],
        mut profile: Option<&mut PlanInfo>,
    ) -> Result<Tensor> {
        let len = rows[0].len();
        self.with_compiled(rows.len(), len, |Compiled { engine, cache }| {
            let Some(cache) = cache else {
                let tokens = self.tokens(rows, 0, self.fixed_length.unwrap_or(len))?;
                let real_tokens = Tensor::new(&[len as i64], &[])?;
                let mut feed = as_engine_feed(encodings);
                feed.push((&self.inputs.tokens, tokens.view()));
                feed.push((DecoderInputs::REAL_TOKENS, real_tokens.view()));
                return Ok(engine.run(RUN, &feed, profile)?.swap_remove(0));
            };

            let last_switch = cache.switches.iter().copied().filter(|&switch| switch <= len).max();
            let least_length = last_switch.unwrap_or(0);
            if cache.owner != Some(run) || !(least_length..len).contains(&cache.length) {
                engine.write_state(vec![(cache.length_slot, Tensor::new(&[0_i64], &[])?)])?;
                cache.owner = Some(run);
                cache.length = 0;
            }
            let mut interrupts = InterruptPoller::start();
            loop {
                let chunk = PROMPT_CHUNK.max(least_length.saturating_sub(cache.length));
                let count = self.fixed_length.unwrap_or(chunk).min(len - cache.length);
                let tokens = self.tokens(rows, cache.length, count)?;
                let mut feed = as_engine_feed(encodings);
                feed.push((&self.inputs.tokens, tokens.view()));
                let mut outputs = engine.run(RUN, &feed, profile.as_deref_mut())?;
                cache.length += count;
                if cache.length == len {
                    return Ok(outputs.swap_remove(0));
                }
                interrupts.check(InterruptPoint::Commit)?;
            }
        })
    }

    /// Lets go of the cache, since a NaN in it would reach later runs.
    pub fn discard_cache(&self) {
        *self.compiled.lock().unwrap_or_else(PoisonError::into_inner) = None;
    }

    /// The `count` tokens of each row from `start` on, padded with zeros.
    fn tokens(&self, rows: &[Vec<u32>], start: usize, count: usize) -> Result<Tensor> {
        let mut ids = Vec::new();
        for row in rows {
            let padded = row[start..].iter().copied().chain(std::iter::repeat(0));
            ids.extend(padded.take(count).map(i128::from));
        }
        Tensor::from_integers(self.token_dtype, &[rows.len(), count], ids)
    }

    fn with_compiled<R>(
        &self,
        batch_size: usize,
        len: usize,
        work: impl FnOnce(&mut Compiled) -> Result<R>,
    ) -> Result<R> {
        let mut kept = self.compiled.lock().unwrap_or_else(PoisonError::into_inner);
        let fits = |cache: &Cache| cache.batch_size == batch_size && cache.capacity >= len;
        // The old engine goes first, so that the two are never in memory together.
        let compiled = match kept.take().filter(|compiled| compiled.cache.as_ref().is_none_or(fits))
        {
            Some(compiled) => compiled,
            None => self.compile(batch_size, len)?,
        };
        work(kept.insert(compiled))
    }

    fn compile(&self, batch_size: usize, len: usize) -> Result<Compiled> {
        let has_encoder = self.inputs.tokens == DECODER_TOKENS;
        let least = if has_encoder { LEAST_CAPACITY_AFTER_ENCODER } else { LEAST_CAPACITY };
        let capacity = len.max(least).next_power_of_two().min(self.context.unwrap_or(usize::MAX));
        ensure!(len <= capacity, Internal, "{len} tokens are beyond the context");
        let passes = self.options.passes()?;
        let wanted =
            KvCache { inputs: &self.inputs, batch_size, capacity, gives_only_last_logits: true };

        let compiled = match wanted.keep_in_state(self.program.clone(), &passes) {
            Ok(CachingDecoder { program, length_slot, switches }) => {
                let cache =
                    Cache { batch_size, capacity, length_slot, switches, owner: None, length: 0 };
                Compiled { engine: self.options.compile(program)?, cache: Some(cache) }
            }
            Err(reason) if matches!(reason.kind(), ErrorKind::Unsupported | ErrorKind::Model) => {
                if self.fixed_length == Some(1) && !self.inputs.past.is_empty() {
                    return Err(reason.within(
                        "the model takes one token at a time, and its cache cannot be kept",
                    ));
                }
                let program = self.inputs.without_cache(self.program.clone())?;
                let engine = self.options.prepare_and_compile(program)?;
                *self.uncached_reason.lock().unwrap_or_else(PoisonError::into_inner) = Some(reason);
                Compiled { engine, cache: None }
            }
            Err(error) => return Err(error),
        };
        compiled.engine.prepare(RUN)?;
        Ok(compiled)
    }
}
