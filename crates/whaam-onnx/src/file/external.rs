//! Reads tensors whose data is in another file.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path};

use whaam_ir::{Result, Tensor, bail, ensure, error};

use crate::proto::{TensorProto, entry};

/// The value of `data_location` for data in another file.
pub(crate) const EXTERNAL: i32 = 1;

/// An open file at the first of `len` bytes of data.
pub(crate) struct External {
    file: File,
    len: u64,
    location: String,
}

/// A link may lead to the model's real folder too, since download caches link both files there.
fn is_beside(data: &Path, model: &Path) -> std::io::Result<bool> {
    let (data, model) = (data.canonicalize()?, std::path::absolute(model)?);
    let real = model.canonicalize()?;
    let folders = [model.parent(), real.parent()].into_iter().flatten();
    Ok(folders
        .filter_map(|folder| folder.canonicalize().ok())
        .any(|folder| data.starts_with(folder)))
}

impl External {
    /// Finds the data of `tensor`, if it is external. `model` is the file that names it.
    pub fn open(tensor: &TensorProto, model: Option<&Path>) -> Result<Option<Self>> {
        if tensor.data_location != Some(EXTERNAL) {
            return Ok(None);
        }
        let location = entry(&tensor.external_data, "location").unwrap_or_default();
        let Some(model) = model else {
            bail!(Model, "its data is in the file '{location}', so load the model by its path");
        };
        let outside = || error!(Model, "its data file '{location}' is outside the model's folder");
        let mut parts = Path::new(location).components();
        if !parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(outside());
        }
        let path = model.with_file_name(location);
        let unreadable = |why| error!(Io, "cannot read its data file '{}': {why}", path.display());
        if !is_beside(&path, model).map_err(unreadable)? {
            return Err(outside());
        }
        ensure!(path.is_file(), Model, "its data file '{location}' is not a regular file");
        let number = |key: &str| {
            let parsed = entry(&tensor.external_data, key).map(str::parse::<u64>).transpose();
            parsed.map_err(|_| error!(Model, "the {key} of its external data is not a number"))
        };
        let mut file = File::open(&path).map_err(unreadable)?;
        let (size, offset) =
            (file.metadata().map_err(unreadable)?.len(), number("offset")?.unwrap_or(0));
        let len = number("length")?.unwrap_or(size.saturating_sub(offset));
        let end = offset.saturating_add(len);
        ensure!(
            end <= size,
            Model,
            "its data ends at byte {end} of '{location}', which has only {size}"
        );
        file.seek(SeekFrom::Start(offset)).map_err(unreadable)?;
        Ok(Some(Self { file, len, location: location.into() }))
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.file
            .read_exact(bytes)
            .map_err(|why| error!(Io, "cannot read '{}': {why}", self.location))
    }

    pub fn into_bytes(mut self) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        bytes
            .try_reserve_exact(self.len as usize)
            .map_err(|_| error!(Memory, "there is no memory for '{}'", self.location))?;
        bytes.resize(self.len as usize, 0);
        self.fill(&mut bytes).map(|()| bytes)
    }

    /// Reads straight into aligned memory.
    pub fn into_tensor(mut self, proto: &TensorProto) -> Result<Tensor> {
        let (dtype, shape) = (proto.dtype()?, proto.shape()?);
        if dtype.bits() < 8 || dtype.is_object() {
            return TensorProto { raw_data: Some(self.into_bytes()?.into()), ..proto.clone() }
                .decode();
        }
        let needed =
            shape.iter().fold(dtype.size(), |bytes, &len| bytes.saturating_mul(len)) as u64;
        let has_length = entry(&proto.external_data, "length").is_some();
        let (found, location) = (self.len, &self.location);
        let fits = needed == found || (needed < found && !has_length);
        ensure!(
            fits,
            Model,
            "{dtype}{shape:?} needs {needed} bytes, found {found} in '{location}'"
        );
        let mut tensor = Tensor::zeros(dtype, &shape)?;
        self.fill(tensor.bytes_mut()?).map(|()| tensor)
    }
}
