//! Checkpoints, adapters and weights, in safetensors.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use whaam_data::{Column, safetensors};
use whaam_ir::{Tensor, ensure, error};
use whaam_onnx::write_atomically;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::model::metadata::{Key, json};
use crate::trainer::position::Clock;
use crate::{Result, TensorView, Trainer};

const FORMAT_VERSION: u64 = 1;
/// The one entry of the file's metadata, which holds a [`Header`].
const HEADER_KEY: &str = "whaam";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Checkpoint,
    Adapter,
}

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u64,
    kind: Kind,
    /// A digest of the ops, and of the weights that do not train.
    model: String,
    /// The factor on the adapters.
    lora_scale: Option<f64>,
    /// Entries of the model's metadata.
    recipe: BTreeMap<String, String>,
    /// These are absent in an adapter.
    optimizer: Option<String>,
    clock: Option<Clock>,
}

/// Where a stored tensor lives in a trainer.
#[derive(Clone, Copy)]
enum Home {
    Slot(usize),
    /// The position among the weights of the best epoch.
    Best(usize),
}

fn from_file<R>(path: &Path, read: impl FnOnce(&mut dyn Read, u64) -> Result<R>) -> Result<R> {
    let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
    let opened = opened.map_err(|why| error!(Io, "cannot read it: {why}"));
    opened
        .and_then(|(size, file)| read(&mut BufReader::new(file), size))
        .map_err(|error| error.within(path.display()))
}

impl Trainer {
    /// Zeros and copies are left out, so that repairs do not change it.
    fn fingerprint(&self) -> String {
        let frozen = self.model.document.stored().map(|own| own.1);
        let digests: BTreeSet<_> = frozen
            .filter(|own| own.bytes().iter().any(|&byte| byte != 0))
            .map(Column::digest)
            .collect();
        let start = xxh3_64(self.op_counts.as_bytes());
        format!(
            "{:016x}",
            digests.iter().fold(start, |all, own| xxh3_64_with_seed(&own.to_le_bytes(), all))
        )
    }

