//! An encoder-decoder in several files, as Optimum and Transformers.js write one.
//!
//! It is loaded as one model. Saving writes the trained weights into each of the files, so that
//! they all agree, whichever of them a tool opens.

use std::path::{Path, PathBuf};

use whaam_edit::Changes;
use whaam_onnx::Document;

use super::{Folder, WHOLE_MODEL, Written};
use crate::Result;
use crate::model::metadata::Key;

const ENCODER: &str = "encoder_model";
/// The decoders that can read a whole answer, best first.
const FIRST_DECODERS: [&str; 2] = ["decoder_model", "decoder_model_merged"];
const LATER_DECODER: &str = "decoder_with_past_model";

/// The files of one encoder-decoder, as paths inside its folder.
#[derive(Clone, Debug)]
pub(super) struct Halves {
    encoder: PathBuf,
    /// The one that is joined to the encoder.
    pub decoder: PathBuf,
    other_decoders: Vec<PathBuf>,
}

/// One of those files, as it will be written.
struct Part<'h> {
    file: &'h Path,
    document: Document,
}

/// What follows `encoder_model` in the name of an encoder's file, such as `_quantized.onnx`.
fn encoder_ending(file: &Path) -> Option<&str> {
    file.file_name()?.to_str()?.strip_prefix(ENCODER)
}

pub(super) fn is_encoder(file: &Path) -> bool {
    encoder_ending(file).is_some()
}

impl Halves {
    /// Those of `files` with the plain names, or else those of the only variant.
    pub fn among(files: &[PathBuf]) -> Option<Self> {
        let encoders: Vec<_> = files.iter().filter(|file| is_encoder(file)).collect();
        let encoder = match encoders[..] {
            [only] => only,
            _ => encoders.into_iter().find(|file| encoder_ending(file) == Some(".onnx"))?,
        };
        let ending = encoder_ending(encoder)?;
        let beside = |stem: &str| {
            let file = encoder.with_file_name(format!("{stem}{ending}"));
            files.contains(&file).then_some(file)
        };
        let mut decoders = FIRST_DECODERS.into_iter().filter_map(beside);
        Some(Self {
            encoder: encoder.clone(),
            decoder: decoders.next()?,
            other_decoders: decoders.chain(beside(LATER_DECODER)).collect(),
        })
    }

    /// Each file that can take the weights of `trained`, with those. It is `None` unless that makes a
    /// whole model. The results share their memory with `trained`.
    fn with_weights_of(&self, trained: &Document, root: &Path) -> Result<Option<Vec<Part<'_>>>> {
        // A file that no longer opens is only left out.
        let open = |file: &Path| Document::open(&root.join(file)).ok();

        let Some(encoder) = open(&self.encoder) else { return Ok(None) };
        let Some(changes) = Changes::of_encoder(&encoder, trained)? else { return Ok(None) };
        let Some(encoder) = changes.applied_to(encoder)? else { return Ok(None) };

        let Some(decoder) = open(&self.decoder) else { return Ok(None) };
        let Some(changes) = Changes::of_decoder(decoder.clone(), trained)? else { return Ok(None) };
        let Some(decoder) = changes.applied_to(decoder)? else { return Ok(None) };

        let mut parts = vec![Part { file: &self.decoder, document: decoder }];
        for file in &self.other_decoders {
            if let Some(original) = open(file)
                && let Some(document) = changes.applied_to(original)?
            {
                parts.push(Part { file, document });
            }
        }
        // The joined model has the metadata of whichever decoder it is loaded from.
        for Part { document, .. } in &mut parts {
            for &key in Key::WRITTEN_BY_TRAINING {
                document.set_metadata(key.name(), trained.metadata(key.name()).map(String::from));
            }
        }
        parts.push(Part { file: &self.encoder, document: encoder });
        Ok(Some(parts))
    }

    pub fn join(&self, root: &Path) -> Result<Document> {
        let encoder = Document::open(&root.join(&self.encoder))?;
        let decoder = Document::open(&root.join(&self.decoder))?;
        whaam_edit::join(encoder, decoder).map_err(|error| error.within(root.display()))
    }
}

impl Folder {
    /// Writes each of `halves` with the weights of `joined` into the folder `staged`. If they cannot
    /// take those, `joined` itself is written, since the trained model must not be lost.
    pub(super) fn write_halves(
        &self,
        halves: &Halves,
        joined: &Document,
        staged: &Path,
    ) -> Result<Written> {
        let trained = joined.rewritten()?;
        let Some(parts) = halves.with_weights_of(&trained, &self.root)? else {
            let file = halves.decoder.with_file_name(WHOLE_MODEL);
            let warning = format!(
                "the files of the encoder and the decoder cannot take the trained model, so it was written whole, as {file:?}"
            );
            let files = self.write_model(&trained, &file, staged)?;
            return Ok(Written { files, warning: Some(warning) });
        };
        let mut files = Vec::new();
        for Part { file, document } in parts {
            files.extend(self.write_model(&document, file, staged)?);
        }
        Ok(Written { warning: self.left_out_warning(&files)?, files })
    }
}
