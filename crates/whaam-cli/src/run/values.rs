//! Turns outputs into plain tensors, and those into text and JSON.

use serde_json::Value;
use whaam::internal::ir::{Tensor, ensure};
use whaam::{DType, Result};

/// Appends the plain tensors in `value`. A sequence of maps with the same keys, which is how classifiers
/// give probabilities, becomes one vector for each key.
pub(super) fn flatten(
    name: String,
    value: &Tensor,
    plain: &mut Vec<(String, Tensor)>,
) -> Result<()> {
    let items: Vec<_> = value.items().iter().flatten().collect();
    let part = |map: &Tensor, position: usize| {
        map.items().get(position).cloned().flatten().filter(|_| map.dtype() == DType::Map)
    };
    let keys = items
        .first()
        .and_then(|first| part(first, 0))
        .filter(|keys| items.iter().all(|item| part(item, 0).as_ref() == Some(keys)));
    match (value.dtype(), keys) {
        (DType::Sequence, Some(keys)) => {
            let rows: Vec<_> = items.iter().filter_map(|item| part(item, 1)).collect();
            let (dtype, rows): (_, Vec<_>) =
                (rows[0].dtype(), rows.iter().map(|row| row.floats()).collect());
            for (at, key) in keys.view().cast(DType::String)?.texts().enumerate() {
                plain.push((
                    format!("{name}_{key}"),
                    Tensor::from_floats(
                        dtype,
                        &[rows.len()],
                        rows.iter().filter_map(|row| row.get(at).copied()),
                    )?,
                ));
            }
        }
        (DType::Optional, _) => {
            items.iter().try_for_each(|item| flatten(name.clone(), item, plain))?
        }
        (dtype, _) if dtype.is_container() => items
            .iter()
            .enumerate()
            .try_for_each(|(at, item)| flatten(format!("{name}_{at}"), item, plain))?,
        (dtype, _) => {
            ensure!(
                dtype.is_plain() || dtype == DType::String,
                Unsupported,
                "output '{name}' is {dtype}, which only the libraries can return"
            );
            plain.push((name, value.clone()));
        }
    }
    Ok(())
}

/// Each element in the fewest digits that read back as the same number.
pub(super) fn cells(tensor: &Tensor) -> Vec<String> {
    match tensor.dtype() {
        DType::String => tensor.texts().map(inert).collect(),
        DType::F64 => tensor.floats().iter().map(|value| format!("{value:?}")).collect(),
        dtype if dtype.is_float() => {
            tensor.floats().iter().map(|&value| format!("{:?}", value as f32)).collect()
        }
        _ => tensor.integers().iter().map(ToString::to_string).collect(),
    }
}

/// JSON has no NaN or infinity, so those become null.
fn json_cells(tensor: &Tensor) -> Vec<Value> {
    match tensor.dtype() {
        DType::String => tensor.texts().map(Value::from).collect(),
        _ => cells(tensor).iter().map(|cell| cell.parse().unwrap_or_default()).collect(),
    }
}

pub(super) fn json(tensor: &Tensor) -> Value {
    nested(&json_cells(tensor), tensor.shape())
}

fn nested(cells: &[Value], shape: &[usize]) -> Value {
    let Some((&len, inner)) = shape.split_first() else {
        return cells[0].clone();
    };
    let width: usize = inner.iter().product();
    (0..len).map(|row| nested(&cells[row * width..], inner)).collect()
}

/// Keeps a spreadsheet from running `text` as a formula. A signed number is none.
pub(super) fn inert(text: &str) -> String {
    let is_number = text.replace(',', ".").trim().parse::<f64>().is_ok_and(f64::is_finite);
    let is_formula =
        text.starts_with(['\t', '\r']) || text.trim_start().starts_with(['=', '+', '-', '@']);
    if is_formula && !is_number { format!("'{text}") } else { text.into() }
}
