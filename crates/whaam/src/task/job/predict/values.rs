//! Turns a model's outputs into plain tensors, and those into rows, text and JSON.

use serde_json::Value;
use whaam_ir::{DType, Tensor, ensure};

use crate::Result;
use crate::tensor::NamedTensor;

/// The positions of a map's keys and values among its items.
const KEYS: usize = 0;
const VALUES: usize = 1;

/// Appends the tensors of numbers or strings in `value` to `plain`. A container's items are numbered
/// after its `name`.
pub(super) fn flatten(name: &str, value: &Tensor, plain: &mut Vec<NamedTensor>) -> Result<()> {
    let dtype = value.dtype();
    if !dtype.is_container() {
        ensure!(
            dtype.is_plain() || dtype == DType::String,
            Unsupported,
            "output '{name}' is {dtype}, which only the libraries can return"
        );
        plain.push(NamedTensor::new(name, value.clone()));
        return Ok(());
    }

    let items: Vec<&Tensor> = value.items().iter().flatten().map(|item| &**item).collect();
    if dtype == DType::Sequence
        && let Some(keys) = shared_keys(&items)
    {
        return flatten_maps(name, keys, &items, plain);
    }
    for (position, item) in items.into_iter().enumerate() {
        if dtype == DType::Optional {
            flatten(name, item, plain)?;
        } else {
            flatten(&format!("{name}_{position}"), item, plain)?;
        }
    }
    Ok(())
}

/// The keys or the values of `map`, if it is one.
fn map_part(map: &Tensor, part: usize) -> Option<&Tensor> {
    if map.dtype() != DType::Map {
        return None;
    }
    map.items().get(part)?.as_deref()
}

/// The keys that all `items` have, if they are maps and there are any.
fn shared_keys<'a>(items: &[&'a Tensor]) -> Option<&'a Tensor> {
    let keys = map_part(items.first()?, KEYS)?;
    items.iter().all(|item| map_part(item, KEYS) == Some(keys)).then_some(keys)
}

/// Scikit-learn's classifiers give a map of probabilities for each example. Those become a vector
/// for each key.
fn flatten_maps(
    name: &str,
    keys: &Tensor,
    maps: &[&Tensor],
    plain: &mut Vec<NamedTensor>,
) -> Result<()> {
    let values: Vec<_> = maps.iter().filter_map(|map| map_part(map, VALUES)).collect();
    let dtype = values[0].dtype();
    let size = dtype.size();
    ensure!(
        values.iter().all(|row| row.dtype() == dtype) && dtype.is_plain(),
        Unsupported,
        "output '{name}' holds maps of {dtype}, which only the libraries can return"
    );
    for (position, key) in keys.view().cast(DType::String)?.texts().enumerate() {
        // Copying bytes keeps integers exact.
        let elements = values.iter().filter_map(|row| row.bytes().chunks(size).nth(position));
        let column =
            Tensor::from_bytes(dtype, &[values.len()], &Vec::from_iter(elements).concat())?;
        plain.push(NamedTensor::new(format!("{name}_{key}"), column));
    }
    Ok(())
}

/// Each row of a plain `tensor` that has at least one, without the first axis.
pub(super) fn split_rows(tensor: &Tensor) -> Result<Vec<Tensor>> {
    let row_count = tensor.shape()[0];
    let row_shape = &tensor.shape()[1..];
    if tensor.dtype() == DType::String {
        let mut texts = tensor.texts();
        let width = tensor.count() / row_count;
        return (0..row_count)
            .map(|_| Tensor::from_texts(row_shape, texts.by_ref().take(width)))
            .collect();
    }
    let width = tensor.bytes().len() / row_count;
    let row_at = |row: usize| &tensor.bytes()[row * width..][..width];
    (0..row_count).map(|row| Tensor::from_bytes(tensor.dtype(), row_shape, row_at(row))).collect()
}

/// Each element as a cell. A number has the fewest digits that read back as the same number.
pub(super) fn cells(tensor: &Tensor) -> Vec<String> {
    match tensor.dtype() {
        DType::String => tensor.texts().map(escape_formula).collect(),
        DType::F64 => tensor.floats().iter().map(|value| format!("{value:?}")).collect(),
        dtype if dtype.is_float() => {
            tensor.floats().iter().map(|&value| format!("{:?}", value as f32)).collect()
        }
        _ => tensor.integers().iter().map(ToString::to_string).collect(),
    }
}

/// `tensor` as nested lists. JSON has no NaN or infinity, so those become null.
pub(super) fn to_json(tensor: &Tensor) -> Value {
    let elements: Vec<Value> = match tensor.dtype() {
        DType::String => tensor.texts().map(Value::from).collect(),
        _ => cells(tensor).iter().map(|cell| cell.parse().unwrap_or(Value::Null)).collect(),
    };
    nested(&elements, tensor.shape())
}

fn nested(elements: &[Value], shape: &[usize]) -> Value {
    let Some((&row_count, row_shape)) = shape.split_first() else {
        return elements[0].clone();
    };
    let width: usize = row_shape.iter().product();
    (0..row_count).map(|row| nested(&elements[row * width..], row_shape)).collect()
}

/// Keeps a spreadsheet from running `text` as a formula. A signed number is none.
pub(super) fn escape_formula(text: &str) -> String {
    let is_number = text.replace(',', ".").trim().parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !is_number { format!("'{text}") } else { text.into() }
}
