//! Turns a decoder's KV cache from inputs and outputs into state that is written in place.
//!
//! As exported, a decoder takes each layer's past keys and values, joins the new ones to them, and
//! returns the result. So each token has new shapes, which need a new plan, and copies the whole cache.
//! Here each cache becomes a slot of state with room for a *capacity* of tokens, and one more slot counts
//! those in use:
//!
//! ```text
//! present = Concat(past, new)    ->    next cache = DynamicUpdate(cache, length, new)
//!                                      next length = length + tokens
//! ```
//!
//! Attention reads the whole slot, under a mask that rules out the keys beyond the length. `padding.rs`
//! does the same for all else whose shape grew with the cache, so one plan serves every length.
//!
//! All sequences of a batch have the same length, so `inputs.rs` can make the mask and the positions.
//! A decoder that was exported without a cache first gets one from `causal.rs`, and so does that of an
//! encoder-decoder, once `encoder.rs` has parted the two.

mod causal;
mod encoder;
mod inputs;
mod lengths;
mod padding;
mod switches;

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Dim, Entry, Graph, Op, Port, Program, Result, StateSlot, StateUpdate,
    TensorType, Val, ValueId, bail, ensure,
};

pub use self::inputs::{DecoderInputs, TableSizes};
use self::inputs::{InputSizes, with_last_logits};
use self::lengths::{Lengths, Substitution};
use self::padding::{Padder, padded_shape, write_at};
use super::{DEAD_TOKENS, Passes};

/// The name of the slot that counts the tokens in the cache.
const LENGTH: &str = "the length of the KV cache";

/// How large a decoder's cache is to be.
pub struct KvCache<'a> {
    /// Which of its inputs are what.
    pub inputs: &'a DecoderInputs,
    /// The number of sequences.
    pub batch_size: usize,
    /// The most tokens of a sequence. A run that would pass it fails, and changes nothing.
    pub capacity: usize,
    /// Whether the logits of the last position are the only result. Otherwise it is all outputs but
    /// the caches.
    pub gives_only_last_logits: bool,
}

/// A decoder that keeps its KV cache.
pub struct CachingDecoder {
    /// Its one entry adds the given tokens to the cache. Each cache's slot has the name of its input.
    pub program: Program,
    /// The slot with the number of tokens in the cache, an int64 of rank 0. A smaller number takes the
    /// last tokens back. Their keys and values stay in the slots, where they do no harm if finite.
    pub length_slot: usize,
    /// The lengths at which all earlier tokens must be run again, in a run that is at least as long.
    pub switches: Vec<usize>,
}

/// How a layer extends one of its caches.
struct Extension {
    /// The result of the Concat.
    present: ValueId,
    axis: usize,
}

impl KvCache<'_> {
    /// Rewrites an imported model, and [prepares](Passes::prepare) it with `passes`.
    pub fn keep_in_state(&self, mut program: Program, passes: &Passes) -> Result<CachingDecoder> {
        ensure!(program.entries.len() == 1, Internal, "a decoder has one entry");
        let has_room = self.batch_size > 0 && self.capacity > 0;
        ensure!(has_room, Options, "a KV cache needs a batch size and a capacity of at least 1");

        // No token is padding, and looking for those would read the mask of all positions.
        let mut passes = passes.clone();
        passes.set(DEAD_TOKENS, false)?;

        let [_, new] = self.inputs.token_axes(&program)?;
        let has_cache = !self.inputs.past.is_empty();
        let takes_any_length = new.is_symbol() || (has_cache && new == Dim::ONE);
        ensure!(takes_any_length, Unsupported, "it takes exactly {new} tokens");
        let lengths = Lengths { past: Dim::symbol("cached tokens"), new, capacity: self.capacity };
        let switches = switches::length_switches(&program)?;
        let batch = self.batch_size.into();
        let sizes = if has_cache {
            InputSizes { batch, past: lengths.past, new }
        } else {
            InputSizes { batch, past: Dim::ZERO, new: lengths.past + new }
        };

        // The patterns come after this, since they then see that the mask has as many keys as the cache.
        let symbols = self.inputs.symbols(&program, sizes)?;
        program = Substitution::new(Some(lengths), symbols).apply_to(program)?;
        program = self.inputs.with_made_inputs(&program, sizes.past)?;
        let mut past = self.inputs.past.clone();
        if !has_cache {
            program.entries[0].outputs.truncate(1);
            let cached =
                causal::add_cache(&passes.prepare(program)?, &self.inputs.tokens, lengths)?;
            program = cached.program;
            past = cached.past;
        }
        if self.gives_only_last_logits {
            program = with_last_logits(&program)?;
        }
        Ok(CachingDecoder { switches, ..self.pad(passes.prepare(program)?, &past, lengths)? })
    }

    /// Gives each axis that grows with the cache its full length, and moves the caches into state.
    fn pad(&self, old: Program, past: &[String], lengths: Lengths) -> Result<CachingDecoder> {
        let builder = Builder::default();
        let mut program = ProgramBuilder::new(&builder);
        // What stands for each input of the old graph.
        let mut inputs = HashMap::new();
        for slot in &old.state {
            inputs.insert(slot.port.value, program.add_state(slot.clone()));
        }

        let length_slot = program.state.len();
        let length = program.add_zeroed_state(LENGTH, TensorType::new(DType::I64, []));
        let next_length = length + builder.dim_value(lengths.new);
        let message = format!("the KV cache has room for only {} tokens", self.capacity);
        let fits = !length.less(0.0) & next_length.at_most(builder.dim_value(self.capacity.into()));
        let past_len = length.provided(fits, message);
        let mut updates = old.entries[0].updates.clone();

        let mut caches = HashMap::new();
        for port in &old.feeds {
            let padded = port.ty.with_shape(padded_shape(lengths, &port.ty.shape)?);
            if !past.contains(&port.name) {
                inputs.insert(port.value, program.add_feed(&port.name, padded));
                continue;
            }
            let Extension { present, axis } = extension_of(&old.graph, port, lengths)?;
            updates.push(StateUpdate { slot: program.state.len(), value: present });
            let mut ty = padded.clone();
            ty.shape[axis] = self.capacity.into();
            let cache = program.add_zeroed_state(&port.name, ty);
            inputs.insert(port.value, cache.narrow(axis, 0, padded.shape[axis]));
            caches.insert(present, cache);
        }

        let padder = Padder { graph: &old.graph, lengths, past_len };
        let mut results = Vec::new();
        for (position, &output) in old.entries[0].outputs.iter().enumerate() {
            let is_wanted = position == 0 || !self.gives_only_last_logits;
            if is_wanted && !caches.contains_key(&output) {
                let ty = old.graph.ty(output);
                let grows = padder.any_grows(&ty.shape);
                ensure!(!grows, Unsupported, "an output of type {ty} grows with the KV cache");
                results.push(output);
            }
        }
        let output_count = results.len();
        results.extend(updates.iter().map(|update| update.value));

        let mut source = old.graph.clone();
        source.outputs = results;
        let inputs: Vec<_> = source.inputs.iter().map(|input| inputs[input]).collect();
        let mut results = builder.replay(&source, &inputs, |node, operands| {
            match (&node.op, caches.get(&node.outputs[0])) {
                (&Op::Concat(axis), Some(&cache)) => {
                    // Too many tokens would otherwise fail in binding, before the check can say why.
                    let fitting = lengths.new.minimum(self.capacity.into());
                    Ok(vec![write_at(cache, axis, past_len, operands[1].narrow(axis, 0, fitting))])
                }
                _ => padder.rewrite(node, operands).map_err(|error| node.origin.blame(error)),
            }
        })?;

        let next_state = results.split_off(output_count);
        for (update, next) in updates.iter_mut().zip(next_state) {
            update.value = next.id;
        }
        updates.push(StateUpdate { slot: length_slot, value: next_length.id });
        let entry = Entry {
            outputs: results.iter().map(|result| result.id).collect(),
            updates,
            ..old.entries[0].clone()
        };
        Ok(CachingDecoder { program: program.finish(entry)?, length_slot, switches: Vec::new() })
    }
}

