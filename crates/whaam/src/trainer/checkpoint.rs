//! The files that hold a trainer's state: checkpoints, adapters and bare weights.
//!
//! All are safetensors. A checkpoint and an adapter also have a [`Header`] in the file's metadata,
//! by which a file from another model or a damaged one is refused before anything is changed. Users
//! keep these files, so every format version that was ever released must stay readable.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use whaam_data::{Column, safetensors};
use whaam_ir::{Tensor, TensorType, bail, ensure, error};
use whaam_onnx::Document;
use whaam_runtime::Engine;
use whaam_train::is_accumulated;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Result;
use crate::model::metadata::{Key, to_json};
use crate::trainer::clock::Clock;
use crate::trainer::divergence::{Exempt, diverged};
use crate::trainer::updates::Updates;
use crate::trainer::weights::{Weight, Weights};

const FORMAT_VERSION: u64 = 1;
/// The one entry of the file's metadata.
const HEADER_KEY: &str = "whaam";

// What the names of a checkpoint's tensors start with.
const WEIGHT_PREFIX: &str = "weights/";
const STATE_PREFIX: &str = "state/";
const BEST_PREFIX: &str = "best/";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileKind {
    /// All that is needed to go on training.
    Checkpoint,
    /// What a run with LoRA has trained.
    Adapter,
    /// The weights under their own names, with no header, as other tools read them.
    #[serde(skip)]
    Weights,
}

impl FileKind {
    fn describe(self) -> &'static str {
        match self {
            Self::Checkpoint => "a checkpoint",
            Self::Adapter => "an adapter",
            Self::Weights => "a file of weights",
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u64,
    /// A hash of the header's text with this field empty. The first release wrote no digests.
    header_digest: Option<String>,
    kind: FileKind,
    /// See [`Store::fingerprint`].
    #[serde(rename = "model")]
    fingerprint: String,
    /// The factor on the adapters.
    lora_scale: Option<f64>,
    /// The entries of the model's metadata that training wrote.
    #[serde(rename = "recipe")]
    metadata: BTreeMap<String, String>,
    /// Only a checkpoint has these two.
    optimizer: Option<String>,
    clock: Option<Clock>,
    /// A hash of each tensor's bytes, by its name.
    digests: Option<BTreeMap<String, String>>,
    /// See [`Store::keeps_first_choice`].
    #[serde(default)]
    keeps_first_choice: bool,
}

impl Header {
    fn check_digest(&self, name: &str, tensor: &Tensor) -> Result<()> {
        let Some(digests) = &self.digests else { return Ok(()) };
        ensure!(
            digests.get(name) == Some(&digest_of(tensor.bytes())),
            Data,
            "it is damaged: the bytes of '{name}' are not those that were saved"
        );
        Ok(())
    }
}

/// A tensor of a file, and where a trainer keeps it.
struct Entry<'a> {
    name: String,
    /// The slot of the engine's state that it is a value of.
    slot: usize,
    /// For a weight of the best epoch, its position among those. The engine does not hold it.
    best: Option<usize>,
    /// The weight that it is a value of, unless it is other state.
    weight: Option<&'a Weight>,
}

/// A file whose tensors have all been found finite, so that it may replace an earlier one.
pub(crate) struct CheckedFile<'a> {
    store: Store<'a>,
    entries: Vec<Entry<'a>>,
    metadata: HashMap<String, String>,
}

impl CheckedFile<'_> {
    /// Streams it to `out`, with one tensor in memory at a time.
    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        let Self { store, entries, metadata } = self;
        let types: Vec<_> = entries
            .iter()
            .map(|entry| (entry.name.clone(), store.type_of(entry).clone()))
            .collect();
        safetensors::write(out, metadata.clone(), &types, |position| store.read(&entries[position]))
    }
}

/// The contents of a file, once all of them are known to fit the trainer.
pub(crate) struct Restored {
    /// The new values of the engine's state, each with its slot.
    pub state: Vec<(usize, Tensor)>,
    pub best_weights: Vec<Tensor>,
    pub metadata: BTreeMap<String, String>,
    /// Only a checkpoint has one.
    pub clock: Option<Clock>,
}

