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

mod lengths;
mod padding;

use std::collections::HashMap;

use whaam_ir::{
    Builder, DType, Dim, Entry, Graph, Op, Port, Program, Result, StateSlot, StateUpdate,
    TensorType, Val, ValueId, bail, ensure, error,
};

use self::lengths::{Lengths, Substitution};
use self::padding::{Padder, padded_shape, write_at};
use super::Passes;

/// The name of the slot that counts the tokens in the cache.
const LENGTH: &str = "the length of the KV cache";

/// Which inputs of a decoder are what, and how large its cache is to be.
pub struct KvCache<'a> {
    /// The input whose first two axes are the batch and the new tokens.
    pub tokens: &'a str,
    /// The input of shape `[batch, past and new tokens]`, if there is one. It stays an input, whose
    /// second axis then has the capacity. What it holds beyond the tokens so far is ignored.
    pub attention_mask: Option<&'a str>,
    /// The inputs for the past keys and values. The first axis of each is the batch, and its one other
    /// open axis the past tokens.
    pub past: Vec<&'a str>,
    /// The number of sequences.
    pub batch_size: usize,
    /// The most tokens of a sequence. A run that would pass it fails, and changes nothing.
    pub capacity: usize,
}

/// A decoder that keeps its KV cache.
pub struct CachingDecoder {
    /// Its one entry adds the given tokens to the cache. Each cache's slot has the name of its input.
    pub program: Program,
    /// For each output of that entry, its position among the original's. The caches are left out.
    pub outputs: Vec<usize>,
    /// The slot with the number of tokens in the cache, an int64 of rank 0. A smaller number takes the
    /// last tokens back. Their keys and values stay in the slots, where they do no harm if finite.
    pub length_slot: usize,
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
        ensure!(!self.past.is_empty(), Model, "the model has no inputs for a KV cache");
        let has_room = self.batch_size > 0 && self.capacity > 0;
        ensure!(has_room, Options, "a KV cache needs a batch size and a capacity of at least 1");

        let tokens = feed(&program, self.tokens)?;
        let [_, new, ..] = tokens.ty.shape[..] else {
            bail!(
                Model,
                "input '{}': expected a batch of tokens, found {}",
                tokens.name,
                tokens.ty
            );
        };
        let first_past = feed(&program, self.past[0])?;
        let past = first_past.ty.shape[past_axis(first_past)?];
        let is_apart = past != new;
        ensure!(is_apart, Model, "the past and the new tokens both have the length {past}");
        let lengths = Lengths { past, new, capacity: self.capacity };

        // The patterns come after this, since they then see that the mask has as many keys as the cache.
        let mut substitution = Substitution::new(lengths, self.known_symbols(&program, lengths)?);
        program =
            program.rewritten(|graph| graph.with_dims(&mut |dim| Ok(substitution.apply(dim))))?;
        for port in &mut program.feeds {
            port.ty = program.graph.ty(port.value).clone();
        }
        self.pad(passes.prepare(program)?, lengths)
    }

    /// What the inputs' symbols stand for, in terms of the batch size and `lengths`.
    fn known_symbols(&self, program: &Program, lengths: Lengths) -> Result<HashMap<Dim, Dim>> {
        let mut symbols = HashMap::new();
        let mut expect = |port: &Port, axis: usize, value: Dim| {
            let declared = port.ty.shape.get(axis).copied();
            let fits = match declared {
                Some(dim) if dim.is_symbol() => *symbols.entry(dim).or_insert(value) == value,
                _ => declared == Some(value),
            };
            let Port { name, ty, .. } = port;
            ensure!(fits, Model, "input '{name}': expected {value} along axis {axis}, found {ty}");
            Ok(())
        };

        let batch_size = Dim::from(self.batch_size);
        let tokens = feed(program, self.tokens)?;
        expect(tokens, 0, batch_size)?;
        expect(tokens, 1, lengths.new)?;
        for name in &self.past {
            let port = feed(program, name)?;
            expect(port, 0, batch_size)?;
            expect(port, past_axis(port)?, lengths.past)?;
        }
        if let Some(name) = self.attention_mask {
            let port = feed(program, name)?;
            expect(port, 0, batch_size)?;
            expect(port, 1, lengths.past + lengths.new)?;
        }
        Ok(symbols)
    }

    /// Gives each axis that grows with the cache its full length, and moves the caches into state.
    fn pad(&self, old: Program, lengths: Lengths) -> Result<CachingDecoder> {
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
            if !self.past.contains(&port.name.as_str()) {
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
        let mut kept_outputs = Vec::new();
        let mut results = Vec::new();
        for (position, &output) in old.entries[0].outputs.iter().enumerate() {
            if !caches.contains_key(&output) {
                let ty = old.graph.ty(output);
                let grows = padder.any_grows(&ty.shape);
                ensure!(!grows, Unsupported, "an output of type {ty} grows with the KV cache");
                kept_outputs.push(position);
                results.push(output);
            }
        }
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

        let next_state = results.split_off(kept_outputs.len());
        for (update, next) in updates.iter_mut().zip(next_state) {
            update.value = next.id;
        }
        updates.push(StateUpdate { slot: length_slot, value: next_length.id });
        let entry = Entry {
            feeds: (0..program.feeds.len()).collect(),
            outputs: results.iter().map(|result| result.id).collect(),
            updates,
            evaluates: old.entries[0].evaluates,
        };
        Ok(CachingDecoder { program: program.finish(entry)?, outputs: kept_outputs, length_slot })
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

    fn finish(self, entry: Entry) -> Result<Program> {
        let Self { builder, feeds, state } = self;
        // This drops the nodes that the entry does not need.
        Program { graph: builder.finish(&[])?, feeds, state, entries: vec![entry] }.rewritten(Ok)
    }
}

fn feed<'p>(program: &'p Program, name: &str) -> Result<&'p Port> {
    let port = program.feeds.iter().find(|port| port.name == name);
    port.ok_or_else(|| error!(Model, "the model has no input '{name}'"))
}

/// The axis of a cache's input that runs over the past tokens.
fn past_axis(port: &Port) -> Result<usize> {
    let Port { name, ty, .. } = port;
    let open_axes: Vec<_> = (1..ty.rank()).filter(|&axis| ty.shape[axis].is_symbol()).collect();
    let [axis] = open_axes[..] else {
        bail!(Model, "input '{name}': expected one open axis after the batch, found {ty}");
    };
    Ok(axis)
}

/// Finds the Concat that joins the new tokens to the cache `past`.
fn extension_of(graph: &Graph, past: &Port, lengths: Lengths) -> Result<Extension> {
    let axis = past_axis(past)?;
    for node in graph.nodes() {
        if let [first, new] = node.inputs[..]
            && node.op == Op::Concat(axis)
            && first == past.value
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