    /// The tensors of a checkpoint, or else just the weights.
    fn contents(&self, kind: Option<Kind>, has_best: bool) -> Vec<(String, Home)> {
        let weights = |prefix: &'static str| {
            self.weights
                .iter()
                .map(move |own| (format!("{prefix}{}", own.0.name), Home::Slot(own.1)))
        };
        if kind != Some(Kind::Checkpoint) {
            return weights("").collect();
        }
        let is_weight: BTreeSet<_> = self.weights.iter().map(|own| own.1).collect();
        let others = self
            .engine
            .program()
            .state
            .iter()
            .enumerate()
            .filter(|(at, slot)| !slot.is_frozen && !is_weight.contains(at));
        let others = others.map(|(at, slot)| (format!("state/{}", slot.port.name), Home::Slot(at)));
        let best = weights("best/")
            .enumerate()
            .map(|(at, own)| (own.0, Home::Best(at)))
            .filter(|_| has_best);
        weights("weights/").chain(others).chain(best).collect()
    }

    fn type_of(&self, home: Home) -> &whaam_ir::TensorType {
        let slot = match home {
            Home::Slot(slot) => slot,
            Home::Best(position) => self.weights[position].1,
        };
        &self.engine.program().state[slot].port.ty
    }

    fn lora_scale(&self) -> Option<f64> {
        self.adapters.first().map(|adapter| adapter.scale)
    }

    fn write(&self, kind: Option<Kind>, out: &mut dyn Write) -> io::Result<()> {
        let header = |kind| {
            let recorded = |key: Key| {
                Some((key.name().into(), self.model.document.metadata(key.name())?.into()))
            };
            let is_whole = kind == Kind::Checkpoint;
            let header = Header {
                format_version: FORMAT_VERSION,
                kind,
                model: self.fingerprint(),
                lora_scale: self.lora_scale(),
                recipe: Key::TRAINED.into_iter().filter_map(recorded).collect(),
                optimizer: is_whole.then(|| self.groups[0].rule.name().into()),
                clock: is_whole.then(|| self.clock.clone()),
            };
            (HEADER_KEY.into(), json(&header))
        };
        let contents = self.contents(kind, !self.best.is_empty());
        let types: Vec<_> =
            contents.iter().map(|own| (own.0.clone(), self.type_of(own.1).clone())).collect();
        safetensors::write(out, HashMap::from_iter(kind.map(header)), &types, |at| {
            match contents[at].1 {
                Home::Slot(slot) => self.engine.read_state(slot),
                Home::Best(position) => Ok(self.best[position].clone()),
            }
        })
    }

    fn save(&self, kind: Option<Kind>, path: &Path) -> Result<()> {
        self.ranks.write_once(
            || write_atomically(path, |file| self.write(kind, file)),
            || self.write(kind, &mut io::sink()).map_err(|why| error!(Io, "{why}")),
        )
    }

    fn header_in(&self, metadata: &HashMap<String, String>, kind: Kind) -> Result<Header> {
        let name = |kind| if kind == Kind::Adapter { "an adapter" } else { "a checkpoint" };
        let text = metadata.get(HEADER_KEY).ok_or_else(|| {
            error!(Data, "it holds tensors, but is not {} of whaam's", name(kind))
        })?;
        let damaged = |why| error!(Data, "its header is damaged: {why}");
        let header: serde_json::Value = serde_json::from_str(text).map_err(damaged)?;
        let version = &header["format_version"];
        ensure!(
            *version == FORMAT_VERSION,
            Unsupported,
            "it has format version {version}, and this whaam reads {FORMAT_VERSION}; upgrade whaam"
        );
        let header: Header = serde_json::from_value(header).map_err(damaged)?;
        ensure!(header.kind == kind, Data, "it is {}, not {}", name(header.kind), name(kind));
        ensure!(
            header.model == self.fingerprint(),
            Data,
            "it is from another model, or from a run in which other parameters trained"
        );
        let (found, own) = (header.lora_scale, self.lora_scale());
        ensure!(
            found == own,
            Data,
            "its LoRA has alpha / rank = {}, and this trainer's {}",
            json(&found),
            json(&own)
        );
        let (found, own) = (header.optimizer.as_deref(), self.groups[0].rule.name());
        ensure!(
            found.is_none_or(|found| found == own),
            Data,
            "it is from the optimiser {}, not {own}",
            found.unwrap_or(own)
        );
        Ok(header)
    }

    /// Changes nothing unless all of it fits.
    fn read(&mut self, kind: Kind, source: &mut dyn Read, size: u64) -> Result<()> {
        let safetensors::Contents { metadata, mut tensors } = safetensors::read(source, size)?;
        let header = self.header_in(&metadata, kind)?;
        let has_best =
            kind == Kind::Checkpoint && tensors.keys().any(|name| name.starts_with("best/"));
        let (mut state, mut best) = (Vec::<(usize, Tensor)>::new(), Vec::new());
        let advice = "so it is from another model or from other options";
        for (name, home) in self.contents(Some(kind), has_best) {
            let tensor =
                tensors.remove(&name).ok_or_else(|| error!(Data, "it lacks '{name}', {advice}"))?;
            ensure!(
                tensor.ty() == *self.type_of(home),
                Data,
                "'{name}' is {} and not {}, {advice}",
                tensor.ty(),
                self.type_of(home)
            );
            match home {
                Home::Slot(slot) => state.push((slot, tensor)),
                Home::Best(_) => best.push(tensor),
            }
        }
        tensors.keys().try_for_each(|name| Err(error!(Data, "it also has '{name}', {advice}")))?;
        self.engine.write_state(state)?;
        header
            .recipe
            .into_iter()
            .for_each(|(key, value)| self.model.document.set_metadata(&key, Some(value)));
        if let Some(clock) = header.clock {
            (self.clock, self.best, self.resumes) = (clock, best, true);
        }
        Ok(())
    }

    fn to_bytes(&self, kind: Kind) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.write(Some(kind), &mut bytes).map(|()| bytes).map_err(|why| error!(Io, "{why}"))
    }

    /// The number of bytes in a checkpoint's tensors.
    #[doc(hidden)]
    pub fn checkpoint_size(&self) -> u64 {
        let size = |ty: &whaam_ir::TensorType| {
            ty.sizes().unwrap_or_default().iter().product::<usize>() * ty.dtype.size()
        };
        self.contents(Some(Kind::Checkpoint), false)
            .iter()
            .map(|own| size(self.type_of(own.1)) as u64)
            .sum()
    }

    fn check_lora(&self) -> Result<()> {
        ensure!(!self.adapters.is_empty(), Options, "only a trainer with LoRA has an adapter");
        Ok(())
    }

    /// Atomically writes the weights, the optimiser's state, the rate and its schedule, the random
    /// state and the position in the data.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(Some(Kind::Checkpoint), path.as_ref())
    }

    /// Restores a checkpoint of a trainer with the same model and options, or else changes nothing.
    /// If it is from the middle of a [`fit`](Self::fit), the same call goes on from there.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        from_file(path.as_ref(), |source, size| self.read(Kind::Checkpoint, source, size))
    }

    /// What [`save_checkpoint`](Self::save_checkpoint) writes.
    pub fn checkpoint_bytes(&self) -> Result<Vec<u8>> {
        self.to_bytes(Kind::Checkpoint)
    }

    /// Like [`load_checkpoint`](Self::load_checkpoint).
    pub fn load_checkpoint_bytes(&mut self, mut bytes: &[u8]) -> Result<()> {
        let size = bytes.len() as u64;
        self.read(Kind::Checkpoint, &mut bytes, size)
    }

    /// Atomically writes all that a run with LoRA has trained, a new head included.
    pub fn save_adapter(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_lora()?;
        self.save(Some(Kind::Adapter), path.as_ref())
    }

    /// Restores an adapter for the same model, head and LoRA, or else changes nothing.
    pub fn load_adapter(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_lora()?;
        from_file(path.as_ref(), |source, size| self.read(Kind::Adapter, source, size))
    }

    /// What [`save_adapter`](Self::save_adapter) writes.
    pub fn adapter_bytes(&self) -> Result<Vec<u8>> {
        self.check_lora().and_then(|()| self.to_bytes(Kind::Adapter))
    }

    /// Like [`load_adapter`](Self::load_adapter).
    pub fn load_adapter_bytes(&mut self, mut bytes: &[u8]) -> Result<()> {
        let size = bytes.len() as u64;
        self.check_lora().and_then(|()| self.read(Kind::Adapter, &mut bytes, size))
    }

    /// Atomically writes the weights and running statistics that change, under their own names.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(None, path.as_ref())
    }

    /// Does [`set_weights`](Self::set_weights) with the tensors of a safetensors file.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        from_file(path.as_ref(), |source, size| {
            let tensors = safetensors::read(source, size)?.tensors;
            self.set_weights(&Vec::from_iter(
                tensors.iter().map(|(name, own)| (name.as_str(), TensorView(own.view()))),
            ))
        })
    }
}
