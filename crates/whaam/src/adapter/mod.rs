//! Adapters as files that travel: PEFT's folders in both directions, and either kind on a bare model.
//!
//! | File | Its job |
//! |---|---|
//! | `config` | Reads `adapter_config.json`, and refuses the options that whaam lacks |
//! | `read` | Finds the layer of a model for each module of a PEFT adapter |
//! | `write` | Finds the module of the source model for each adapter, and writes PEFT's folder |
//!
//! whaam's own kind is a trainer's file, which `trainer/checkpoint.rs` writes and checks.

mod config;
pub(crate) mod read;
pub(crate) mod write;

use std::collections::BTreeMap;
use std::path::Path;

use whaam_data::safetensors::Contents;
use whaam_edit::{Adapter, Editor, Reach};
use whaam_ir::{Tensor, bail, ensure};
use whaam_onnx::Document;

use self::read::PeftAdapter;
use crate::model::metadata::Key;
use crate::trainer::checkpoint::{self, StoredAdapter};
use crate::trainer::divergence::{Exempt, diverged};
use crate::trainer::selection::ChosenConstants;
use crate::{LoRA, Model, Options, Result};

const CONFIG_FILE: &str = "adapter_config.json";
const TENSOR_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before the name of each module in its file.
const MODULE_PREFIX: &str = "base_model.model.";
/// What follows that name, for the factors A and B.
const FACTOR_SUFFIXES: [&str; 2] = [".lora_A.weight", ".lora_B.weight"];
const OTHER_MODEL: &str = "it is an adapter of another model";

/// An adapter's file or folder, opened.
pub(crate) enum AdapterFile {
    Whaam(Contents),
    Peft(PeftAdapter),
}

impl AdapterFile {
    /// `path` may be whaam's file, PEFT's folder, or the file of tensors in such a folder.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() {
            return PeftAdapter::open(path).map(Self::Peft);
        }
        if let Some(folder) = path.parent()
            && path.ends_with(TENSOR_FILE)
            && folder.join(CONFIG_FILE).exists()
        {
            let contents = checkpoint::read_file(path)?;
            if checkpoint::has_header(&contents) {
                return Ok(Self::Whaam(contents));
            }
            return PeftAdapter::open(folder).map(Self::Peft);
        }
        checkpoint::read_file(path).map(Self::Whaam)
    }
}

impl Model {
    /// This model with the adapter at `path`, of either kind, as an export of it would be.
    #[cfg_attr(not(feature = "text"), expect(dead_code))]
    pub(crate) fn with_adapter(&self, path: &Path) -> Result<Self> {
        self.with_adapter_file(path).map_err(|error| error.within(path.display()))
    }

    fn with_adapter_file(&self, path: &Path) -> Result<Self> {
        let file = AdapterFile::open(path)?;
        // These are the repairs of a run with LoRA, whatever its rank.
        let options = Options::new().lora(LoRA::new(1));
        let mut model = ChosenConstants::new(self, &options, Reach::All)?.repaired.model;
        let adapters = match file {
            AdapterFile::Peft(peft) => peft.adapters_for(&model)?,
            AdapterFile::Whaam(contents) => {
                let stored = StoredAdapter::new(contents)?;
                take_stored(stored, &self.document, &mut model)?
            }
        };
        let document = with_adapters(model.document.clone(), adapters, Merging::Now)?;
        let table = whaam_edit::find_parameters(&document);
        let mut adapted = model.derived(document, table);
        adapted.forget(Key::Untrained);
        Ok(adapted)
    }
}

/// The adapters in whaam's own file. The other weights that it holds go into the repaired `model`.
fn take_stored(
    stored: StoredAdapter,
    original: &Document,
    model: &mut Model,
) -> Result<Vec<Adapter>> {
    let mut tensors: BTreeMap<String, Tensor> = stored.tensors.clone();
    let mut adapters = Vec::new();
    for whole in whaam_edit::linear_layers(&model.document, Reach::All) {
        for layer in whole.parts().into_iter().chain([whole]) {
            let [a, b] = FACTOR_SUFFIXES
                .map(|suffix| tensors.remove(&format!("{}{suffix}", layer.module_name())));
            if let Some(a) = a
                && let Some(b) = b
            {
                let adapter = Adapter::with_factors(layer, stored.scale, [a, b]);
                adapters.push(adapter.map_err(|error| error.within(OTHER_MODEL))?);
            }
        }
    }

    let mut frozen = model.document.clone();
    for (name, value) in tensors {
        let parameter = model.table.parameters.iter().find(|parameter| parameter.name == name);
        let Some(parameter) = parameter.filter(|found| found.ty.shape == value.ty().shape) else {
            bail!(Data, "{OTHER_MODEL}, or of this one with a new head: it has '{name}'");
        };
        frozen.release(parameter);
        model.document.write(parameter, &value)?;
    }
    ensure!(stored.is_for(original, &frozen), Data, "{OTHER_MODEL}: the weights differ");
    for (key, value) in stored.metadata {
        model.document.set_metadata(&key, Some(value));
    }
    Ok(adapters)
}

/// When an adapter is added to its weight.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Merging {
    Now,
    /// As the document is saved, so that only one weight at a time is in memory twice.
    OnSave,
}

/// `document` with `adapters`. Each is added to a float weight, and is a side branch beside any other.
pub(crate) fn with_adapters(
    mut document: Document,
    adapters: Vec<Adapter>,
    merging: Merging,
) -> Result<Document> {
    let mut by_position = BTreeMap::<usize, Vec<Adapter>>::new();
    let mut side_branches = Vec::new();
    for adapter in adapters {
        if adapter.layer.is_plain {
            by_position.entry(adapter.position_in(&document)?).or_default().push(adapter);
        } else {
            side_branches.push(adapter);
        }
    }

    for (position, adapters) in by_position {
        if merging == Merging::OnSave {
            document.rewrite_on_save(position, move |weight| merged(weight, &adapters));
        } else if let Some(weight) = &mut document.weights[position] {
            *weight = merged(weight, &adapters)?;
        }
    }
    if side_branches.is_empty() {
        return Ok(document);
    }
    let mut editor = Editor::new(document);
    editor.adapt(&side_branches)?;
    Ok(editor.document)
}

/// `weight` with its `adapters` added. The product of finite factors may still overflow.
fn merged(weight: &Tensor, adapters: &[Adapter]) -> Result<Tensor> {
    let mut merged = weight.clone();
    for adapter in adapters {
        merged = adapter.added_to(&merged)?;
    }
    if !Exempt::of(weight).admits(&merged) {
        return Err(diverged("with its adapter, the weight", &adapters[0].layer.name));
    }
    Ok(merged)
}
