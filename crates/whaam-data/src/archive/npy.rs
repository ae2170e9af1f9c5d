//! NumPy's `.npy` format, in which each entry of an `.npz` archive holds one array.
//!
//! It is a magic string, a version, the length of a header, that header, and the raw elements. The
//! header is a Python literal, such as `{'descr': '<f4', 'fortran_order': False, 'shape': (3, 4), }`.
//! `descr` is a type code: the byte order, a letter for the kind of element, and a size.
//!
//! Only those three values are picked out of the header, so no parser of Python is needed.

use std::fmt::Display;
use std::io::{self, Read, Write};
use std::sync::Arc;

use whaam_ir::{DType, Error, Result, Tensor, bail, ensure, error};

use crate::Array;
use crate::column::StoredColumn;
use crate::column::records::{MAX_BYTES_IN_MEMORY, RecordWriter};

const MAGIC: &[u8; 6] = b"\x93NUMPY";
/// A writer pads the header so that the elements start at a multiple of this.
const ALIGNMENT: usize = 64;

/// What a header says.
struct Header {
    element: Element,
    is_big_endian: bool,
    /// Whether the first axis varies fastest, as in Fortran.
    is_column_major: bool,
    shape: Vec<usize>,
}

/// The elements that can be read. Strings are padded with NULs to one length.
#[derive(Clone, Copy)]
enum Element {
    Number(DType),
    /// NumPy's `str`, in UTF-32.
    Unicode {
        characters: usize,
    },
    /// NumPy's `bytes`, which are taken as UTF-8.
    Bytes {
        len: usize,
    },
}

impl Element {
    /// The element of a type code without its byte order, such as `f4` or `U12`.
    fn from_code(code: &str) -> Option<Self> {
        let (kind, size) = code.split_at_checked(1)?;
        let size: usize = size.parse().ok()?;
        let bits = size.checked_mul(8)?;
        let name = match kind {
            "U" => return Some(Self::Unicode { characters: size }),
            "S" => return Some(Self::Bytes { len: size }),
            "b" if size == 1 => "bool".into(),
            "i" => format!("int{bits}"),
            "u" => format!("uint{bits}"),
            "f" => format!("float{bits}"),
            _ => return None,
        };
        DType::from_name(&name).map(Self::Number)
    }

    /// The number of bytes in one.
    fn size(self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Unicode { characters } => 4 * characters,
            Self::Bytes { len } => len,
        }
    }
}

fn damaged(why: impl Display) -> Error {
    error!(Data, "it is damaged: {why}")
}

/// Reads the array in `source`, which has `stored_bytes` in all.
pub(super) fn read(source: &mut dyn Read, stored_bytes: u64) -> Result<Array> {
    let header = parse_header(&read_header_text(source)?)?;
    let shape = &header.shape;
    // Checked before anything is allocated, since a damaged header can claim any shape.
    let mut needed = header.element.size().max(1) as u64;
    for &len in shape {
        needed = needed.saturating_mul(len as u64);
    }
    ensure!(
        needed <= stored_bytes,
        Data,
        "shape {shape:?} needs {needed} bytes, found {stored_bytes}"
    );

    // A column-major array has no whole rows to copy, so it must be transposed in memory.
    let stays_in_memory = header.is_column_major || needed <= MAX_BYTES_IN_MEMORY as u64;
    let array: Array = match header.element {
        Element::Number(dtype) if stays_in_memory => Arc::new(read_tensor(source, &header, dtype)?),
        Element::Number(dtype) => Arc::new(read_rows(source, &header, dtype)?),
        Element::Unicode { .. } | Element::Bytes { .. } => Arc::new(read_texts(source, &header)?),
    };
    // An archive compares an entry's checksum only when the end of the entry is read.
    io::copy(source, &mut io::sink()).map_err(damaged)?;
    Ok(array)
}

/// The next `len` bytes. Memory grows only as they arrive, so `len` need not be trusted.
fn read_bytes(source: &mut dyn Read, len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    source.take(len as u64).read_to_end(&mut bytes).map_err(damaged)?;
    if bytes.len() < len {
        return Err(damaged("it ends too early"));
    }
    Ok(bytes)
}

fn read_header_text(source: &mut dyn Read) -> Result<String> {
    if read_bytes(source, MAGIC.len())? != MAGIC {
        return Err(damaged("magic not found for NPY file"));
    }
    let version = read_bytes(source, 2)?;
    let len_size = match version[..] {
        [1, 0] => 2,
        [2 | 3, 0] => 4,
        _ => return Err(damaged(format!("unsupported version: ({}, {})", version[0], version[1]))),
    };
    let mut len = [0; 4];
    source.read_exact(&mut len[..len_size]).map_err(damaged)?;
    let text = read_bytes(source, u32::from_le_bytes(len) as usize)?;
    String::from_utf8(text).map_err(damaged)
}

