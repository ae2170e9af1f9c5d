//! Writes a [`Document`] as an ONNX file.
//!
//! Saving may replace the very model that was loaded, so a crash must leave either the old file or
//! the new one. A model that is too large for protobuf gets a second file for its weights.
//!
//! Weights are written from where they lie, so saving takes little memory.

use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::sync::Arc;

use atomic_write_file::AtomicWriteFile;
use buffa::{Message, Rope};
use bytes::Bytes;
use whaam_ir::{Result, Tensor, ensure, error};

use crate::Document;
use crate::file::external::EXTERNAL;
use crate::proto::{ModelProto, StringStringEntryProto as Entry, TensorProto, text};

/// Protobuf stops at 2 GiB. With more bytes of weights than this, they go to a second file.
const LARGEST_EMBEDDED: usize = 1900 << 20;
/// Tensors of fewer bytes stay in the model, where other tools' shape inference can read them.
const SMALLEST_EXTERNAL: usize = 1024;

/// Writes a file that appears whole and synced, or not at all.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<AtomicWriteFile>) -> io::Result<()>,
) -> Result<()> {
    // The new file is renamed over the old one, which would destroy a device or a pipe.
    let is_replaceable = path.is_file() || !path.exists();
    ensure!(is_replaceable, Io, "cannot write '{}': it is not a regular file", path.display());

    let written = AtomicWriteFile::open(path).and_then(|file| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.into_inner()?.commit()
    });
    written.map_err(|why| error!(Io, "cannot write '{}': {why}", path.display()))
}

/// Some consecutive bytes of a file.
struct Piece {
    bytes: Bytes,
    /// The position of the initializer whose data they are, if they are that.
    initializer: Option<usize>,
}

