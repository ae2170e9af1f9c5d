//! Makes a decoder's mask and positions inside its graph, so that it takes only tokens.
//!
//! No sequence is padded, so the mask is all ones, and the positions go on from the past tokens.

use std::collections::HashMap;

use whaam_ir::{
    Binary, Builder, DType, Dim, Op, Port, Program, Result, TensorType, Val, bail, ensure, error,
};

use super::ProgramBuilder;
use super::lengths::Substitution;
use crate::analysis::ValueTable;

/// Which inputs of a decoder are what. Its first output is the logits, as `[batch, tokens, vocabulary]`.
#[derive(Clone, Debug)]
pub struct DecoderInputs {
    /// The input whose first two axes are the batch and the new tokens.
    pub tokens: String,
    /// The input of shape `[batch, past and new tokens]`.
    pub attention_mask: Option<String>,
    /// The inputs for the new tokens' positions, with or without an axis for the batch.
    pub positions: Vec<String>,
    /// The inputs for the past keys and values, each with the batch as its first axis.
    pub past: Vec<String>,
}

/// The numbers of rows in the tables that a decoder looks things up in.
#[derive(Clone, Copy, Debug, Default)]
pub struct TableSizes {
    /// Of the embeddings of tokens.
    pub tokens: Option<usize>,
    /// Of the shortest one with a row for each position, which no sequence can be longer than.
    pub positions: Option<usize>,
}

/// What a tensor of integers counts.
#[derive(Clone, Copy, PartialEq)]
enum Counts {
    Other,
    Tokens,
    Positions,
}

/// The lengths that a decoder's inputs are given.
#[derive(Clone, Copy)]
pub(super) struct InputSizes {
    pub batch: Dim,
    pub past: Dim,
    pub new: Dim,
}

impl DecoderInputs {
    /// The input of a program from [`without_cache`](Self::without_cache) that says how many of the
    /// tokens are real, as an int64 of rank 0. The others are padding on the right.
    pub const REAL_TOKENS: &str = "the number of real tokens";

    /// What the tables in `program` allow.
    pub fn table_sizes(&self, program: &Program) -> TableSizes {
        let graph = &program.graph;
        let mut counts = ValueTable::new(graph, Counts::Other);
        for port in &program.feeds {
            if port.name == self.tokens {
                counts[port.value] = Counts::Tokens;
            } else if self.positions.contains(&port.name) {
                counts[port.value] = Counts::Positions;
            }
        }

        let mut sizes = TableSizes::default();
        for node in graph.nodes() {
            let output = node.outputs[0];
            let first = node.inputs.first().map_or(Counts::Other, |&input| counts[input]);
            let mut position_rows = None;
            match &node.op {
                Op::Iota(len) if len.known().is_none() => counts[output] = Counts::Positions,
                Op::Reshape(_) | Op::Broadcast(_) | Op::Cast(_) => counts[output] = first,
                Op::Binary(Binary::Add | Binary::Mul)
                    if node.inputs.iter().any(|&input| counts[input] == Counts::Positions) =>
                {
                    counts[output] = Counts::Positions;
                }
                Op::CheckIndex { len, .. } if first == Counts::Tokens => sizes.tokens = len.size(),
                Op::CheckIndex { len, .. } if first == Counts::Positions => {
                    position_rows = len.size();
                }
                Op::Slice(span) if span.len.known().is_none() => {
                    position_rows = graph.ty(node.inputs[0]).shape[span.axis].size();
                }
                _ => {}
            }
            // An axis of length 1 is only there to be broadcast.
            if let Some(rows @ 2..) = position_rows {
                sizes.positions = Some(sizes.positions.map_or(rows, |least| least.min(rows)));
            }
        }
        sizes
    }

    /// A program that takes whole sequences, and gives the logits after their last real token.
    pub fn without_cache(&self, program: Program) -> Result<Program> {
        let [batch, new] = self.token_axes(&program)?;
        let symbols = self.symbols(&program, InputSizes { batch, past: Dim::ZERO, new })?;
        let old = Substitution::new(None, symbols).apply_to(program)?;

        let builder = Builder::default();
        let mut program = ProgramBuilder::new(&builder);
        let real_tokens = program.add_feed(Self::REAL_TOKENS, TensorType::new(DType::I64, []));
        let is_padded = new.known().is_some();
        let mut entry = program.inline(&old, |port| {
            let ty = &port.ty;
            if self.past.contains(&port.name) {
                Some(builder.full(ty, 0.0))
            } else if is_padded && self.attention_mask.as_ref() == Some(&port.name) {
                Some(builder.positions(&ty.shape, 1).less(real_tokens).cast(ty.dtype))
            } else {
                self.made(&builder, port, Dim::ZERO)
            }
        })?;

        let logits = builder.val(entry.outputs[0]);
        let mut last = last_position(logits);
        if is_padded && logits.dim(1) == new {
            last = logits.gather(1, (real_tokens - 1.0).unsqueeze(0));
        }
        entry.outputs = vec![last.id];
        program.finish(entry)
    }

