//! NumPy's `.npz` archives.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, Write};
use std::path::Path;
use std::sync::Arc;

use npyz::{Endianness, NpyFile, Order, TypeChar, WriterBuilder};
use whaam_ir::{DType, Result, Tensor, bail, ensure, error};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::Array;
use crate::column::Stored;
use crate::column::records::{SPOOLED, Writer};

/// An open archive.
pub struct Archive(ZipArchive<BufReader<File>>);

impl Archive {
    /// Opens the archive at `path`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path).map_err(crate::unreadable)?;
        let archive = ZipArchive::new(BufReader::new(file));
        archive.map(Self).map_err(|why| {
            error!(Data, "not a whole .npz archive ({why}); write one with numpy.savez")
        })
    }

    /// The names of the arrays.
    pub fn names(&self) -> Vec<String> {
        self.0
            .file_names()
            .flatten()
            .filter_map(|name| name.strip_suffix(".npy").map(String::from))
            .collect()
    }

    /// Reads one array.
    pub fn read(&mut self, name: &str) -> Result<Array> {
        let names = self.names();
        ensure!(
            names.iter().any(|own| own == name),
            Data,
            "there is no array '{name}'; found {names:?}"
        );
        let entry = self.0.by_name(&format!("{name}.npy")).map_err(|why| error!(Data, "{why}"));
        entry
            .and_then(|entry| read_array(entry.size(), entry))
            .map_err(|error| error.within(format!("array '{name}'")))
    }
}

fn read_array(stored_bytes: u64, reader: impl Read) -> Result<Array> {
    let damaged = |why: io::Error| error!(Data, "it is damaged: {why}");
    let file = NpyFile::new(reader).map_err(damaged)?;
    let npyz::DType::Plain(ty) = file.dtype() else {
        bail!(Data, "structured arrays are not supported")
    };
    ensure!(
        !ty.uses_pickled_array(),
        Data,
        "it holds pickled Python objects; convert it to numbers or str first"
    );
    let mut shape: Vec<usize> = file.shape().iter().map(|&len| len as usize).collect();
    let needed = file
        .shape()
        .iter()
        .fold(ty.num_bytes().unwrap_or(0).max(1) as u64, |n, &len| n.saturating_mul(len));
    ensure!(
        needed <= stored_bytes,
        Data,
        "shape {shape:?} needs {needed} bytes, found {stored_bytes}"
    );
    let bits = 8 * ty.size_field();
    let name = match ty.type_char() {
        TypeChar::UnicodeStr | TypeChar::ByteStr if file.order() == Order::C => {
            let texts: Vec<String> = file.into_vec().map_err(damaged)?;
            return Ok(Arc::new(Tensor::from_texts(&shape, texts)?));
        }
        TypeChar::Bool => "bool".into(),
        TypeChar::Int => format!("int{bits}"),
        TypeChar::Uint => format!("uint{bits}"),
        TypeChar::Float => format!("float{bits}"),
        _ => String::new(),
    };
    let dtype = DType::from_name(&name)
        .ok_or_else(|| error!(Data, "arrays of type '{ty}' are not supported"))?;
    let is_column_major = file.order() == Order::Fortran;
    if is_column_major {
        shape.reverse();
    }
    let mut reader = BufReader::new(file.into_inner());
    let mut fill = |bytes: &mut [u8]| {
        reader.read_exact(bytes).map_err(damaged)?;
        if ty.endianness() == Endianness::Big {
            bytes.chunks_exact_mut(dtype.size()).for_each(<[u8]>::reverse);
        }
        Ok::<_, whaam_ir::Error>(())
    };
    let array: Array = if is_column_major || needed <= SPOOLED as u64 {
        let mut tensor = Tensor::zeros(dtype, &shape)?;
        fill(tensor.bytes_mut()?)?;
        let axes: Vec<_> = (0..shape.len()).rev().collect();
        Arc::new(if is_column_major { whaam_reference::permute(&tensor, &axes)? } else { tensor })
    } else {
        let (mut writer, mut row) = (Writer::default(), Tensor::zeros(dtype, &shape[1..])?);
        for _ in 0..shape[0] {
            fill(row.bytes_mut()?)?;
            writer.push(row.bytes())?;
        }
        Arc::new(Stored { dtype, row: shape[1..].into(), padding: None, records: writer.finish()? })
    };
    // The archive's checksum is only compared at the end of the entry.
    io::copy(&mut reader, &mut io::sink()).map(|_| array).map_err(damaged)
}

/// NumPy's code for the elements of `tensor`, and their bytes. Types that NumPy lacks are widened.
fn encoded(tensor: &Tensor) -> Result<(String, Tensor)> {
    let tensor = match tensor.dtype() {
        DType::String => {
            let width = tensor.texts().map(|text| text.chars().count()).max().unwrap_or(0).max(1);
            let padded = tensor.texts().flat_map(|text| {
                text.chars().map(u32::from).chain(std::iter::repeat(0)).take(width)
            });
            let characters = Tensor::from_integers(
                DType::U32,
                &[tensor.count(), width],
                padded.map(i128::from),
            )?;
            return Ok((format!("<U{width}"), characters));
        }
        dtype if dtype == DType::BF16 || (dtype.is_float() && dtype.size() == 1) => {
            tensor.view().cast(DType::F32)?
        }
        dtype if dtype.bits() < 8 => tensor.view().cast(DType::I8)?,
        _ => tensor.clone(),
    };
    // The code is the first letter of the type's name, and its size.
    Ok((format!("<{}{}", &tensor.dtype().name()[..1], tensor.dtype().size()), tensor))
}

/// Writes an archive of numbers and strings.
pub fn write(writer: impl Write + Seek, arrays: &[(String, Tensor)]) -> io::Result<()> {
    let mut archive = ZipWriter::new(writer);
    let options =
        SimpleFileOptions::default().compression_method(CompressionMethod::Stored).large_file(true);
    for (name, tensor) in arrays {
        let (code, elements) = encoded(tensor).map_err(io::Error::other)?;
        let dtype = npyz::DType::Plain(code.parse().map_err(io::Error::other)?);
        let shape: Vec<u64> = tensor.shape().iter().map(|&len| len as u64).collect();
        archive.start_file(format!("{name}.npy"), options)?;
        npyz::WriteOptions::new_header_only()
            .dtype(dtype)
            .shape(&shape)
            .writer(&mut archive)
            .write_header_only()?;
        archive.write_all(elements.bytes())?;
    }
    archive.finish().map(drop).map_err(io::Error::from)
}
