//! Dimensions, types and constants as text.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{DType, Dim, Error, Result, Tensor, TensorType, bail, error};

/// Splits `text` at its last `separator` outside parentheses.
fn split_outer(text: &str, separators: &[char]) -> Option<(usize, char)> {
    let mut depth = 0;
    text.char_indices().rev().find(|&(_, character)| {
        depth += i32::from(character == ')') - i32::from(character == '(');
        depth == 0 && separators.contains(&character)
    })
}

impl FromStr for Dim {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(value) = text.parse::<i64>() {
            return Ok(value.into());
        }
        if let Some((at, operator)) = split_outer(text, &['+', '-']).or(split_outer(text, &['*'])) {
            let left = if at == 0 { Self::ZERO } else { text[..at].parse()? };
            let right: Self = text[at + 1..].parse()?;
            return Ok(match operator {
                '+' => left + right,
                '-' => left - right,
                _ => left * right,
            });
        }
        let unreadable = || error!(Model, "cannot read the dimension '{text}'");
        if let Some((function, arguments)) = text.strip_suffix(')').and_then(|t| t.split_once('('))
        {
            let (at, _) = split_outer(arguments, &[';']).ok_or_else(unreadable)?;
            let (a, b): (Self, Self) = (arguments[..at].parse()?, arguments[at + 1..].parse()?);
            return match function {
                "div" => Ok(a.floor_div(b)),
                "product" => Ok(a * b),
                "min" => Ok(a.minimum(b)),
                "max" => Ok(a.maximum(b)),
                "broadcast" => a.broadcast(b).ok_or_else(unreadable),
                _ => Err(unreadable()),
            };
        }
        if let Some(serial) = text.strip_prefix('?') {
            let number = serial.trim_start_matches('?');
            return Ok(Self::measured(number.parse().map_err(|_| unreadable())?, number == serial));
        }
        match text.split_once('#') {
            Some((input, index)) => {
                Ok(Self::element(input, index.parse().map_err(|_| unreadable())?))
            }
            None if text.is_empty() => Err(unreadable()),
            None => Ok(Self::symbol(text)),
        }
    }
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let parts = text.strip_suffix(']').and_then(|text| text.split_once('['));
        let Some((Some(dtype), dims)) = parts.map(|(name, dims)| (DType::from_name(name), dims))
        else {
            bail!(Model, "cannot read the type '{text}'");
        };
        let shape = dims.split_terminator(',').map(str::parse).collect::<Result<Vec<_>>>()?;
        Ok(Self::new(dtype, shape))
    }
}

/// Reads a type followed by its elements, such as `float32[2] 0.5 -1`. Only real numbers are written.
impl FromStr for Tensor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        fn numbers<T: FromStr>(text: &str) -> Result<Vec<T>> {
            let read =
                |word: &str| word.parse().map_err(|_| error!(Model, "'{word}' is no number"));
            text.split_whitespace().map(read).collect()
        }
        let (ty, elements) = text.split_at(text.find(']').map_or(0, |at| at + 1));
        let ty: TensorType = ty.parse()?;
        match ty.dtype.is_float() {
            _ if !ty.dtype.is_plain() => Self::zeros(ty.dtype, &ty.sizes()?),
            true => Self::from_floats(ty.dtype, &ty.sizes()?, numbers(elements)?),
            false => Self::from_integers(ty.dtype, &ty.sizes()?, numbers(elements)?),
        }
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let elements: String = match self.dtype() {
            DType::F64 => self.floats().iter().map(|x| format!(" {x:?}")).collect(),
            dtype if dtype.is_float() => {
                self.floats().iter().map(|&x| format!(" {:?}", x as f32)).collect()
            }
            _ => self.integers().iter().map(|x| format!(" {x}")).collect(),
        };
        serializer.collect_str(&format_args!("{}{elements}", self.ty()))
    }
}

impl<'de> Deserialize<'de> for Tensor {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

impl Serialize for TensorType {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TensorType {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
    }
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum DimLiteral {
    Known(i64),
    Symbolic(String),
}

impl Serialize for Dim {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let symbolic = || DimLiteral::Symbolic(self.to_string());
        self.known().map_or_else(symbolic, DimLiteral::Known).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Dim {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match DimLiteral::deserialize(deserializer)? {
            DimLiteral::Known(value) => Ok(value.into()),
            DimLiteral::Symbolic(text) => text.parse().map_err(de::Error::custom),
        }
    }
}