/// The parts of a trainer that its files are written from and checked against.
pub(crate) struct Store<'a> {
    pub engine: &'a dyn Engine,
    pub weights: &'a Weights,
    pub updates: &'a Updates,
    /// How many nodes of each op the user's model had before any repair, as JSON.
    pub op_counts: &'a str,
    /// Whether the weights are those that the first release chose, where others would be chosen now.
    pub keeps_first_choice: bool,
}

impl<'a> Store<'a> {
    /// Reads all that a file of this `kind` holds, to check it and to take its digests, which come
    /// first in the file. All ranks must call it, and fail alike.
    pub fn checked_file(self, kind: FileKind) -> Result<CheckedFile<'a>> {
        let entries = self.entries(kind, !self.weights.best.is_empty());
        let mut digests = BTreeMap::new();
        for entry in &entries {
            let tensor = self.read(entry)?;
            match entry.weight {
                Some(weight) => weight.check(&tensor)?,
                None => self.check_state(entry.slot, &tensor)?,
            }
            digests.insert(entry.name.clone(), digest_of(tensor.bytes()));
        }

        let mut metadata = HashMap::new();
        if kind != FileKind::Weights {
            let mut header = self.header(kind, digests);
            header.header_digest = Some(digest_of(to_json(&header).as_bytes()));
            metadata.insert(HEADER_KEY.to_string(), to_json(&header));
        }
        Ok(CheckedFile { store: self, entries, metadata })
    }

    fn read(&self, entry: &Entry<'_>) -> Result<Tensor> {
        match entry.best {
            Some(best) => Ok(self.weights.best[best].clone()),
            None => self.engine.read_state(entry.slot),
        }
    }

    /// Fails if `value`, of a slot that holds no weight, has turned NaN or infinite.
    fn check_state(&self, slot: usize, value: &Tensor) -> Result<()> {
        if Exempt::NONE.admits_state(value) {
            return Ok(());
        }
        let state = &self.engine.program().state[slot];
        let weight =
            self.weights.changing.iter().find(|weight| Some(weight.slot) == state.layout_of);
        if weight.is_some_and(|weight| weight.exempt.admits_state(value)) {
            return Ok(());
        }
        Err(diverged("the optimiser's state", &state.port.name))
    }

    /// Checks that `file` is of this `kind` and from a trainer like this one.
    pub fn check(&self, kind: FileKind, file: safetensors::Contents) -> Result<Restored> {
        const ADVICE: &str = "so it is from another model or from other options";

        let header = read_header(&file.metadata, kind)?;
        self.check_header(&header)?;

        let mut tensors = file.tensors;
        let has_best = tensors.keys().any(|name| name.starts_with(BEST_PREFIX));
        let mut state = Vec::new();
        let mut best_weights = Vec::new();
        for entry in self.entries(kind, has_best) {
            let name = &entry.name;
            let tensor =
                tensors.remove(name).ok_or_else(|| error!(Data, "it lacks '{name}', {ADVICE}"))?;
            let found = tensor.ty();
            let expected = self.type_of(&entry);
            ensure!(found == *expected, Data, "'{name}' is {found} and not {expected}, {ADVICE}");
            header.check_digest(name, &tensor)?;
            if entry.best.is_some() {
                best_weights.push(tensor);
            } else {
                state.push((entry.slot, tensor));
            }
        }
        if let Some(name) = tensors.keys().next() {
            bail!(Data, "it also has '{name}', {ADVICE}");
        }
        Ok(Restored { state, best_weights, metadata: header.metadata, clock: header.clock })
    }

    /// The number of bytes in a checkpoint's tensors, without those of a best epoch.
    pub fn checkpoint_size(&self) -> u64 {
        let mut bytes = 0;
        for entry in self.entries(FileKind::Checkpoint, false) {
            let ty = self.type_of(&entry);
            let count: usize = ty.sizes().unwrap_or_default().iter().product();
            bytes += (count * ty.dtype.size()) as u64;
        }
        bytes
    }

    /// The tensors of a file, in order. Only a checkpoint can have those of the best epoch.
    fn entries(&self, kind: FileKind, has_best: bool) -> Vec<Entry<'a>> {
        let is_checkpoint = kind == FileKind::Checkpoint;
        let weights = &self.weights.changing;
        let mut entries = Vec::new();
        for weight in weights {
            let prefix = if is_checkpoint { WEIGHT_PREFIX } else { "" };
            let name = format!("{prefix}{}", weight.parameter.name);
            entries.push(Entry { name, slot: weight.slot, best: None, weight: Some(weight) });
        }
        if !is_checkpoint {
            return entries;
        }

        // The optimiser's moments, accumulated gradients and the random state.
        let weight_slots: BTreeSet<_> = weights.iter().map(|weight| weight.slot).collect();
        for (slot, state) in self.engine.program().state.iter().enumerate() {
            // Sums that serve only the parts of one batch are zero between steps.
            let is_empty = !self.updates.accumulates() && is_accumulated(&state.port.name);
            if !state.is_frozen && !weight_slots.contains(&slot) && !is_empty {
                let name = format!("{STATE_PREFIX}{}", state.port.name);
                entries.push(Entry { name, slot, best: None, weight: None });
            }
        }
        if has_best {
            for (position, weight) in weights.iter().enumerate() {
                let name = format!("{BEST_PREFIX}{}", weight.parameter.name);
                entries.push(Entry {
                    name,
                    slot: weight.slot,
                    best: Some(position),
                    weight: Some(weight),
                });
            }
        }
        entries
    }

    fn type_of(&self, entry: &Entry<'_>) -> &TensorType {
        &self.engine.program().state[entry.slot].port.ty
    }

    fn lora_scale(&self) -> Option<f64> {
        self.weights.adapters.first().map(|adapter| adapter.scale)
    }

    /// A hash of the model's ops and of the weights that do not train.
    fn fingerprint(&self) -> String {
        fingerprint(self.op_counts, &self.weights.model.document)
    }

    fn header(&self, kind: FileKind, digests: BTreeMap<String, String>) -> Header {
        let mut metadata = BTreeMap::new();
        for key in Key::WRITTEN_BY_TRAINING {
            if let Some(value) = self.weights.model.document.metadata(key.name()) {
                metadata.insert(key.name().to_string(), value.to_string());
            }
        }
        let is_checkpoint = kind == FileKind::Checkpoint;
        Header {
            format_version: FORMAT_VERSION,
            header_digest: Some(String::new()),
            kind,
            fingerprint: self.fingerprint(),
            lora_scale: self.lora_scale(),
            metadata,
            optimizer: is_checkpoint.then(|| self.updates.rule().name().into()),
            clock: is_checkpoint.then(|| self.updates.clock.clone()),
            digests: Some(digests),
            keeps_first_choice: self.keeps_first_choice,
        }
    }

    fn check_header(&self, header: &Header) -> Result<()> {
        ensure!(
            header.fingerprint == self.fingerprint(),
            Data,
            "it is from another model, or from a run in which other parameters trained"
        );
        ensure!(
            header.lora_scale == self.lora_scale(),
            Data,
            "its LoRA has alpha / rank = {}, and this trainer's {}",
            to_json(&header.lora_scale),
            to_json(&self.lora_scale())
        );
        if let Some(found) = &header.optimizer {
            let expected = self.updates.rule().name();
            ensure!(found == expected, Data, "it is from the optimiser {found}, not {expected}");
        }
        Ok(())
    }
}