fn parse_header(text: &str) -> Result<Header> {
    // Python has two kinds of quotes.
    let text = &text.replace('"', "'");
    let malformed = || damaged(format!("cannot read the header {}", text.trim()));

    let descr = text_after_key(text, "descr").ok_or_else(malformed)?;
    ensure!(!descr.starts_with('['), Data, "structured arrays are not supported");
    let code = enclosed(descr, '\'', '\'').ok_or_else(malformed)?;
    let (byte_order, element_code) = code.split_at_checked(1).ok_or_else(malformed)?;
    ensure!(
        element_code != "O",
        Data,
        "it holds pickled Python objects; convert it to numbers or str first"
    );

    let is_column_major = match text_after_key(text, "fortran_order") {
        Some(value) if value.starts_with("True") => true,
        Some(value) if value.starts_with("False") => false,
        _ => return Err(malformed()),
    };
    let shape = text_after_key(text, "shape").and_then(parse_shape).ok_or_else(malformed)?;

    match Element::from_code(element_code) {
        Some(element) if is_supported(element, byte_order, is_column_major) => {
            Ok(Header { element, is_big_endian: byte_order == ">", is_column_major, shape })
        }
        _ => bail!(Data, "arrays of type '{code}' are not supported"),
    }
}

fn is_supported(element: Element, byte_order: &str, is_column_major: bool) -> bool {
    let is_bytewise = element.size() == 1 || matches!(element, Element::Bytes { .. });
    let is_order_known = matches!(byte_order, "<" | ">") || (byte_order == "|" && is_bytewise);
    let can_be_transposed = matches!(element, Element::Number(_));
    is_order_known && (can_be_transposed || !is_column_major)
}

/// The rest of `header` from the start of the value of `key`.
fn text_after_key<'h>(header: &'h str, key: &str) -> Option<&'h str> {
    let (_, rest) = header.split_once(&format!("'{key}'"))?;
    Some(rest.trim_start().strip_prefix(':')?.trim_start())
}

/// What stands between the `open` that `text` starts with and the next `close`.
fn enclosed(text: &str, open: char, close: char) -> Option<&str> {
    let (inside, _) = text.strip_prefix(open)?.split_once(close)?;
    Some(inside)
}

/// Reads the tuple or list that `text` starts with, such as `(3, 4)`, `(3,)` or `()`.
fn parse_shape(text: &str) -> Option<Vec<usize>> {
    let lens = enclosed(text, '(', ')').or_else(|| enclosed(text, '[', ']'))?;
    lens.trim().split_terminator(',').map(|len| len.trim().parse().ok()).collect()
}

/// Fills `tensor` with the next numbers.
fn read_numbers(source: &mut dyn Read, header: &Header, tensor: &mut Tensor) -> Result<()> {
    let bytes = tensor.bytes_mut()?;
    source.read_exact(bytes).map_err(damaged)?;
    if header.is_big_endian {
        for number in bytes.chunks_exact_mut(header.element.size()) {
            number.reverse();
        }
    }
    Ok(())
}

fn read_tensor(source: &mut dyn Read, header: &Header, dtype: DType) -> Result<Tensor> {
    if !header.is_column_major {
        let mut tensor = Tensor::zeros(dtype, &header.shape)?;
        read_numbers(source, header, &mut tensor)?;
        return Ok(tensor);
    }
    // A column-major array is a row-major one with its axes reversed.
    let reversed_axes = Vec::from_iter((0..header.shape.len()).rev());
    let reversed_shape = Vec::from_iter(header.shape.iter().copied().rev());
    let mut transposed = Tensor::zeros(dtype, &reversed_shape)?;
    read_numbers(source, header, &mut transposed)?;
    whaam_reference::permute(&transposed, &reversed_axes)
}

/// Moves a large array to a temporary file, a row at a time.
fn read_rows(source: &mut dyn Read, header: &Header, dtype: DType) -> Result<StoredColumn> {
    let row_shape = header.shape[1..].to_vec();
    let mut row = Tensor::zeros(dtype, &row_shape)?;
    let mut writer = RecordWriter::default();
    for _ in 0..header.shape[0] {
        read_numbers(source, header, &mut row)?;
        writer.push(row.bytes())?;
    }
    Ok(StoredColumn { dtype, row_shape, padding: None, records: writer.finish()? })
}

fn read_texts(source: &mut dyn Read, header: &Header) -> Result<Tensor> {
    let count = header.shape.iter().copied().fold(1, usize::saturating_mul);
    let mut texts = Vec::new();
    for _ in 0..count {
        let bytes = read_bytes(source, header.element.size())?;
        let padded = match header.element {
            Element::Unicode { .. } => decode_utf32(&bytes, header)?,
            _ => String::from_utf8(bytes).map_err(damaged)?,
        };
        texts.push(padded.trim_end_matches('\0').to_string());
    }
    Tensor::from_texts(&header.shape, texts)
}

fn decode_utf32(bytes: &[u8], header: &Header) -> Result<String> {
    let read_unit = if header.is_big_endian { u32::from_be_bytes } else { u32::from_le_bytes };
    let (units, _) = bytes.as_chunks();
    let mut text = String::new();
    for &unit in units {
        text.push(char::try_from(read_unit(unit)).map_err(damaged)?);
    }
    Ok(text)
}

