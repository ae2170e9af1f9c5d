//! The text form of the literals inside ops: dimensions (`2*n+1`), types (`float32[n, 4]`) and
//! constants (`float32[2] 0.5 -1`). To serde, each is a string, or a number for a known dimension.

use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{DType, Dim, Error, Result, Tensor, TensorType, bail, error};

/// The position of the last of the `separators` in `text` that is outside all parentheses.
fn rfind_outside_parentheses(text: &str, separators: &[char]) -> Option<usize> {
    let mut depth = 0;
    for (position, character) in text.char_indices().rev() {
        match character {
            ')' => depth += 1,
            '(' => depth -= 1,
            _ if depth == 0 && separators.contains(&character) => return Some(position),
            _ => {}
        }
    }
    None
}

impl FromStr for Dim {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(value) = text.parse::<i64>() {
            return Ok(value.into());
        }
        // Splitting at the last of the weakest operators gives the usual precedence.
        let operator = rfind_outside_parentheses(text, &['+', '-'])
            .or_else(|| rfind_outside_parentheses(text, &['*']));
        if let Some(position) = operator {
            return parse_operation(text, position);
        }
        if let Some(call) = text.strip_suffix(')')
            && let Some((function, arguments)) = call.split_once('(')
        {
            return parse_call(text, function, arguments);
        }
        parse_symbol(text).ok_or_else(|| unreadable_dim(text))
    }
}

fn unreadable_dim(text: &str) -> Error {
    error!(Model, "cannot read the dimension '{text}'")
}

/// Reads `text`, whose outermost operator is at `position`.
fn parse_operation(text: &str, position: usize) -> Result<Dim> {
    // A leading sign reads as `0-n`.
    let left = if position == 0 { Dim::ZERO } else { text[..position].parse()? };
    let right: Dim = text[position + 1..].parse()?;
    Ok(match text.as_bytes()[position] {
        b'+' => left + right,
        b'-' => left - right,
        _ => left * right,
    })
}

/// Reads `text`, which is `function(arguments)`.
fn parse_call(text: &str, function: &str, arguments: &str) -> Result<Dim> {
    let Some(separator) = rfind_outside_parentheses(arguments, &[';']) else {
        return Err(unreadable_dim(text));
    };
    let left: Dim = arguments[..separator].parse()?;
    let right: Dim = arguments[separator + 1..].parse()?;
    match function {
        "div" => Ok(left.floor_div(right)),
        "product" => Ok(left * right),
        "min" => Ok(left.minimum(right)),
        "max" => Ok(left.maximum(right)),
        "broadcast" => left.broadcast(right).ok_or_else(|| unreadable_dim(text)),
        _ => Err(unreadable_dim(text)),
    }
}

/// Reads a measurement (`?3` or `??3`), an element (`shape#1`) or the name of an axis.
fn parse_symbol(text: &str) -> Option<Dim> {
    if text.starts_with('?') {
        let serial = text.trim_start_matches('?').parse().ok()?;
        let is_length = !text.starts_with("??");
        return Some(Dim::measured(serial, is_length));
    }
    match text.split_once('#') {
        Some((input, index)) => Some(Dim::element(input, index.parse().ok()?)),
        None if text.is_empty() => None,
        None => Some(Dim::symbol(text)),
    }
}

impl FromStr for TensorType {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if let Some(unclosed) = text.strip_suffix(']')
            && let Some((name, dims)) = unclosed.split_once('[')
            && let Some(dtype) = DType::from_name(name)
        {
            let shape = dims.split_terminator(',').map(str::parse).collect::<Result<Vec<_>>>()?;
            return Ok(Self::new(dtype, shape));
        }
        bail!(Model, "cannot read the type '{text}'")
    }
}

/// Reads a type followed by its elements, such as `float32[2] 0.5 -1`. Only real numbers are written
/// out, so a tensor of anything else comes back as zeros.
impl FromStr for Tensor {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let type_len = text.find(']').map_or(0, |bracket| bracket + 1);
        let (ty, elements) = text.split_at(type_len);
        let ty: TensorType = ty.parse()?;
        let shape = ty.sizes()?;
        if ty.dtype.is_float() {
            Self::from_floats(ty.dtype, &shape, parse_numbers(elements)?)
        } else if ty.dtype.is_plain() {
            Self::from_integers(ty.dtype, &shape, parse_numbers(elements)?)
        } else {
            Self::zeros(ty.dtype, &shape)
        }
    }
}

fn parse_numbers<T: FromStr>(text: &str) -> Result<Vec<T>> {
    let mut numbers = Vec::new();
    for word in text.split_whitespace() {
        numbers.push(word.parse().map_err(|_| error!(Model, "'{word}' is no number"))?);
    }
    Ok(numbers)
}

/// The elements of `tensor`, each after a space, in the fewest digits that read back exactly.
fn format_elements(tensor: &Tensor) -> String {
    if tensor.dtype() == DType::F64 {
        tensor.floats().iter().map(|value| format!(" {value:?}")).collect()
    } else if tensor.dtype().is_float() {
        tensor.floats().iter().map(|&value| format!(" {:?}", value as f32)).collect()
    } else {
        tensor.integers().iter().map(|value| format!(" {value}")).collect()
    }
}

impl Serialize for Tensor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{}{}", self.ty(), format_elements(self)))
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
        let literal = match self.known() {
            Some(value) => DimLiteral::Known(value),
            None => DimLiteral::Symbolic(self.to_string()),
        };
        literal.serialize(serializer)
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
