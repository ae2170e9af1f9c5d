//! Writes the classes of a new head into a folder's `config.json`, where other tools look for them.

use std::path::Path;

use serde_json::{Map, Value};
use whaam_onnx::Document;

use super::TRANSFORMERS_CONFIG;
use crate::model::metadata::Key;

/// What the folder's `file`, which has these `contents`, should hold beside the model `document`.
pub(super) fn updated(file: &Path, contents: Vec<u8>, document: &Document) -> Vec<u8> {
    if file != Path::new(TRANSFORMERS_CONFIG) || !whaam_edit::has_new_head(document) {
        return contents;
    }
    let recorded = document.metadata(Key::Classes.name());
    let names: Option<Vec<Value>> = recorded.and_then(|json| serde_json::from_str(json).ok());
    names.and_then(|names| with_names(&contents, &names)).unwrap_or(contents)
}

/// Whether `found` is the `contents` of `file`, as they are or as an earlier run has [`updated`] them.
pub(super) fn is_copy(file: &Path, contents: &[u8], found: &[u8]) -> bool {
    let with_names_of_found = || {
        let config: Value = serde_json::from_slice(found).ok()?;
        let names: Vec<_> = config["id2label"].as_object()?.values().cloned().collect();
        with_names(contents, &names)
    };
    found == contents
        || (file == Path::new(TRANSFORMERS_CONFIG)
            && with_names_of_found().is_some_and(|ours| ours == found))
}

/// The `config` with these `names`, unless it is not one of Transformers'.
fn with_names(config: &[u8], names: &[Value]) -> Option<Vec<u8>> {
    let mut config: Map<String, Value> = serde_json::from_slice(config).ok()?;
    if !config.contains_key("model_type") {
        return None;
    }
    let mut id2label = Map::new();
    let mut label2id = Map::new();
    for (number, name) in names.iter().enumerate() {
        id2label.insert(number.to_string(), name.clone());
        label2id.insert(name.as_str()?.into(), number.into());
    }
    config.insert("id2label".into(), id2label.into());
    config.insert("label2id".into(), label2id.into());
    // Transformers would trust these over the names.
    config.shift_remove("num_labels");
    config.shift_remove("_num_labels");
    serde_json::to_vec_pretty(&config).ok()
}
