//! Finds the module of the source model for each adapter, and writes the folder that PEFT loads.

use std::collections::{BTreeMap, HashMap};
use std::io::Write;
use std::path::Path;

use serde_json::{Map, Value, json};
use whaam_data::destination::{check_destination, folder_of};
use whaam_data::safetensors;
use whaam_edit::{Adapter, Layer};
use whaam_ir::{DType, Tensor, bail, ensure, error};
use whaam_onnx::write_atomically;

use super::{CONFIG_FILE, FACTOR_SUFFIXES, MODULE_PREFIX, TENSOR_FILE};
use crate::model::folder::{GENAI_CONFIG, TRANSFORMERS_CONFIG, read_settings};
use crate::{Model, Result};

/// The types of model whose modules Transformers names as it does Llama's.
const NAMED_LIKE_LLAMA: [&str; 11] = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma",
    "gemma2",
    "gemma3_text",
    "granite",
    "olmo",
    "olmo2",
    "smollm3",
];
/// Its queries, keys and values are one module, and so are the gate and the layer beside it.
const PHI_3: &str = "phi3";

/// An adapter that is ready to be written.
pub(crate) struct PeftFolder {
    config: Value,
    tensors: Vec<(String, Tensor)>,
}

/// An adapter, as some of the outputs of one of the source model's modules.
struct Piece {
    adapter: Adapter,
    first_output: usize,
    module_outputs: usize,
}

impl Piece {
    fn whole(adapter: Adapter) -> Self {
        Self { first_output: 0, module_outputs: adapter.layer.out_features, adapter }
    }
}

impl PeftFolder {
    /// For `adapters` on the layers of `model`.
    pub fn new(model: &Model, adapters: &[Adapter], is_language_model: bool) -> Result<Self> {
        let settings = source_settings(model, TRANSFORMERS_CONFIG)?;
        let modules = by_module(model, adapters)?;
        let rank = adapters[0].rank();
        let scale = adapters[0].scale;

        let mut tensors = Vec::new();
        let mut ranks = Map::new();
        let mut alphas = Map::new();
        for (module, pieces) in &modules {
            let factors = stacked(pieces)?;
            let module_rank = factors[0].shape()[0];
            if module_rank != rank {
                ranks.insert(module.clone(), module_rank.into());
                alphas.insert(module.clone(), alpha(scale, module_rank));
            }
            for (suffix, factor) in FACTOR_SUFFIXES.iter().zip(factors) {
                tensors.push((format!("{MODULE_PREFIX}{module}{suffix}"), factor));
            }
        }

        let config = json!({
            "peft_type": "LORA",
            "task_type": is_language_model.then_some("CAUSAL_LM"),
            "base_model_name_or_path": settings["_name_or_path"].as_str(),
            "r": rank,
            "lora_alpha": alpha(scale, rank),
            "rank_pattern": ranks,
            "alpha_pattern": alphas,
            "lora_dropout": 0.0,
            "bias": "none",
            "fan_in_fan_out": adapters.iter().all(|adapter| adapter.layer.is_conv1d()),
            "inference_mode": true,
            "target_modules": modules.keys().collect::<Vec<_>>(),
        });
        Ok(Self { config, tensors })
    }

    /// Fails if [`write`](Self::write) could not write `folder`.
    pub fn check_destination(folder: &Path) -> Result<()> {
        if !folder.exists() {
            // This drops a slash at the end.
            return check_destination(folder.components().as_path(), &[]);
        }
        let shown = folder.display();
        ensure!(folder.is_dir(), Io, "cannot write the folder '{shown}': a file has that name");
        check_destination(&folder.join(CONFIG_FILE), &[])?;
        check_destination(&folder.join(TENSOR_FILE), &[])
    }

    /// Each of the two files appears whole or not at all. Other files in `folder` stay.
    pub fn write(&self, folder: &Path) -> Result<()> {
        Self::check_destination(folder)?;
        std::fs::create_dir_all(folder)
            .map_err(|why| error!(Io, "cannot make the folder '{}': {why}", folder.display()))?;
        let types: Vec<_> =
            self.tensors.iter().map(|(name, tensor)| (name.clone(), tensor.ty())).collect();
        let metadata = HashMap::from([("format".into(), "pt".into())]);
        write_atomically(&folder.join(TENSOR_FILE), |out| {
            safetensors::write(out, metadata, &types, |position| {
                Ok(self.tensors[position].1.clone())
            })
        })?;
        write_atomically(&folder.join(CONFIG_FILE), |out| writeln!(out, "{:#}", self.config))
    }
}

/// PEFT declares alpha an integer, though it takes any number.
fn alpha(scale: f64, rank: usize) -> Value {
    let alpha = scale * rank as f64;
    let whole = alpha.round() as u32;
    if f64::from(whole) / rank as f64 == scale { whole.into() } else { alpha.into() }
}

/// The settings in the file `name` beside the model, or null.
fn source_settings(model: &Model, name: &str) -> Result<Value> {
    match (&model.folder, &model.path) {
        (Some(folder), _) => read_settings(&folder.root, name),
        (None, Some(path)) => read_settings(folder_of(path), name),
        (None, None) => Ok(Value::Null),
    }
}

