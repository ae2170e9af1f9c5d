//! Runs the encoder of an encoder-decoder, once for each batch.

use whaam_compile::DecoderInputs;
use whaam_edit::DECODER_TOKENS;
use whaam_ir::{Port, Tensor, bail};
use whaam_runtime::Engine;

use super::stepper::ImportedDecoder;
use crate::tensor::{NamedTensor, as_engine_feed};
use crate::{Model, Options, Result};

const RUN: usize = 0;
pub(crate) const SOURCE_TOKENS: &str = "input_ids";
const SOURCE_MASK: &str = "attention_mask";
pub(crate) const DECODER_MASK: &str = "decoder_attention_mask";
const DECODER_POSITIONS: &str = "decoder_position_ids";

pub(super) struct Encoder {
    engine: Box<dyn Engine>,
    ports: Vec<Port>,
    /// What the decoder calls its outputs.
    encodings: Vec<String>,
}

/// An encoder-decoder, taken apart.
pub(super) struct Parted {
    pub encoder: Encoder,
    pub decoder: ImportedDecoder,
}

impl Parted {
    pub fn new(model: &Model, options: &Options) -> Result<Self> {
        let if_input = |name: &str| model.document.has_input(name).then(|| name.to_string());
        let inputs = DecoderInputs {
            tokens: DECODER_TOKENS.into(),
            attention_mask: if_input(DECODER_MASK),
            positions: Vec::from_iter(if_input(DECODER_POSITIONS)),
            past: Vec::new(),
        };
        let logits = model.default_output()?.name;
        let program = options.import_to_generate(model.clone(), std::slice::from_ref(&logits))?;
        let halves = inputs.split_off_encoder(program, &options.passes()?);
        let halves = halves.map_err(|error| model.naming_file(error))?;

        let ports = halves.encoder.feeds.clone();
        let engine = options.prepare_and_compile(halves.encoder)?;
        Ok(Self {
            encoder: Encoder { engine, ports, encodings: halves.encodings },
            decoder: ImportedDecoder { program: halves.decoder, inputs, logits },
        })
    }
}

impl Encoder {
    /// All that the decoder takes beside its tokens. Of `inputs`, those of the decoder are ignored.
    pub fn run(&self, inputs: &[NamedTensor]) -> Result<Vec<NamedTensor>> {
        let mut feed = inputs.to_vec();
        feed.retain(|input| self.takes(&input.name));
        let outputs = self.engine.run(RUN, &as_engine_feed(&feed), None)?;
        for (name, output) in self.encodings.iter().zip(outputs) {
            feed.push(NamedTensor::new(name, output));
        }
        Ok(feed)
    }

    /// Whether a batch pads no input, or padding leaves each result as it is.
    pub fn ignores_padding(&self) -> bool {
        let is_fixed = |port: &Port| port.ty.shape.iter().skip(1).all(|dim| dim.size().is_some());
        // Spectrograms have one size, even where the model does not say so.
        self.takes(SOURCE_MASK)
            || self.ports.iter().all(|port| is_fixed(port) || port.ty.rank() > 2)
    }

    fn takes(&self, name: &str) -> bool {
        self.ports.iter().any(|port| port.name == name)
    }

    /// The inputs for the tokens of `sources`.
    pub fn inputs_for(&self, sources: &[&[u32]]) -> Result<Vec<NamedTensor>> {
        let longest = sources.iter().map(|source| source.len()).max().unwrap_or(0);
        let mut inputs = Vec::new();
        for Port { name, ty, .. } in &self.ports {
            if ![SOURCE_TOKENS, SOURCE_MASK].contains(&name.as_str()) || ty.rank() != 2 {
                bail!(
                    Unsupported,
                    "a prompt cannot feed the model's input '{name}' of {ty}; run and predict transcribe clips"
                );
            }
            let width = longest.max(ty.shape[1].size().unwrap_or(0));
            let mut values = Vec::new();
            for source in sources {
                let mut row =
                    if name == SOURCE_MASK { vec![1; source.len()] } else { source.to_vec() };
                row.resize(width, 0);
                values.extend(row.into_iter().map(i128::from));
            }
            let tensor = Tensor::from_integers(ty.dtype, &[sources.len(), width], values)?;
            inputs.push(NamedTensor::new(name, tensor));
        }
        Ok(inputs)
    }
}
