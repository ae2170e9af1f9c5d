//! Saves and loads what a trainer has learnt: its export, its checkpoints, its adapters and its weights.

use std::io;
use std::path::Path;

use whaam_data::safetensors;
use whaam_ir::{ensure, error};
use whaam_onnx::write_atomically;

use crate::adapter::{AdapterFile, Merging};
use crate::trainer::checkpoint::{self, FileKind, Store};
use crate::{Error, ErrorKind, Model, Result, TensorView, Trainer};

impl Trainer {
    /// The user's own graph, repaired, with the current weights. Fails if one has turned NaN or
    /// infinite, as does every method that saves them.
    pub fn to_model(&self) -> Result<Model> {
        self.weights.to_model(self.engine.as_ref(), Merging::Now)
    }

    /// Saves [`to_model`](Self::to_model) atomically.
    pub fn export(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        // All ranks must fail together, since an error while rank 0 writes ends the job.
        if self.ranks.are_many() {
            self.weights.check(self.engine.as_ref()).map_err(|error| not_written(error, path))?;
        }
        self.ranks.write_once(
            || {
                let model = self.weights.to_model(self.engine.as_ref(), Merging::OnSave);
                let saved =
                    model.map_err(|error| not_written(error, path))?.save_with_warning(path);
                let warning = saved.map_err(|error| {
                    if error.kind() == ErrorKind::Diverged {
                        not_written(error, path)
                    } else {
                        error
                    }
                })?;
                self.reading().warnings.extend(warning);
                Ok(())
            },
            || self.weights.read_and_discard(self.engine.as_ref()),
        )
    }

    /// Atomically writes the weights, the optimiser's state, the rate and its schedule, the random
    /// state and the position in the data.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(FileKind::Checkpoint, path.as_ref())
    }

    /// Restores a checkpoint of a trainer with the same model and options, or else changes nothing.
    /// If it is from the middle of a [`fit`](Self::fit), the same call goes on from there.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::with_file(path.as_ref(), |file| self.restore(FileKind::Checkpoint, file))
    }

    /// What [`save_checkpoint`](Self::save_checkpoint) writes.
    pub fn checkpoint_bytes(&self) -> Result<Vec<u8>> {
        self.to_bytes(FileKind::Checkpoint)
    }

    /// Like [`load_checkpoint`](Self::load_checkpoint).
    pub fn load_checkpoint_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.restore(FileKind::Checkpoint, checkpoint::read_bytes(bytes)?)
    }

    /// Atomically writes all that a run with LoRA has trained, a new head included.
    pub fn save_adapter(&self, path: impl AsRef<Path>) -> Result<()> {
        self.check_has_adapters()?;
        self.save(FileKind::Adapter, path.as_ref())
    }

    /// Restores an adapter for the same model, head and LoRA, or else changes nothing. `path` may also
    /// be a folder of PEFT's, whose layers must be among this LoRA's, with no higher rank.
    pub fn load_adapter(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.check_has_adapters()?;
        let path = path.as_ref();
        let loaded = AdapterFile::open(path).and_then(|file| match file {
            AdapterFile::Whaam(file) => self.restore(FileKind::Adapter, file),
            AdapterFile::Peft(peft) => self.load_peft(&peft),
        });
        loaded.map_err(|error| error.within(path.display()))
    }

    /// What [`save_adapter`](Self::save_adapter) writes.
    pub fn adapter_bytes(&self) -> Result<Vec<u8>> {
        self.check_has_adapters()?;
        self.to_bytes(FileKind::Adapter)
    }

    /// Like [`load_adapter`](Self::load_adapter).
    pub fn load_adapter_bytes(&mut self, bytes: &[u8]) -> Result<()> {
        self.check_has_adapters()?;
        self.restore(FileKind::Adapter, checkpoint::read_bytes(bytes)?)
    }

    /// Atomically writes the weights and running statistics that change, under their own names.
    pub fn save_weights(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save(FileKind::Weights, path.as_ref())
    }

    /// Does [`set_weights`](Self::set_weights) with the tensors of a safetensors file.
    pub fn load_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        checkpoint::with_file(path.as_ref(), |file| {
            let mut weights = Vec::new();
            for (name, tensor) in &file.tensors {
                weights.push((name.as_str(), TensorView(tensor.view())));
            }
            self.set_weights(&weights)
        })
    }
}

impl Trainer {
    pub(crate) fn store(&self) -> Store<'_> {
        Store {
            engine: self.engine.as_ref(),
            weights: &self.weights,
            updates: &self.updates,
            op_counts: &self.about.op_counts,
            keeps_first_choice: self.keeps_first_choice(),
        }
    }

    pub(super) fn check_has_adapters(&self) -> Result<()> {
        let adapters = &self.weights.adapters;
        ensure!(!adapters.is_empty(), Options, "only a trainer with LoRA has an adapter");
        Ok(())
    }

    fn save(&self, kind: FileKind, path: &Path) -> Result<()> {
        let file = self.store().checked_file(kind).map_err(|error| not_written(error, path))?;
        self.ranks.write_once(
            || write_atomically(path, |out| file.write(out)),
            || file.write(&mut io::sink()).map_err(|why| error!(Io, "{why}")),
        )
    }

    fn to_bytes(&self, kind: FileKind) -> Result<Vec<u8>> {
        let mut file = InMemory(Vec::new());
        self.store().checked_file(kind)?.write(&mut file).map_err(|why| match why.kind() {
            io::ErrorKind::OutOfMemory => error!(Memory, "cannot allocate memory for the file"),
            _ => error!(Io, "{why}"),
        })?;
        Ok(file.0)
    }

    /// Takes the state in `file`, if that is from a trainer with this one's choice of weights.
    pub(super) fn restore_as_it_is(
        &mut self,
        kind: FileKind,
        file: safetensors::Contents,
    ) -> Result<()> {
        let restored = self.store().check(kind, file)?;
        self.weights.write_given(self.engine.as_mut(), restored.state)?;
        for (key, value) in restored.metadata {
            self.weights.model.document.set_metadata(&key, Some(value));
        }
        if let Some(clock) = restored.clock {
            self.updates.clock = clock;
            self.weights.best = restored.best_weights;
            self.is_resuming = true;
        }
        Ok(())
    }
}

/// Adds to an `error` from before any writing what that means for the file at `path`.
pub(super) fn not_written(error: Error, path: &Path) -> Error {
    let outcome = if path.exists() { "is left as it was" } else { "was not written" };
    Error::new(error.kind(), format_args!("{error}. '{}' {outcome}", path.display()))
}

/// A file in memory. If that runs out it fails, where a plain `Vec` would end the process.
struct InMemory(Vec<u8>);

impl io::Write for InMemory {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.try_reserve(bytes.len())?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