/// Whether a model whose file lacks its modules' names is a Phi-3. If not, they are Llama's.
fn is_phi_3(model: &Model) -> Result<bool> {
    let transformers = source_settings(model, TRANSFORMERS_CONFIG)?;
    let genai = source_settings(model, GENAI_CONFIG)?;
    let Some(kind) = transformers["model_type"].as_str().or(genai["model"]["type"].as_str()) else {
        bail!(
            Options,
            "PEFT needs the names that the layers have in Transformers, and the model's file lacks \
             them. Put its {TRANSFORMERS_CONFIG} or {GENAI_CONFIG} beside it, or save the adapter \
             in whaam's format"
        );
    };
    ensure!(
        kind == PHI_3 || NAMED_LIKE_LLAMA.contains(&kind),
        Unsupported,
        "PEFT needs the names that the layers have in Transformers. The model's file lacks them, \
         and whaam does not know those of a '{kind}'; save the adapter in whaam's format"
    );
    Ok(kind == PHI_3)
}

fn by_module(model: &Model, adapters: &[Adapter]) -> Result<BTreeMap<String, Vec<Piece>>> {
    let is_renamed = |layer: &Layer| layer.standard_name.is_some() && !layer.is_last;
    let is_phi_3 = adapters.iter().any(|adapter| is_renamed(&adapter.layer)) && is_phi_3(model)?;
    let wrapper = whaam_edit::wrapper_prefix(&model.document);

    let mut modules = BTreeMap::<_, Vec<_>>::new();
    for adapter in adapters {
        let layer = &adapter.layer;
        let pieces = match (&layer.standard_name, &layer.origin) {
            (Some(name), _) if is_phi_3 => vec![in_phi_3(name, adapter)],
            (Some(_), _) => in_llama(adapter)?,
            (None, Some(origin)) if origin.ends_with(".weight") => {
                let name = layer.module_name();
                let name = name.strip_prefix(&wrapper).unwrap_or(name);
                vec![(name.into(), Piece::whole(adapter.clone()))]
            }
            (None, _) => bail!(
                Unsupported,
                "PEFT needs the name of each layer's module, and the model's file does not say which \
                 '{}' is from; save the adapter in whaam's format",
                layer.name
            ),
        };
        for (name, piece) in pieces {
            modules.entry(name).or_default().push(piece);
        }
    }
    Ok(modules)
}

/// The modules that `adapter` is for. Where queries, keys and values are merged, all three get its A.
fn in_llama(adapter: &Adapter) -> Result<Vec<(String, Piece)>> {
    let mut pieces = Vec::new();
    for part in adapter.split()? {
        let name = part.layer.standard_name.clone().unwrap_or_default();
        ensure!(
            !name.ends_with("qkv_proj") && !name.ends_with("gate_up_proj"),
            Unsupported,
            "'{name}' is several of the source model's layers, and the file does not show where each ends"
        );
        pieces.push((name, Piece::whole(part)));
    }
    Ok(pieces)
}

fn in_phi_3(name: &str, adapter: &Adapter) -> (String, Piece) {
    let (block, role) = name.rsplit_once('.').unwrap_or(("", name));
    let outputs = adapter.layer.out_features;
    let adapter = adapter.clone();
    if let Some(part) = adapter.layer.part {
        let piece = Piece { adapter, first_output: part.start, module_outputs: part.whole };
        return (format!("{block}.qkv_proj"), piece);
    }
    let first_output = match role {
        "gate_proj" => 0,
        "up_proj" => outputs,
        _ => return (name.into(), Piece::whole(adapter)),
    };
    (format!("{block}.gate_up_proj"), Piece { adapter, first_output, module_outputs: 2 * outputs })
}

/// A and B of a module with these `pieces`. Its rank is the sum of theirs.
fn stacked(pieces: &[Piece]) -> Result<[Tensor; 2]> {
    let rank: usize = pieces.iter().map(|piece| piece.adapter.rank()).sum();
    let inputs = pieces[0].adapter.layer.in_features;
    let outputs = pieces[0].module_outputs;
    let mut a = Vec::new();
    let mut b = vec![0.0; outputs * rank];
    let mut first_column = 0;
    for Piece { adapter, first_output, module_outputs } in pieces {
        let is_alike = adapter.layer.in_features == inputs && *module_outputs == outputs;
        ensure!(is_alike, Unsupported, "two layers are called '{}'", adapter.layer.module_name());
        a.extend(adapter.factors[0].floats());
        for (row, values) in adapter.factors[1].floats().chunks(adapter.rank()).enumerate() {
            b[(first_output + row) * rank + first_column..][..values.len()].copy_from_slice(values);
        }
        first_column += adapter.rank();
    }
    Ok([
        Tensor::from_floats(DType::F32, &[rank, inputs], a)?,
        Tensor::from_floats(DType::F32, &[outputs, rank], b)?,
    ])
}
