//! Writes a document back.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use buffa::Message;
use bytes::Bytes;
use whaam_ir::{Result, ensure, error};

use crate::Document;
use crate::file::external::EXTERNAL;
use crate::proto::{ModelProto, StringStringEntryProto as Entry, TensorProto, text};

/// Protobuf stops at 2 GiB. With more weights than this, they go to a second file.
const LARGEST_EMBEDDED: usize = 1900 << 20;
/// Smaller tensors stay in the model, where shape inference can read them.
const SMALLEST_EXTERNAL: usize = 1024;

/// Writes a file that appears whole and synced, or not at all.
pub fn write_atomically(
    path: &Path,
    write: impl FnOnce(&mut BufWriter<AtomicWriteFile>) -> io::Result<()>,
) -> Result<()> {
    ensure!(
        path.is_file() || !path.exists(),
        Io,
        "cannot write '{}': it is not a regular file",
        path.display()
    );
    let written = AtomicWriteFile::open(path).and_then(|file| {
        let mut writer = BufWriter::new(file);
        write(&mut writer)?;
        writer.into_inner()?.commit()
    });
    written.map_err(|why| error!(Io, "cannot write '{}': {why}", path.display()))
}

fn encode(model: &ModelProto) -> Result<Vec<u8>> {
    model
        .try_encode_to_vec()
        .map_err(|_| error!(Unsupported, "the model is over 2 GiB; save it to a path"))
}

/// Moves the large initializers into a file beside `path`. Its name follows from its contents, so
/// that writing it never damages the model that is still at `path`.
fn externalize(initializers: &mut [TensorProto], path: &Path) -> Result<()> {
    let is_large = |tensor: &&mut TensorProto| {
        tensor.raw_data.as_ref().is_some_and(|data| data.len() >= SMALLEST_EXTERNAL)
    };
    let mut large: Vec<_> = initializers.iter_mut().filter(is_large).collect();
    let blocks: Vec<Bytes> = large.iter_mut().filter_map(|tensor| tensor.raw_data.take()).collect();
    let mut hasher = DefaultHasher::new();
    blocks.hash(&mut hasher);
    let location =
        format!("{}.{:016x}.data", path.file_name().unwrap_or_default().display(), hasher.finish());
    let mut offset = 0;
    for (tensor, block) in large.into_iter().zip(&blocks) {
        tensor.data_location = Some(EXTERNAL);
        tensor.external_data = vec![
            Entry::of("location", &location),
            Entry::of("offset", offset),
            Entry::of("length", block.len()),
        ];
        offset += block.len();
    }
    write_atomically(&path.with_file_name(location), |file| {
        blocks.iter().try_for_each(|block| file.write_all(block))
    })
}

impl Document {
    fn assembled(&self) -> ModelProto {
        let mut model = (*self.model).clone();
        for (proto, weight) in
            model.graph.get_or_insert_default().initializer.iter_mut().zip(&self.weights)
        {
            if let Some(weight) = weight {
                proto.store(weight);
            }
        }
        model.metadata_props.retain(|entry| !self.added_metadata.contains_key(text(&entry.key)));
        model.metadata_props.extend(
            self.added_metadata
                .iter()
                .filter_map(|(key, value)| Some(Entry::of(key, value.as_ref()?))),
        );
        model
    }

    /// The model as the bytes of one file.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        encode(&self.assembled())
    }

    /// Writes the model: as one file if that can hold it, and else its data first and itself last.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.save_within(path, LARGEST_EMBEDDED)
    }

    fn save_within(&self, path: &Path, largest_embedded: usize) -> Result<()> {
        let mut model = self.assembled();
        if self.weights.iter().flatten().map(|weight| weight.bytes().len()).sum::<usize>()
            > largest_embedded
        {
            externalize(&mut model.graph.get_or_insert_default().initializer, path)?;
        }
        let bytes = encode(&model)?;
        write_atomically(path, |file| file.write_all(&bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_model_too_large_for_one_file_opens_again_whole() {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples/digits/model.onnx");
        let (document, folder) = (Document::open(&source).unwrap(), tempfile::tempdir().unwrap());
        let path = folder.path().join("large.onnx");
        document.save_within(&path, 0).unwrap();
        assert!(path.metadata().unwrap().len() < source.metadata().unwrap().len() / 4);
        assert_eq!(
            Document::open(&path).unwrap().to_bytes().unwrap(),
            document.to_bytes().unwrap()
        );
    }
}
