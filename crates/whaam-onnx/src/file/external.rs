//! Reads tensors whose data is in another file, as in every model over 2 GiB.
//!
//! Such a tensor names a file, an offset and a length. The model may come from a stranger, so the
//! file must be in the model's own folder: a model cannot make whaam read any other. A link there may
//! lead out of it only into the store of a download cache that the model itself is in.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use whaam_ir::{Error, Result, Tensor, bail, ensure, error};

use crate::file::tensor::saturating_count;
use crate::proto::{TensorProto, entry};

/// The value of `data_location` for data in another file.
pub(crate) const EXTERNAL: i32 = 1;

/// The most links that are followed from a model's path, which is what Linux allows.
const MOST_LINKS: usize = 40;

/// An open file, positioned at the first of the `len` bytes of one tensor.
pub(crate) struct ExternalData {
    file: File,
    len: u64,
    /// The file's name, as the model gives it.
    location: String,
}

impl ExternalData {
    /// Finds the data of `tensor`, if it is external. `model_path` is the file that names it.
    pub fn open(tensor: &TensorProto, model_path: Option<&Path>) -> Result<Option<Self>> {
        if tensor.data_location != Some(EXTERNAL) {
            return Ok(None);
        }
        let location = entry(&tensor.external_data, "location").unwrap_or_default();
        let Some(model_path) = model_path else {
            bail!(Model, "its data is in the file '{location}', so load the model by its path");
        };
        let path = checked_path(location, model_path)?;
        let mut file = File::open(&path).map_err(|why| unreadable(&path, &why))?;
        let file_size = file.metadata().map_err(|why| unreadable(&path, &why))?.len();

        let offset = number(tensor, "offset")?.unwrap_or(0);
        let len = number(tensor, "length")?.unwrap_or(file_size.saturating_sub(offset));
        let end = offset.saturating_add(len);
        ensure!(
            end <= file_size,
            Model,
            "its data ends at byte {end} of '{location}', which has only {file_size}"
        );
        file.seek(SeekFrom::Start(offset)).map_err(|why| unreadable(&path, &why))?;
        Ok(Some(Self { file, len, location: location.into() }))
    }

    /// Reads the data as it is stored.
    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let len = self.len as usize;
        let mut bytes = Vec::new();
        if bytes.try_reserve_exact(len).is_err() {
            bail!(Memory, "there is no memory for '{}'", self.location);
        }
        bytes.resize(len, 0);
        self.fill(&mut bytes)?;
        Ok(bytes)
    }

    /// Reads the tensor that `proto` describes.
    pub fn into_tensor(mut self, proto: &TensorProto) -> Result<Tensor> {
        let dtype = proto.dtype()?;
        let shape = proto.shape()?;
        let needs_decoding = dtype.bits() < 8 || dtype.is_object();
        if needs_decoding {
            let raw_data = Some(self.into_bytes()?.into());
            return TensorProto { raw_data, ..proto.clone() }.decode();
        }

        // Without a stated length the data runs to the end of the file, where others may follow.
        let needed = saturating_count(&shape).saturating_mul(dtype.size()) as u64;
        let found = self.len;
        let has_length = entry(&proto.external_data, "length").is_some();
        ensure!(
            needed == found || (needed < found && !has_length),
            Model,
            "{dtype}{shape:?} needs {needed} bytes, found {found} in '{}'",
            self.location
        );

        // Reading straight into the tensor spares a second copy of a large model.
        let mut tensor = Tensor::zeros(dtype, &shape)?;
        self.fill(tensor.bytes_mut()?)?;
        Ok(tensor)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        let read = self.file.read_exact(bytes);
        read.map_err(|why| error!(Io, "cannot read '{}': {why}", self.location))
    }
}

fn unreadable(path: &Path, why: &io::Error) -> Error {
    error!(Io, "cannot read its data file '{}': {why}", path.display())
}

/// The entry `key` of the tensor's `external_data`.
fn number(tensor: &TensorProto, key: &str) -> Result<Option<u64>> {
    let parsed = entry(&tensor.external_data, key).map(str::parse).transpose();
    parsed.map_err(|_| error!(Model, "the {key} of its external data is not a number"))
}

/// The path of `location`, if that is a regular file in or below the model's folder.
fn checked_path(location: &str, model_path: &Path) -> Result<PathBuf> {
    let path = model_path.with_file_name(location);
    let only_descends = Path::new(location)
        .components()
        .all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    let is_inside =
        only_descends && is_beside(&path, model_path).map_err(|why| unreadable(&path, &why))?;
    ensure!(is_inside, Model, "its data file '{location}' is outside the model's folder");
    ensure!(path.is_file(), Model, "its data file '{location}' is not a regular file");
    Ok(path)
}

/// Whether the data is still in the model's folder once links are followed. If the model is itself
/// a link, the folder of its target counts too: download caches link both files into one store.
fn is_beside(data_path: &Path, model_path: &Path) -> io::Result<bool> {
    let real_data_path = data_path.canonicalize()?;
    let folders = linked_folders(model_path)?;
    let mut allowed: Vec<_> = folders.iter().flat_map(|folder| hub_stores(folder)).collect();
    allowed.extend(folders);
    Ok(allowed.iter().any(|folder| real_data_path.starts_with(folder)))
}

/// The real folder of `path`, and then that of each link's target on the way to the file itself.
fn linked_folders(path: &Path) -> io::Result<Vec<PathBuf>> {
    let mut path = std::path::absolute(path)?;
    let mut folders = Vec::new();
    while let Some(folder) = path.parent()
        && folders.len() <= MOST_LINKS
    {
        let folder = folder.canonicalize()?;
        folders.push(folder.clone());
        if !path.is_symlink() {
            break;
        }
        path = folder.join(path.read_link()?);
    }
    Ok(folders)
}

/// Where the cache of Hugging Face's hub keeps the contents of files, if `folder` is a part of one.
///
/// `CACHE/REPO/snapshots/REVISION/FILE` links to `CACHE/REPO/blobs/HASH`. That is the file, or else a
/// link to `CACHE/blobs/XX/HASH`, where `XX` is the start of the hash. The stores' own paths are not
/// resolved, so that a link called `blobs` opens no other folder.
fn hub_stores(folder: &Path) -> Vec<PathBuf> {
    let mut stores = Vec::new();
    for (height, ancestor) in folder.ancestors().enumerate() {
        let is_snapshots = ancestor.ends_with("snapshots") && height >= 1;
        let is_store = ancestor.ends_with("blobs") && height <= 1;
        if is_snapshots || is_store {
            stores.extend(ancestor.ancestors().skip(1).take(2).map(|above| above.join("blobs")));
        }
    }
    stores
}