impl Document {
    /// The model as the bytes of one file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in self.pieces(&self.to_proto())? {
            let contents = self.contents(&piece)?;
            bytes
                .try_reserve(contents.len())
                .map_err(|_| error!(Memory, "cannot allocate memory for the model's file"))?;
            bytes.extend_from_slice(&contents);
        }
        Ok(bytes)
    }

    /// Has `rewrite` applied to the float weight at `position` just before that is written, so that the
    /// new values of all weights never exist at once. Nothing but saving sees the change.
    pub fn rewrite_on_save(
        &mut self,
        position: usize,
        rewrite: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
    ) {
        self.rewrites.insert(position, Arc::new(rewrite));
    }

    /// The model with the values that saving would give its weights.
    pub fn rewritten(&self) -> Result<Self> {
        let mut document = self.clone();
        for (position, rewrite) in std::mem::take(&mut document.rewrites) {
            if let Some(weight) = &mut document.weights[position] {
                *weight = rewrite(weight)?;
            }
        }
        Ok(document)
    }

    /// Writes the model: as one file if that can hold it, and else its data first and itself last.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_with_limit(path, LARGEST_EMBEDDED, None)
    }

    /// Like [`save`](Self::save), into a new folder, where the data file can be called `data_name`. If
    /// that `is_wanted`, even a small model gets one. Returns whether it was written.
    pub fn save_with_data_file(
        &self,
        path: &Path,
        data_name: &str,
        is_wanted: bool,
    ) -> Result<bool> {
        self.save_with_limit(path, if is_wanted { 0 } else { LARGEST_EMBEDDED }, Some(data_name))?;
        Ok(path.with_file_name(data_name).exists())
    }

    fn save_with_limit(
        &self,
        path: &Path,
        largest_embedded: usize,
        data_name: Option<&str>,
    ) -> Result<()> {
        let mut model = self.to_proto();
        let weights_size: usize =
            self.weights.iter().flatten().map(|weight| weight.bytes().len()).sum();
        if weights_size > largest_embedded {
            let initializers = &mut model.graph.get_or_insert_default().initializer;
            self.move_to_data_file(initializers, path, data_name)?;
        }
        self.write_pieces(&self.pieces(&model)?, path)
    }

    /// The encoding of `model`, in which each initializer's data is a piece of its own.
    fn pieces(&self, model: &ModelProto) -> Result<Vec<Piece>> {
        let mut rope = Rope::with_min_segment(1);
        let encoded = model.try_encode(&mut rope);
        encoded.map_err(|_| error!(Unsupported, "the model is over 2 GiB; save it to a path"))?;

        // The rope shares the initializers' memory, and has them in their order.
        let mut blocks = Vec::new();
        for (position, tensor) in model.graph.initializer.iter().enumerate().rev() {
            if let Some(data) = tensor.raw_data.as_ref().filter(|data| !data.is_empty()) {
                blocks.push((position, data.as_ptr()));
            }
        }
        let mut pieces = Vec::new();
        for bytes in rope.into_segments() {
            let block = blocks.pop_if(|(_, start)| *start == bytes.as_ptr());
            pieces.push(Piece { bytes, initializer: block.map(|(position, _)| position) });
        }
        ensure!(blocks.is_empty(), Internal, "the encoder has copied a weight");
        Ok(pieces)
    }

    /// What is written for `piece`.
    fn contents(&self, piece: &Piece) -> Result<Bytes> {
        if let Some(position) = piece.initializer
            && let Some(rewrite) = self.rewrites.get(&position)
            && let Some(weight) = &self.weights[position]
        {
            let rewritten = Bytes::copy_from_slice(rewrite(weight)?.bytes());
            ensure!(
                rewritten.len() == piece.bytes.len(),
                Internal,
                "a weight has changed its size"
            );
            return Ok(rewritten);
        }
        Ok(piece.bytes.clone())
    }

    fn write_pieces(&self, pieces: &[Piece], path: &Path) -> Result<()> {
        let mut failure = None;
        let written = write_atomically(path, |file| {
            for piece in pieces {
                match self.contents(piece) {
                    Ok(bytes) => file.write_all(&bytes)?,
                    Err(error) => return Err(io::Error::other(failure.insert(error).to_string())),
                }
            }
            Ok(())
        });
        failure.map_or(written, Err)
    }

    /// The structure with the weights and the changes to the metadata put back in.
    fn to_proto(&self) -> ModelProto {
        let mut model = (*self.model).clone();
        let initializers = &mut model.graph.get_or_insert_default().initializer;
        for (proto, weight) in initializers.iter_mut().zip(&self.weights) {
            if let Some(weight) = weight {
                proto.store(weight);
            }
        }

        model.metadata_props.retain(|entry| !self.added_metadata.contains_key(text(&entry.key)));
        for (key, value) in &self.added_metadata {
            if let Some(value) = value {
                model.metadata_props.push(Entry::of(key, value));
            }
        }
        model
    }

    /// Moves the large initializers into a file beside `model_path`. Without a `name`, that follows from its
    /// contents, so that writing it never damages the data of the model that is still at `model_path`.
    fn move_to_data_file(
        &self,
        initializers: &mut [TensorProto],
        model_path: &Path,
        name: Option<&str>,
    ) -> Result<()> {
        let mut moved = Vec::new();
        let mut pieces = Vec::new();
        for (position, tensor) in initializers.iter_mut().enumerate() {
            if let Some(bytes) = tensor.raw_data.take_if(|data| data.len() >= SMALLEST_EXTERNAL) {
                moved.push(tensor);
                pieces.push(Piece { bytes, initializer: Some(position) });
            }
        }

        let location = if let Some(name) = name {
            name.to_string()
        } else {
            let mut hasher = DefaultHasher::new();
            for piece in &pieces {
                hasher.write(&self.contents(piece)?);
            }
            let model_name = model_path.file_name().unwrap_or_default().display();
            format!("{model_name}.{:016x}.data", hasher.finish())
        };

        let mut offset = 0;
        for (tensor, piece) in moved.into_iter().zip(&pieces) {
            tensor.data_location = Some(EXTERNAL);
            tensor.external_data = vec![
                Entry::of("location", &location),
                Entry::of("offset", offset),
                Entry::of("length", piece.bytes.len()),
            ];
            offset += piece.bytes.len();
        }
        self.write_pieces(&pieces, &model_path.with_file_name(location))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_too_large_for_one_file_opens_again_whole() {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/digits/model.onnx");
        let document = Document::open(&source).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("large.onnx");

        document.save_with_limit(&path, 0, None).unwrap();

        assert!(path.metadata().unwrap().len() < source.metadata().unwrap().len() / 4);
        let reopened = Document::open(&path).unwrap();
        assert_eq!(reopened.to_bytes().unwrap(), document.to_bytes().unwrap());
    }
}
