//! Parts an encoder-decoder into what runs once for each input, and what runs for each token.
//!
//! All that does not depend on the decoder's tokens belongs to the encoder. That includes the keys and
//! values of cross-attention, which are so computed only once.

use whaam_ir::{Dim, Entry, Graph, Node, Op, Port, Program, Result, ValueId, ensure};

use super::inputs::{DecoderInputs, feed};
use crate::analysis::{ValueTable, dependents};
use crate::passes::{DEAD_TOKENS, Passes};

/// The two halves of an encoder-decoder.
pub struct Halves {
    /// It takes the model's other inputs, and gives the decoder's `encodings`.
    pub encoder: Program,
    /// It takes the encodings, and all of the model's inputs: those of the encoder only for their lengths.
    pub decoder: Program,
    /// The names of the decoder's inputs for the encoder's outputs, in their order.
    pub encodings: Vec<String>,
}

impl DecoderInputs {
    /// Splits an imported model, of whose inputs these are the decoder's.
    pub fn split_off_encoder(&self, program: Program, passes: &Passes) -> Result<Halves> {
        // Attention must be one node, so that its keys and values are what passes between the halves.
        let mut passes = passes.clone();
        passes.set(DEAD_TOKENS, false)?;
        let program = passes.prepare(program)?;
        let keeps_state = !program.entries[0].updates.is_empty();
        ensure!(!keeps_state, Unsupported, "it has variables or draws random numbers");

        let mut decoder_inputs = Vec::new();
        for name in [&self.tokens].into_iter().chain(&self.attention_mask).chain(&self.positions) {
            decoder_inputs.push(feed(&program, name)?.value);
        }
        let mut encoder_feeds = program.feeds.clone();
        encoder_feeds.retain(|port| !decoder_inputs.contains(&port.value));
        let encoder_inputs: Vec<_> = encoder_feeds.iter().map(|port| port.value).collect();

        let graph = &program.graph;
        let [_, length] = self.token_axes(&program)?;
        let in_decoder = decoder_values(graph, &decoder_inputs, length);
        let reads_encoder_input = dependents(graph, &encoder_inputs);
        let mut encodings = Vec::new();
        for node in graph.nodes().iter().filter(|node| in_decoder.any(&node.outputs)) {
            for input in node.inputs.iter().map(|&input| before_broadcasts(graph, input)) {
                let is_encoding = reads_encoder_input[input] && !in_decoder[input];
                if is_encoding && !encoder_inputs.contains(&input) && !encodings.contains(&input) {
                    encodings.push(input);
                }
            }
        }

        let mut decoder_feeds = program.feeds.clone();
        let mut names = Vec::new();
        for &value in &encodings {
            let name = format!("encoding {}", names.len());
            decoder_feeds.push(Port { name: name.clone(), ty: graph.ty(value).clone(), value });
            names.push(name);
        }
        Ok(Halves {
            encoder: part_between(&program, encoder_feeds, &encodings),
            decoder: part_between(&program, decoder_feeds, &program.entries[0].outputs),
            encodings: names,
        })
    }
}

/// The values that depend on the decoder's `inputs`, or on the `length` of those.
fn decoder_values(graph: &Graph, inputs: &[ValueId], length: Dim) -> ValueTable<bool> {
    let mut in_decoder = ValueTable::new(graph, false);
    in_decoder.set_all(inputs, true);
    for node in graph.nodes() {
        let reads_length = Dim::symbols_in(node.dims()).contains(&length);
        let is_in_decoder = reads_length || in_decoder.any(&node.inputs);
        in_decoder.set_all(&node.outputs, is_in_decoder);
    }
    in_decoder
}

/// A broadcast costs nothing inside a program, but would be written out between two.
fn before_broadcasts(graph: &Graph, mut value: ValueId) -> ValueId {
    while let Some(Node { op: Op::Broadcast(_), inputs, .. }) = graph.producer(value) {
        value = inputs[0];
    }
    value
}

/// The program from `feeds`, which may be any values of `whole`, to `outputs`, with the state that it reads.
fn part_between(whole: &Program, mut feeds: Vec<Port>, outputs: &[ValueId]) -> Program {
    let mut graph = whole.graph.clone();
    graph.inputs = feeds.iter().map(|port| port.value).collect();
    let is_needed = graph.needed(outputs);
    let mut state = whole.state.clone();
    state.retain(|slot| is_needed[slot.port.value.index()]);
    graph.inputs.extend(state.iter().map(|slot| slot.port.value));

    let graph = graph.sliced(outputs);
    let ports = feeds.iter_mut().chain(state.iter_mut().map(|slot| &mut slot.port));
    for (port, &value) in ports.zip(&graph.inputs) {
        port.value = value;
    }
    let entry = Entry {
        feeds: (0..feeds.len()).collect(),
        outputs: graph.outputs.clone(),
        ..whole.entries[0].clone()
    };
    Program { graph, feeds, state, entries: vec![entry] }
}
