//! Finds the file that says how a pretrained model's pictures are preprocessed, and tells which tool
//! wrote it. Each tool's conventions have a file here.

mod classes;
mod keys;
mod timm;
mod transformers;
mod ultralytics;
mod untyped;

use std::path::{Path, PathBuf};

use serde_json::Value;
use whaam_ir::Result;

use self::keys::Keys;
pub use self::ultralytics::ultralytics_size;
use super::preprocess::Preprocess;
use crate::read_json;

/// Takes bytes to the range from 0 to 1.
pub(super) const UNIT_RESCALE: f64 = 1.0 / 255.0;
const IMAGENET_MEAN: [f64; 3] = [0.485, 0.456, 0.406];
const IMAGENET_STD: [f64; 3] = [0.229, 0.224, 0.225];

impl Preprocess {
    /// Reads the settings of Transformers or of timm. `path` is their file or its folder. What the user
    /// should know is added to `warnings`.
    pub fn open(path: &Path, warnings: &mut Vec<String>) -> Result<Self> {
        let file = find_file(path)?;
        let mut notes = Vec::new();
        let preprocess =
            read(&read_json(&file)?, &mut notes).map_err(|error| error.within(file.display()))?;
        warnings.extend(notes.iter().map(|note| format!("{}: {note}", file.display())));
        Ok(preprocess)
    }
}

/// Looks in a folder in the order in which Transformers does.
fn find_file(path: &Path) -> Result<PathBuf> {
    if !path.is_dir() {
        return Ok(path.to_path_buf());
    }
    let whole_processor = path.join("processor_config.json");
    if whole_processor.exists() && read_json(&whole_processor)?["image_processor"].is_object() {
        return Ok(whole_processor);
    }
    let image_processor = path.join("preprocessor_config.json");
    let model_config = path.join("config.json");
    // If there is neither, the error should name the usual one.
    let has_only_model_config = model_config.exists() && !image_processor.exists();
    Ok(if has_only_model_config { model_config } else { image_processor })
}

fn read(file: &Value, warnings: &mut Vec<String>) -> Result<Preprocess> {
    if let Some(settings) = timm::settings(file) {
        return timm::read(Keys::of(settings)?, &file["model_args"]);
    }
    let settings = file.get("image_processor").unwrap_or(file);
    let mut keys = Keys::of(settings)?;
    let newer_type = keys.text("image_processor_type")?;
    let older_type = keys.text("feature_extractor_type")?;
    let preprocess = match newer_type.or(older_type) {
        Some(type_name) => transformers::read(type_name, keys)?,
        None => untyped::read(keys, warnings)?,
    };
    let reduces_labels = settings["do_reduce_labels"] == true || settings["reduce_labels"] == true;
    Ok(Preprocess { reduces_labels, ..preprocess })
}
