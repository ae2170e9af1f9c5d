//! Carries trained weights over to the other files in which Optimum has written the same decoder.
//!
//! Each file is its own export, so most weights have other names in it. Their values before training
//! tell which is which.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use whaam_edit::Fingerprint;
use whaam_ir::Tensor;
use whaam_onnx::Document;

use crate::model::metadata::Key;

const PARTS: [&str; 3] =
    ["decoder_model.onnx", "decoder_with_past_model.onnx", "decoder_model_merged.onnx"];

pub(super) fn is_part(file: &Path) -> bool {
    PARTS.iter().any(|name| file.ends_with(name))
}

/// What training has made of each weight of one file.
pub(super) struct Changes<'d> {
    trained: &'d Document,
    new_values: HashMap<Fingerprint, &'d Tensor>,
}

impl<'d> Changes<'d> {
    /// It is `None` if training has added or removed tensors, or has parted two that were equal.
    pub fn between(original: &Document, trained: &'d Document) -> Option<Self> {
        let by_name: HashMap<_, _> = trained.stored().collect();
        if by_name.len() != original.stored().count() {
            return None;
        }
        let mut new_values = HashMap::new();
        for (name, old) in original.stored() {
            let new = *by_name.get(name)?;
            let earlier = new_values.insert(Fingerprint::of(old), new);
            if new.ty() != old.ty() || earlier.is_some_and(|earlier| earlier != new) {
                return None;
            }
        }
        new_values.retain(|old, new| *old != Fingerprint::of(new));
        Some(Self { trained, new_values })
    }

    /// `part` with the trained weights, unless it lacks one of them.
    pub fn applied_to(&self, mut part: Document) -> Option<Document> {
        let mut missing: HashSet<_> = self.new_values.keys().collect();
        for weight in part.weights.iter_mut().flatten() {
            let fingerprint = Fingerprint::of(weight);
            if let Some(&new) = self.new_values.get(&fingerprint) {
                missing.remove(&fingerprint);
                *weight = new.clone();
            }
        }
        for key in Key::WRITTEN_BY_TRAINING {
            part.set_metadata(key.name(), self.trained.metadata(key.name()).map(String::from));
        }
        missing.is_empty().then_some(part)
    }
}