fn fingerprint(op_counts: &str, frozen: &Document) -> String {
    hash_of_stored(frozen, xxh3_64(op_counts.as_bytes()))
}

/// A hash of the tensors that `document` stores, which goes on from `seed`.
///
/// Repairs add biases of zeros and copy shared weights. Zeros and copies are left out, so that a
/// release which repairs more still gives the same hash.
pub(crate) fn hash_of_stored(document: &Document, seed: u64) -> String {
    let mut digests = BTreeSet::new();
    for (_, tensor) in document.stored() {
        if tensor.bytes().iter().any(|&byte| byte != 0) {
            digests.insert(Column::digest(tensor));
        }
    }
    let mut hash = seed;
    for digest in digests {
        hash = xxh3_64_with_seed(&digest.to_le_bytes(), hash);
    }
    format!("{hash:016x}")
}

pub(crate) fn digest_of(bytes: &[u8]) -> String {
    format!("{:016x}", xxh3_64(bytes))
}

fn read_header(metadata: &HashMap<String, String>, kind: FileKind) -> Result<Header> {
    let expected = kind.describe();
    let text = metadata.get(HEADER_KEY);
    let text =
        text.ok_or_else(|| error!(Data, "it holds tensors, but is not {expected} of whaam's"))?;
    let damaged = |why| error!(Data, "its header is damaged: {why}");

    // The version is looked at first, since a later one may have other fields.
    let header: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
    let version = &header["format_version"];
    ensure!(
        *version == FORMAT_VERSION,
        Unsupported,
        "it has format version {version}, and this whaam reads {FORMAT_VERSION}; upgrade whaam"
    );
    let header: Header = serde_json::from_value(header).map_err(damaged)?;
    if let Some(digest) = &header.header_digest {
        ensure!(
            *digest == digest_of(text.replacen(digest, "", 1).as_bytes()),
            Data,
            "its header is damaged: it is not the one that was saved"
        );
    }
    ensure!(header.kind == kind, Data, "it is {}, not {expected}", header.kind.describe());
    Ok(header)
}