/// The inputs of a program whose graph is being built.
struct ProgramBuilder<'b> {
    builder: &'b Builder,
    feeds: Vec<Port>,
    state: Vec<StateSlot>,
}

impl<'b> ProgramBuilder<'b> {
    fn new(builder: &'b Builder) -> Self {
        Self { builder, feeds: Vec::new(), state: Vec::new() }
    }

    fn add_feed(&mut self, name: &str, ty: TensorType) -> Val<'b> {
        let input = self.builder.input(ty.clone());
        self.feeds.push(Port { name: name.into(), ty, value: input.id });
        input
    }

    /// Adds a slot of another program.
    fn add_state(&mut self, mut slot: StateSlot) -> Val<'b> {
        let input = self.builder.input(slot.port.ty.clone());
        slot.port.value = input.id;
        self.state.push(slot);
        input
    }

    fn add_zeroed_state(&mut self, name: &str, ty: TensorType) -> Val<'b> {
        let input = self.builder.input(ty.clone());
        let port = Port { name: name.into(), ty, value: input.id };
        self.state.push(StateSlot { port, initial: None, layout_of: None, is_frozen: false });
        input
    }

    /// Copies `old`, and returns its entry. A feed stays one unless `make` gives a value for it.
    fn inline(&mut self, old: &Program, make: impl Fn(&Port) -> Option<Val<'b>>) -> Result<Entry> {
        let mut inputs = HashMap::new();
        for port in &old.feeds {
            let value = make(port).unwrap_or_else(|| self.add_feed(&port.name, port.ty.clone()));
            inputs.insert(port.value, value);
        }
        for slot in &old.state {
            inputs.insert(slot.port.value, self.add_state(slot.clone()));
        }
        let inputs: Vec<_> = old.graph.inputs.iter().map(|input| inputs[input]).collect();

        let mut entry = old.entries[0].clone();
        let updated = entry.updates.iter_mut().map(|update| &mut update.value);
        let results: Vec<_> = entry.outputs.iter_mut().chain(updated).collect();
        let mut source = old.graph.clone();
        source.outputs = results.iter().map(|result| **result).collect();
        for (result, copy) in results.into_iter().zip(self.builder.inline(&source, &inputs)?) {
            *result = copy.id;
        }
        Ok(entry)
    }

    /// The program with `entry`, which takes all feeds.
    fn finish(self, mut entry: Entry) -> Result<Program> {
        let Self { builder, feeds, state } = self;
        entry.feeds = (0..feeds.len()).collect();
        // This drops the nodes that the entry does not need.
        Program { graph: builder.finish(&[])?, feeds, state, entries: vec![entry] }.rewritten(Ok)
    }
}

/// Finds the Concat that joins the new tokens to the cache `past`.
fn extension_of(graph: &Graph, past: &Port, lengths: Lengths) -> Result<Extension> {
    for node in graph.nodes() {
        if let [first, new] = node.inputs[..]
            && let Op::Concat(axis) = node.op
            && first == past.value
            && past.ty.shape[axis] == lengths.past
            && graph.ty(new).shape[axis] == lengths.new
            && graph.outputs.contains(&node.outputs[0])
        {
            return Ok(Extension { present: node.outputs[0], axis });
        }
    }
    bail!(
        Unsupported,
        "the KV cache cannot be kept in place, because no output is '{}' followed by the new tokens",
        past.name
    )
}