/// Writes an array of numbers or strings.
pub(super) fn write(out: &mut dyn Write, tensor: &Tensor) -> io::Result<()> {
    let encoded = encode(tensor).map_err(io::Error::other)?;
    let shape: String = tensor.shape().iter().map(|len| format!("{len}, ")).collect();
    let code = encoded.type_code;
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({shape}), }}");

    // Version 1 has two bytes of version and two of length. Spaces and a line feed pad the header.
    let preamble_len = MAGIC.len() + 4;
    let header_len = (preamble_len + header.len() + 1).next_multiple_of(ALIGNMENT) - preamble_len;
    out.write_all(MAGIC)?;
    out.write_all(&[1, 0])?;
    out.write_all(&u16::try_from(header_len).map_err(io::Error::other)?.to_le_bytes())?;
    writeln!(out, "{header:<width$}", width = header_len - 1)?;
    out.write_all(encoded.elements.bytes())
}

/// A tensor's elements as NumPy stores them.
struct Encoded {
    type_code: String,
    elements: Tensor,
}

fn encode(tensor: &Tensor) -> Result<Encoded> {
    let dtype = tensor.dtype();
    ensure!(!dtype.is_container(), Unsupported, "an .npz archive cannot hold a {dtype}");
    if dtype == DType::String {
        return encode_texts(tensor);
    }
    // Types that NumPy lacks are widened.
    let elements = if dtype == DType::BF16 || (dtype.is_float() && dtype.size() == 1) {
        tensor.view().cast(DType::F32)?
    } else if dtype.bits() < 8 {
        tensor.view().cast(DType::I8)?
    } else {
        tensor.clone()
    };
    // The letter in a type's code is the first of its name.
    let stored = elements.dtype();
    Ok(Encoded { type_code: format!("<{}{}", &stored.name()[..1], stored.size()), elements })
}

fn encode_texts(tensor: &Tensor) -> Result<Encoded> {
    let longest = tensor.texts().map(|text| text.chars().count()).max();
    let width = longest.unwrap_or(0).max(1);
    let mut elements = Tensor::zeros(DType::U32, &[tensor.count(), width])?;
    let units: &mut [u32] = bytemuck::cast_slice_mut(elements.bytes_mut()?);
    for (row, text) in units.chunks_exact_mut(width).zip(tensor.texts()) {
        for (unit, character) in row.iter_mut().zip(text.chars()) {
            *unit = character.into();
        }
    }
    Ok(Encoded { type_code: format!("<U{width}"), elements })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read_all(bytes: &[u8]) -> Result<Tensor> {
        read(&mut &bytes[..], bytes.len() as u64)?.whole()
    }

    fn file(code: &str, fortran_order: &str, shape: &str, elements: &[u8]) -> Vec<u8> {
        let header =
            format!("{{'descr': {code}, 'fortran_order': {fortran_order}, 'shape': {shape}, }} \n");
        let len = (header.len() as u16).to_le_bytes();
        [&MAGIC[..], &[1, 0], &len, header.as_bytes(), elements].concat()
    }

    #[test]
    fn what_is_written_is_read_back() {
        let tensors = [
            Tensor::new(&[1.5_f32, -2.0, 3.0, 4.0], &[2, 2]),
            Tensor::new(&[true], &[]),
            Tensor::new::<i64>(&[], &[0, 3]),
            Tensor::from_texts(&[3], ["größe", "", "a"]),
        ];
        for tensor in tensors {
            let tensor = tensor.unwrap();
            let mut bytes = Vec::new();
            write(&mut bytes, &tensor).unwrap();
            let header_end = bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1;
            assert_eq!(header_end % ALIGNMENT, 0);
            assert_eq!(read_all(&bytes).unwrap(), tensor);
        }
    }

    #[test]
    fn other_byte_orders_and_layouts_are_read() {
        let big_endian = read_all(&file("'>i2'", "False", "(2,)", &[1, 0, 0, 1])).unwrap();
        assert_eq!(big_endian.integers(), [256, 1]);
        let column_major = read_all(&file("'|u1'", "True", "(2, 3)", &[1, 4, 2, 5, 3, 6])).unwrap();
        assert_eq!(column_major.shape(), [2, 3]);
        assert_eq!(column_major.integers(), [1, 2, 3, 4, 5, 6]);
        let bytes = read_all(&file("\"|S2\"", "False", "(2,)", b"a\0bc")).unwrap();
        assert_eq!(Vec::from_iter(bytes.texts()), ["a", "bc"]);
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        let cases = [
            (file("'|O'", "False", "(1,)", b""), "pickled"),
            (file("[('a', '<f4')]", "False", "(1,)", b""), "structured"),
            (file("'<M8[ns]'", "False", "(1,)", b""), "type '<M8[ns]' are not supported"),
            (file("'<f4'", "False", "(1000000, 1000000)", b""), "needs 4000000000000 bytes"),
            (file("'<f4'", "False", "(-1,)", b""), "cannot read the header"),
            (file("'<f4'", "False", "(2,)", b"1234"), "damaged"),
            (b"not an array".to_vec(), "magic"),
        ];
        for (bytes, expected) in cases {
            let message = read_all(&bytes).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
