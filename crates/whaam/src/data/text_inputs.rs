//! Connects a tokenizer to a model: which tokenizer it is, and which input takes which of its results.

use whaam_data::text::{Recipe, Tokens};
use whaam_ir::{Port, bail, ensure};

use crate::data::examples::Examples;
use crate::model::metadata::Key;
use crate::{Data, Model, Result};

/// Which of a tokenizer's results an input takes.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Tokens,
    Mask,
    TypeIds,
}

/// The names that exporters give to such inputs.
const INPUT_NAMES: [(&str, Role); 6] = [
    ("input_ids", Role::Tokens),
    ("tokens", Role::Tokens),
    ("attention_mask", Role::Mask),
    ("input_mask", Role::Mask),
    ("token_type_ids", Role::TypeIds),
    ("segment_ids", Role::TypeIds),
];

/// The inputs that a tokenizer feeds.
pub(crate) struct TextInputs<'a>(Vec<TextInput<'a>>);

struct TextInput<'a> {
    port: &'a Port,
    role: Role,
    /// What comes before the usual name. Each call of a model in a custom loss has its own prefix.
    prefix: &'a str,
}

impl Data {
    /// The tokenizer that the user names, or the one that `model` was trained with, or its folder's.
    pub(crate) fn tokenizer_recipe(&self, model: &Model) -> Result<Recipe> {
        if let Some(path) = &self.tokenizer {
            return Recipe::open(path);
        }
        if let Some(recorded) = model.recorded(Key::Tokenizer)? {
            return Ok(recorded);
        }
        match model.tokenizer_folder() {
            Some(folder) => Recipe::open(folder),
            None => bail!(Options, "text needs --tokenizer, or a model's folder that has one"),
        }
    }
}

impl<'a> TextInput<'a> {
    /// A model's only input takes the tokens, whatever its name.
    fn new(port: &'a Port, is_only_input: bool) -> Result<Self> {
        let by_name = INPUT_NAMES.into_iter().find_map(|(name, role)| {
            Some(Self { port, role, prefix: port.name.strip_suffix(name)? })
        });
        let fallback = is_only_input.then_some(Self { port, role: Role::Tokens, prefix: "" });
        match by_name.or(fallback) {
            // An encoder-decoder's second input takes the answer, not this text again.
            Some(input) if input.prefix != "decoder_" && port.ty.rank() == 2 => Ok(input),
            _ => bail!(
                Data,
                "a tokenizer cannot feed the input '{}' of {}; give it a fixed value, or use an .npz archive",
                port.name,
                port.ty
            ),
        }
    }
}

impl<'a> TextInputs<'a> {
    /// Fails unless a tokenizer can feed all of `ports`.
    pub fn new(ports: &[&'a Port]) -> Result<Self> {
        let inputs = ports.iter().map(|port| TextInput::new(port, ports.len() == 1));
        inputs.collect::<Result<_>>().map(Self)
    }

    /// Whether the model is told where padding is.
    pub fn is_masked(&self) -> bool {
        self.0.iter().any(|input| input.role == Role::Mask)
    }

    /// The prefix of each call of the model.
    pub fn prefixes(&self) -> Vec<&'a str> {
        let token_inputs = self.0.iter().filter(|input| input.role == Role::Tokens);
        token_inputs.map(|input| input.prefix).collect()
    }

    /// The most tokens in an example: what `data` sets, or else the `usual` number. A model that fixes
    /// the length can take no more than that.
    pub fn max_length(&self, data: &Data, usual: usize) -> Result<usize> {
        let given = data.max_length;
        let max_length = match self.0.iter().find_map(|input| input.port.ty.shape[1].size()) {
            Some(fixed) => given.unwrap_or(fixed).min(fixed),
            None => given.unwrap_or(usual),
        };
        ensure!(max_length > 0, Options, "the largest length must be at least 1");
        Ok(max_length)
    }

    /// Adds every input to `examples`. There are `tokens` for each call, or else one for all.
    pub fn feed(&self, tokens: &[Tokens], examples: &mut Examples) -> Result<()> {
        let prefixes = self.prefixes();
        for input in &self.0 {
            let tokens = match prefixes.iter().position(|prefix| *prefix == input.prefix) {
                _ if tokens.len() == 1 => &tokens[0],
                Some(call) => &tokens[call],
                None => bail!(
                    Data,
                    "each input of tokens takes its own column, and the name of '{}' does not say which it goes with; use an .npz archive",
                    input.port.name
                ),
            };
            let array = match input.role {
                Role::Tokens => &tokens.ids,
                Role::Mask => &tokens.mask,
                Role::TypeIds => &tokens.type_ids,
            };
            examples.add_input(input.port, array.clone(), None)?;
        }
        Ok(())
    }
}
