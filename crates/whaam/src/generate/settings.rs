//! Finds a model's tokenizer and its settings for generation, in its metadata or in the files beside it.

use std::path::Path;

use whaam_data::destination::folder_of;
use whaam_data::text::{PromptTokenizer, Recipe};
use whaam_edit::is_encoder_decoder;
use whaam_ir::error;

use super::config::{GenerationConfig, Opening, token_ids};
use crate::model::folder::has_tokenizer;
use crate::model::metadata::Key;
use crate::{Model, Result};

pub(crate) struct Settings {
    pub recipe: Option<Recipe>,
    pub config: GenerationConfig,
}

impl Settings {
    /// The tokenizer is the `named` one, or the one that `model` was trained with, or the one beside it.
    pub fn read(model: &Model, named: Option<&Path>) -> Result<Self> {
        let recipe = if let Some(path) = named {
            Some(Recipe::open(path)?)
        } else if let Some(recorded) = model.recorded(Key::Tokenizer)? {
            Some(recorded)
        } else {
            tokenizer_beside(model).map(Recipe::open).transpose()?
        };
        Ok(Self { recipe, config: GenerationConfig::of(model, named)? })
    }
}

fn root_of(model: &Model) -> Option<&Path> {
    model.folder.as_ref().map(|folder| folder.root.as_path())
}

fn tokenizer_beside(model: &Model) -> Option<&Path> {
    root_of(model).or(model.path.as_deref().map(folder_of)).filter(|folder| has_tokenizer(folder))
}

impl GenerationConfig {
    /// The settings in the folder that `model` was loaded as, or else those beside its tokenizer, which
    /// the user may have `named`. Where those are silent, it has the ones that it was trained with.
    pub fn of(model: &Model, named: Option<&Path>) -> Result<Self> {
        let beside_named = named.map(|path| if path.is_dir() { path } else { folder_of(path) });
        let mut config = match root_of(model).or(beside_named).or(tokenizer_beside(model)) {
            Some(folder) => Self::read(folder, is_encoder_decoder(&model.document))?,
            None => Self::default(),
        };

        let trained: Self = model.recorded(Key::Generation)?.unwrap_or_default();
        config.end_tokens = config.end_tokens.or(trained.end_tokens);
        config.context = config.context.or(trained.context);
        if let Some(trained) = trained.opening {
            let opening = config.opening.get_or_insert_with(|| trained.clone());
            opening.language = opening.language.or(trained.language);
        }
        Ok(config)
    }

    /// The stated end tokens, and that of `tokenizer`, which training teaches.
    pub fn all_end_tokens(&self, tokenizer: Option<&PromptTokenizer>) -> Vec<u32> {
        let stated = tokenizer.map(|tokenizer| token_ids(tokenizer.stated_end_tokens()));
        let mut tokens = self.end_tokens.clone().or(stated).unwrap_or_default();
        tokens.extend(tokenizer.and_then(PromptTokenizer::end_token));
        tokens
    }

    /// The opening, which an encoder-decoder cannot do without.
    pub fn required_opening(&self) -> Result<&Opening> {
        self.opening.as_ref().ok_or_else(|| {
            error!(
                Options,
                "an encoder-decoder needs the decoder_start_token_id in its config.json; name the folder with that and the tokenizer in --tokenizer"
            )
        })
    }
}