    /// `old` without its inputs for the mask and the positions, after `past` tokens.
    pub(super) fn with_made_inputs(&self, old: &Program, past: Dim) -> Result<Program> {
        let builder = Builder::default();
        let mut program = ProgramBuilder::new(&builder);
        let entry = program.inline(old, |port| self.made(&builder, port, past))?;
        program.finish(entry)
    }

    fn made<'b>(&self, builder: &'b Builder, port: &Port, past: Dim) -> Option<Val<'b>> {
        let ty = &port.ty;
        if self.attention_mask.as_ref() == Some(&port.name) {
            return Some(builder.full(ty, 1.0));
        }
        if !self.positions.contains(&port.name) {
            return None;
        }
        let positions = builder.iota(*ty.shape.last()?) + past;
        Some(positions.cast(ty.dtype).broadcast(&ty.shape))
    }

    /// The lengths of the batch and of the new tokens, as the model has them.
    pub fn token_axes(&self, program: &Program) -> Result<[Dim; 2]> {
        let Port { name, ty, .. } = feed(program, &self.tokens)?;
        let [batch, new] = ty.shape[..] else {
            bail!(Model, "input '{name}': expected a batch of tokens, found {ty}");
        };
        Ok([batch, new])
    }

    /// What the inputs' symbols stand for, if the inputs have these `sizes`.
    pub(super) fn symbols(
        &self,
        program: &Program,
        sizes: InputSizes,
    ) -> Result<HashMap<Dim, Dim>> {
        let mut symbols = HashMap::new();
        let mut expect = |port: &Port, shape: &[Dim]| {
            let Port { name, ty, .. } = port;
            let mut fits = ty.rank() == shape.len();
            for (&declared, &value) in ty.shape.iter().zip(shape) {
                let found = if declared.is_symbol() {
                    *symbols.entry(declared).or_insert(value)
                } else {
                    declared
                };
                fits &= found == value;
            }
            let expected = ty.with_shape(shape.to_vec());
            ensure!(fits, Model, "input '{name}': expected {expected}, found {ty}");
            Ok(())
        };

        let InputSizes { batch, past, new } = sizes;
        expect(feed(program, &self.tokens)?, &[batch, new])?;
        for name in &self.past {
            let port = feed(program, name)?;
            let mut shape = port.ty.shape.to_vec();
            if let Some(layout) = CacheLayout::of(program, port) {
                shape = layout.shape;
                shape[layout.axis] = past;
            }
            shape[0] = batch;
            expect(port, &shape)?;
        }
        if let Some(name) = &self.attention_mask {
            expect(feed(program, name)?, &[batch, past + new])?;
        }
        for name in &self.positions {
            let port = feed(program, name)?;
            let shape = [batch, new];
            expect(port, &shape[usize::from(port.ty.rank() == 1)..])?;
        }
        Ok(symbols)
    }
}

/// The axes of a cache's input.
struct CacheLayout {
    /// The one that runs over the past tokens.
    axis: usize,
    /// Their lengths, as far as the graph shows them.
    shape: Vec<Dim>,
}

impl CacheLayout {
    /// It is `None` for a state that does not grow, as a recurrent layer's.
    fn of(program: &Program, port: &Port) -> Option<Self> {
        let shape = &port.ty.shape;
        let open_axes: Vec<_> = (1..shape.len()).filter(|&axis| shape[axis].is_symbol()).collect();
        if open_axes.len() <= 1 {
            return Some(Self { axis: *open_axes.first()?, shape: shape.to_vec() });
        }
        // A file may leave the width of a head open too. The new keys that are joined to it have that.
        program.graph.nodes().iter().find_map(|node| match (&node.op, &node.inputs[..]) {
            (&Op::Concat(axis), &[past, new]) if past == port.value => {
                Some(Self { axis, shape: program.graph.ty(new).shape.to_vec() })
            }
            _ => None,
        })
    }
}

/// `old` with only the last position of its first output. The pass `dead-rows` then spares the others.
pub(super) fn with_last_logits(old: &Program) -> Result<Program> {
    let builder = Builder::default();
    let mut program = ProgramBuilder::new(&builder);
    let mut entry = program.inline(old, |_| None)?;
    entry.outputs[0] = last_position(builder.val(entry.outputs[0])).id;
    program.finish(entry)
}

fn last_position(logits: Val<'_>) -> Val<'_> {
    logits.narrow(1, logits.dim(1) - 1, 1)
}

pub(super) fn feed<'p>(program: &'p Program, name: &str) -> Result<&'p Port> {
    let port = program.feeds.iter().find(|port| port.name == name);
    port.ok_or_else(|| error!(Model, "the model has no input '{name}'"))
}
