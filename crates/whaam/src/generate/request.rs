//! Checks what a call asks for, and makes of it the rules and the sequences that decoding starts from.

use std::sync::PoisonError;

use fastrand::Rng;
use whaam_ir::{bail, ensure};

use super::Generator;
use super::decoding::{Rules, Sequence};
use super::prompt::needs_tokenizer;
use crate::{Decoding, Prompt, Result};

impl Generator {
    /// Whether texts should be continued as they are to get what training taught.
    pub(crate) fn was_taught_raw(&self, prompts: &[Prompt]) -> bool {
        self.0.was_taught_raw && prompts.iter().all(Prompt::is_text)
    }

    pub(super) fn rules(&self, decoding: &Decoding) -> Result<Rules> {
        decoding.check()?;
        if decoding.temperature == 0.0 && (decoding.top_k.is_some() || decoding.top_p.is_some()) {
            self.warn(
                "decoding is greedy without a temperature, so top_k and top_p do nothing".into(),
            );
        }
        let mut end_tokens = self.0.end_tokens.clone();
        for stop in &decoding.stop {
            let tokenizer = self.0.tokenizer.as_ref().ok_or_else(needs_tokenizer)?;
            end_tokens.extend(tokenizer.special_token(stop));
        }
        let context = self.0.stepper.context.unwrap_or(usize::MAX);
        Ok(Rules {
            decoding: decoding.clone(),
            tokenizer: self.0.tokenizer.clone(),
            end_tokens,
            opening: self.0.opening.clone(),
            context,
        })
    }

    pub(super) fn sequences(&self, prompts: &[Prompt], rules: &Rules) -> Result<Vec<Sequence>> {
        let has_template =
            rules.tokenizer.as_ref().is_some_and(|tokenizer| tokenizer.has_chat_template());
        if has_template && !rules.decoding.raw && self.was_taught_raw(prompts) {
            self.warn("the prompt goes through the chat template, but training's plain texts did not; --raw leaves it out".into());
        }
        let mut rng = match rules.decoding.seed {
            Some(seed) => Rng::with_seed(seed),
            None => self.0.rng.lock().unwrap_or_else(PoisonError::into_inner).fork(),
        };
        let mut sequences = Vec::new();
        for (number, prompt) in (1..).zip(prompts) {
            let tokens = self.encode(prompt, rules).map_err(|error| match prompts {
                [_] => error,
                _ => error.within(format_args!("prompt {number}")),
            })?;
            if let Some(opening) = &rules.opening {
                let mut sequence = Sequence::new(opening.tokens(None), false, rules, rng.fork());
                sequence.source = tokens;
                sequences.push(sequence);
                continue;
            }
            let continues_text = prompt.is_text() && (rules.decoding.raw || !has_template);
            sequences.push(Sequence::new(tokens, continues_text, rules, rng.fork()));
        }
        Ok(sequences)
    }

    fn encode(&self, prompt: &Prompt, rules: &Rules) -> Result<Vec<u32>> {
        let tokenizer = rules.tokenizer.as_deref();
        let has_encoder = self.0.encoder.is_some();
        let tokens = if has_encoder {
            prompt.encode_source(tokenizer, &rules.decoding)?
        } else {
            prompt.encode(tokenizer, &rules.decoding)?
        };
        ensure!(
            !tokens.is_empty(),
            Input,
            "the prompt is empty, so there is nothing to go on from"
        );
        ensure!(
            !has_encoder || tokens.len() <= rules.context,
            Input,
            "the prompt is too long: it has {} tokens, and the encoder takes {}",
            tokens.len(),
            rules.context
        );
        ensure!(
            has_encoder || tokens.len() < rules.context,
            Input,
            "the prompt is too long: it has {} tokens, and the model's context holds {} with the reply",
            tokens.len(),
            rules.context
        );
        let vocabulary = self.0.stepper.vocabulary;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= vocabulary) {
            bail!(
                Input,
                "the prompt has the token {token}, but the model's vocabulary has only {vocabulary}"
            );
        }
        Ok(tokens)
    }
}
