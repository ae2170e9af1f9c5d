//! Reads and writes the numbers in tensors of any element type, and casts between types.
//!
//! All of it goes through two wide types: `f64`, which holds every float exactly, and `i128`, which
//! holds every integer. So there is one reader and one writer for each type, and not a conversion
//! for each pair of types.

use bytemuck::{NoUninit, Pod};
use half::{bf16, f16};

use super::minifloat::Minifloat;
use crate::{DType, Result, Tensor, TensorView, ensure, error};

/// How many values pass from an iterator to a writer at a time.
const CHUNK_LEN: usize = 64;

/// Fills the start of a slice with the next values, and says how many there were.
///
/// Iterators reach the writers in this form, so that the writers are compiled once, and not again
/// for each caller's type of iterator.
type ChunkSource<'a, T> = &'a mut dyn FnMut(&mut [T]) -> usize;

impl TensorView<'_> {
    /// Every element as an `f64`, which holds any float exactly.
    pub fn floats(&self) -> Vec<f64> {
        if let Some(format) = Minifloat::of(self.dtype) {
            return self.bytes.iter().map(|&code| format.decode(code)).collect();
        }
        match self.dtype {
            DType::F16 => load(self.bytes).map(f16::to_f64).collect(),
            DType::BF16 => load(self.bytes).map(bf16::to_f64).collect(),
            DType::F32 => load::<f32>(self.bytes).map(f64::from).collect(),
            DType::F64 => load(self.bytes).collect(),
            _ => self.integers().into_iter().map(|value| value as f64).collect(),
        }
    }

    /// Every element as an `i128`, which holds any integer exactly. Floats are truncated, and what is
    /// no real number gives nothing.
    pub fn integers(&self) -> Vec<i128> {
        let bytes = self.bytes;
        match self.dtype {
            DType::Bool => bytes.iter().map(|&byte| i128::from(byte != 0)).collect(),
            DType::U8 => load_integers::<u8>(bytes),
            DType::U16 => load_integers::<u16>(bytes),
            DType::U32 => load_integers::<u32>(bytes),
            DType::U64 => load_integers::<u64>(bytes),
            DType::I8 => load_integers::<i8>(bytes),
            DType::I16 => load_integers::<i16>(bytes),
            DType::I32 => load_integers::<i32>(bytes),
            DType::I64 => load_integers::<i64>(bytes),
            dtype if dtype.is_integer() => load_narrow_integers(dtype, bytes),
            dtype if dtype.is_float() => {
                self.floats().into_iter().map(|value| value as i128).collect()
            }
            _ => Vec::new(),
        }
    }

    /// Converts each element as ONNX's Cast does.
    pub fn cast(&self, dtype: DType) -> Result<Tensor> {
        if dtype == self.dtype {
            self.to_tensor()
        } else if dtype == DType::String {
            Tensor::from_texts(&self.shape, self.format_numbers())
        } else if self.dtype == DType::String {
            self.parse_numbers(dtype)
        } else if self.dtype.is_float() {
            Tensor::from_floats(dtype, &self.shape, self.floats())
        } else {
            Tensor::from_integers(dtype, &self.shape, self.integers())
        }
    }

    /// Each number as its shortest plain decimal.
    fn format_numbers(&self) -> Vec<String> {
        if !self.dtype.is_float() {
            return self.integers().iter().map(i128::to_string).collect();
        }
        let mut texts = Vec::new();
        for value in self.floats() {
            texts.push(match value {
                f64::INFINITY => "INF".into(),
                f64::NEG_INFINITY => "-INF".into(),
                _ if self.dtype == DType::F64 => value.to_string(),
                // As a double, the float 0.1 would be written 0.10000000149011612.
                _ => (value as f32).to_string(),
            });
        }
        texts
    }

    /// The numbers that these strings spell, as a tensor of `dtype`.
    fn parse_numbers(&self, dtype: DType) -> Result<Tensor> {
        let texts = self.objects().iter().map(|object| object.text().trim());
        if dtype.is_integer() {
            let values = texts.map(parse_integer).collect::<Result<Vec<_>>>()?;
            Tensor::from_integers(dtype, &self.shape, values)
        } else {
            let values = texts.map(parse_float).collect::<Result<Vec<_>>>()?;
            Tensor::from_floats(dtype, &self.shape, values)
        }
    }
}

impl Tensor {
    /// See [`TensorView::floats`].
    pub fn floats(&self) -> Vec<f64> {
        self.view().floats()
    }

    /// See [`TensorView::integers`].
    pub fn integers(&self) -> Vec<i128> {
        self.view().integers()
    }

    /// Rounds or truncates each value to `dtype`.
    pub fn from_floats(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = f64>,
    ) -> Result<Self> {
        let mut values = values.into_iter();
        Self::from_float_chunks(dtype, shape, &mut |chunk| fill(chunk, &mut values))
    }

    /// Wraps or rounds each value to `dtype`.
    pub fn from_integers(
        dtype: DType,
        shape: &[usize],
        values: impl IntoIterator<Item = i128>,
    ) -> Result<Self> {
        let mut values = values.into_iter();
        Self::from_integer_chunks(dtype, shape, &mut |chunk| fill(chunk, &mut values))
    }

    fn from_float_chunks(
        dtype: DType,
        shape: &[usize],
        source: ChunkSource<'_, f64>,
    ) -> Result<Self> {
        Self::from_chunks(dtype, shape, source, store_floats)
    }

