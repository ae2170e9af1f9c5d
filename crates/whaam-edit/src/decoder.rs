//! What exporters call the inputs and outputs of a decoder, which is a model that continues texts.

use whaam_ir::{DType, Error, Result, Tensor, TensorType, error};
use whaam_onnx::proto::{ValueInfoProto, text};
use whaam_onnx::{Declared, DeclaredDim, Document, unnamed_axis};

use crate::Editor;

/// What an input of a decoder is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum DecoderRole {
    /// The new tokens.
    Tokens,
    /// Which of the past and the new tokens are no padding.
    Mask,
    /// Each new token's place in its text.
    Positions,
    /// Each new token's place in the cache, which is the same for all texts.
    CachePositions,
    /// What a layer has kept of the past tokens.
    Past,
    /// Picks the branch with a cache, in a file that Optimum has merged.
    CacheSwitch,
    /// For how many of the last positions logits are computed.
    LogitsToKeep,
}

impl DecoderRole {
    /// The role of the input called `name`, which has `rank` axes.
    pub fn of(name: &str, rank: usize) -> Option<Self> {
        Some(match name {
            "input_ids" => Self::Tokens,
            "attention_mask" => Self::Mask,
            "position_ids" => Self::Positions,
            "cache_position" => Self::CachePositions,
            "use_cache_branch" => Self::CacheSwitch,
            "num_logits_to_keep" | "logits_to_keep" => Self::LogitsToKeep,
            _ if name.starts_with("past") && rank >= 3 => Self::Past,
            _ => return None,
        })
    }
}

/// A decoder's inputs by their roles, and its logits.
pub struct Decoder {
    inputs: Vec<(DecoderRole, Declared)>,
    /// The output with a score for each word of the vocabulary.
    pub logits: String,
}

/// The error for a model that cannot continue texts.
pub fn no_decoder(why: impl std::fmt::Display) -> Error {
    error!(Model, "it is no decoder, so it cannot generate text: {why}")
}

impl Decoder {
    /// Reads the declarations of `document`.
    pub fn read(document: &Document) -> Result<Self> {
        let declared = document.inputs();
        let mut has_tokens = declared.iter().any(|input| role(input) == Some(DecoderRole::Tokens));
        let mut inputs = Vec::new();
        for input in declared {
            let holds_ids = input.dtype.is_some_and(DType::is_integer) && rank(&input) == 2;
            let role = match role(&input) {
                Some(role) => role,
                // A plain export calls its tokens whatever the code did.
                None if holds_ids && !has_tokens => DecoderRole::Tokens,
                None => {
                    return Err(no_decoder(format_args!(
                        "its input '{}' is not tokens, a mask, positions or a KV cache",
                        input.name
                    )));
                }
            };
            has_tokens |= role == DecoderRole::Tokens;
            if role == DecoderRole::Past {
                check_cache(&input)?;
            }
            inputs.push((role, input));
        }
        if !has_tokens {
            return Err(no_decoder("it has no input for tokens"));
        }

        let outputs = document.outputs();
        let named = outputs.iter().find(|output| output.name == "logits");
        let logits = named.or(outputs.first()).ok_or_else(|| no_decoder("it has no output"))?;
        Ok(Self { inputs, logits: logits.name.clone() })
    }

    /// The names of the inputs that have `role`.
    pub fn names(&self, role: DecoderRole) -> impl Iterator<Item = String> {
        let inputs = self.inputs.iter().filter(move |(found, _)| *found == role);
        inputs.map(|(_, input)| input.name.clone())
    }

    /// `document` as generation runs it: with its switches set, and a cache of float32 in place of one
    /// of half precision.
    pub fn for_generation(&self, document: Document) -> Result<Document> {
        let mut editor = Editor::new(document);
        let has_cache = self.names(DecoderRole::Past).next().is_some();
        for (role, input) in &self.inputs {
            match role {
                // The branch with a cache also takes an empty one, and the last logits are enough.
                DecoderRole::CacheSwitch | DecoderRole::LogitsToKeep => {
                    let dtype = input.dtype.unwrap_or(DType::Bool);
                    let one = Tensor::from_integers(dtype, &vec![1; rank(input)], [1])?;
                    editor.store(&input.name, one);
                }
                DecoderRole::Past if input.dtype.is_some_and(DType::is_half) => {
                    redeclare(&mut editor.document, input, |ty| ty.dtype = DType::F32);
                }
                // A merged file may have the declaration of its branch without a cache.
                DecoderRole::Mask if has_cache => redeclare(&mut editor.document, input, |ty| {
                    if let Some(length) = ty.shape.get_mut(1).filter(|length| length.is_symbol()) {
                        *length = unnamed_axis(&input.name, 1);
                    }
                }),
                _ => {}
            }
        }
        Ok(editor.document)
    }
}

fn redeclare(document: &mut Document, input: &Declared, change: impl FnOnce(&mut TensorType)) {
    let Some(mut ty) = input.ty() else { return };
    change(&mut ty);
    for proto in &mut document.graph_mut().input {
        if text(&proto.name) == input.name {
            *proto = ValueInfoProto::of(&input.name, &ty);
        }
    }
}

fn rank(declared: &Declared) -> usize {
    declared.shape.as_ref().map_or(0, Vec::len)
}

fn role(input: &Declared) -> Option<DecoderRole> {
    DecoderRole::of(&input.name, rank(input))
}

/// Refuses the caches that cannot start empty.
fn check_cache(input: &Declared) -> Result<()> {
    let name = &input.name;
    if name.contains(".encoder.") {
        return Err(no_decoder(format_args!("its input '{name}' needs an encoder")));
    }
    let mut axes_after_batch = input.shape.iter().flatten().skip(1);
    let is_fixed = axes_after_batch.all(|axis| matches!(axis, DeclaredDim::Fixed(_)));
    if is_fixed && (name.contains("key") || name.contains("value")) {
        return Err(error!(
            Unsupported,
            "its KV cache '{name}' has a fixed length; export it with an open one, or without a cache"
        ));
    }
    Ok(())
}