/// Whether `file` was stored with the first release's choice of weights.
pub(super) fn has_first_choice(file: &safetensors::Contents, kind: FileKind) -> Result<bool> {
    let header = read_header(&file.metadata, kind)?;
    Ok(header.digests.is_none() || header.keeps_first_choice)
}

/// Whether `file` is one of whaam's checkpoints or adapters.
pub(crate) fn has_header(file: &safetensors::Contents) -> bool {
    file.metadata.contains_key(HEADER_KEY)
}

/// An adapter that is read without a trainer.
pub(crate) struct StoredAdapter {
    pub tensors: BTreeMap<String, Tensor>,
    pub scale: f64,
    /// The entries of the model's metadata that its run wrote.
    pub metadata: BTreeMap<String, String>,
    fingerprint: String,
}

impl StoredAdapter {
    pub fn new(file: safetensors::Contents) -> Result<Self> {
        let header = read_header(&file.metadata, FileKind::Adapter)?;
        for (name, tensor) in &file.tensors {
            header.check_digest(name, tensor)?;
        }
        Ok(Self {
            tensors: file.tensors,
            scale: header.lora_scale.unwrap_or(1.0),
            metadata: header.metadata,
            fingerprint: header.fingerprint,
        })
    }

    /// Whether it was trained on the user's `original`, of which `frozen` has the weights that it lacks.
    pub fn is_for(&self, original: &Document, frozen: &Document) -> bool {
        let op_counts = to_json(&whaam_edit::fingerprinted_ops(original));
        self.fingerprint == fingerprint(&op_counts, frozen)
    }
}

/// What a checkpoint says of its run.
pub(crate) struct StoredRun {
    /// The entries of the model's metadata that it wrote.
    pub metadata: BTreeMap<String, String>,
    pub settings: BTreeMap<String, String>,
}

impl StoredRun {
    /// A file that cannot be read has none, and is reported when it is loaded.
    pub fn read(path: &Path) -> Option<Self> {
        let file = File::open(path).ok()?;
        let metadata = safetensors::read_metadata(&file, file.metadata().ok()?.len()).ok()?;
        let header = read_header(&metadata, FileKind::Checkpoint).ok()?;
        Some(Self { metadata: header.metadata, settings: header.clock?.position?.settings })
    }
}

/// Reads the safetensors file at `path` and gives it to `apply`. Either's error names the file.
pub(crate) fn with_file(
    path: &Path,
    apply: impl FnOnce(safetensors::Contents) -> Result<()>,
) -> Result<()> {
    read_file(path).and_then(apply).map_err(|error| error.within(path.display()))
}

pub(crate) fn read_file(path: &Path) -> Result<safetensors::Contents> {
    let unreadable = |why| error!(Io, "cannot read it: {why}");
    let file = File::open(path).map_err(unreadable)?;
    let size = file.metadata().map_err(unreadable)?.len();
    safetensors::read(&mut BufReader::new(file) as &mut dyn Read, size)
}

pub(crate) fn read_bytes(mut bytes: &[u8]) -> Result<safetensors::Contents> {
    let size = bytes.len() as u64;
    safetensors::read(&mut bytes as &mut dyn Read, size)
}