    fn from_integer_chunks(
        dtype: DType,
        shape: &[usize],
        source: ChunkSource<'_, i128>,
    ) -> Result<Self> {
        Self::from_chunks(dtype, shape, source, store_integers)
    }

    fn from_chunks<T: Copy + Default>(
        dtype: DType,
        shape: &[usize],
        source: ChunkSource<'_, T>,
        store_chunk: fn(DType, &[T], &mut [u8]),
    ) -> Result<Self> {
        ensure!(dtype.is_plain(), Model, "expected real numbers, found {dtype}");
        let mut tensor = Self::zeros(dtype, shape)?;
        let mut buffer = [T::default(); CHUNK_LEN];
        let size = dtype.size();
        for bytes in tensor.bytes_mut()?.chunks_mut(CHUNK_LEN * size) {
            let chunk = &mut buffer[..bytes.len() / size];
            ensure!(source(chunk) == chunk.len(), Input, "too few values for {shape:?}");
            store_chunk(dtype, chunk, bytes);
        }
        ensure!(source(&mut buffer[..1]) == 0, Input, "too many values for {shape:?}");
        Ok(tensor)
    }
}

/// The [`ChunkSource`] of an iterator.
fn fill<T>(chunk: &mut [T], values: &mut impl Iterator<Item = T>) -> usize {
    for (filled, slot) in chunk.iter_mut().enumerate() {
        match values.next() {
            Some(value) => *slot = value,
            None => return filled,
        }
    }
    chunk.len()
}

fn load<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

fn load_integers<T: Pod + Into<i128>>(bytes: &[u8]) -> Vec<i128> {
    load::<T>(bytes).map(Into::into).collect()
}

/// Reads integers of 2 or 4 bits from the low bits of each byte, and extends their signs.
fn load_narrow_integers(dtype: DType, bytes: &[u8]) -> Vec<i128> {
    let (lowest, highest) = dtype.integer_range();
    let mask = highest - lowest;
    bytes.iter().map(|&byte| ((i128::from(byte) - lowest) & mask) + lowest).collect()
}

fn store<T: NoUninit>(values: impl Iterator<Item = T>, bytes: &mut [u8]) {
    for (slot, value) in bytes.chunks_exact_mut(size_of::<T>()).zip(values) {
        slot.copy_from_slice(bytemuck::bytes_of(&value));
    }
}

fn store_floats(dtype: DType, values: &[f64], bytes: &mut [u8]) {
    let values = values.iter().copied();
    if let Some(format) = Minifloat::of(dtype) {
        return store(values.map(|value| format.encode(value)), bytes);
    }
    match dtype {
        DType::Bool => store(values.map(|value| value != 0.0), bytes),
        DType::F16 => store(values.map(round_to_odd).map(f16::from_f32), bytes),
        DType::BF16 => store(values.map(round_to_odd).map(bf16::from_f32), bytes),
        DType::F32 => store(values.map(|value| value as f32), bytes),
        DType::F64 => store(values, bytes),
        // ONNX leaves casts of floats that are out of an integer type's range open. Like the back
        // ends, these saturate at 64 bits and then wrap.
        DType::U64 => {
            let truncate =
                |value: f64| if value < 0.0 { value as i64 as u64 } else { value as u64 };
            store(values.map(truncate), bytes);
        }
        _ => store_low_bits(dtype, values.map(|value| value as i64 as u64), bytes),
    }
}

fn store_integers(dtype: DType, values: &[i128], bytes: &mut [u8]) {
    if dtype.is_integer() {
        return store_low_bits(dtype, values.iter().map(|&value| value as u64), bytes);
    }
    let mut floats = [0.0; CHUNK_LEN];
    let count = fill(&mut floats, &mut values.iter().map(|&value| value as f64));
    store_floats(dtype, &floats[..count], bytes);
}

/// Wraps each value to an integer type. In two's complement only the type's size matters for that.
fn store_low_bits(dtype: DType, values: impl Iterator<Item = u64>, bytes: &mut [u8]) {
    match dtype.bits() {
        64 => store(values, bytes),
        32 => store(values.map(|value| value as u32), bytes),
        16 => store(values.map(|value| value as u16), bytes),
        bits => {
            let mask = u8::MAX >> (8 - bits);
            store(values.map(|value| value as u8 & mask), bytes);
        }
    }
}

/// `value` in single precision, with the last bit set if any bit was lost.
///
/// Rounding that to half precision gives the same as rounding `value` once. Neither obvious way
/// does: the nearest `f32` may land exactly on a tie, and the crate `half` drops the low bits of a
/// double before it rounds.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || !nearest.is_finite() {
        return nearest;
    }
    let was_rounded_away_from_zero = f64::from(nearest).abs() > value.abs();
    let truncated = nearest.to_bits() - u32::from(was_rounded_away_from_zero);
    f32::from_bits(truncated | 1)
}

fn parse_float(text: &str) -> Result<f64> {
    text.parse().map_err(|_| error!(Input, "'{text}' is no number"))
}

/// Reads an integer exactly, and truncates any other number.
fn parse_integer(text: &str) -> Result<i128> {
    match text.parse() {
        Ok(integer) => Ok(integer),
        Err(_) => Ok(parse_float(text)? as i128),
    }
}
