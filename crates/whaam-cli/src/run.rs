//! `whaam run`.

use std::io::{self, Write};

use serde_json::{Map, Value, json};
use whaam::internal::ir::{Activation, Program, Tensor, ensure};
use whaam::internal::{Examples, npz, write_atomically};
use whaam::{DType, Model, Result, Session, TensorView};

use crate::arguments::Run;
use crate::output;
use crate::task::batch_size;

pub(crate) fn run(arguments: &Run, json: bool) -> Result<()> {
    let Run { common, out } = arguments;
    out.iter()
        .try_for_each(|out| output::check_destination(out, &[&common.model, &common.data]))?;
    let model = Model::load(&common.model)?;
    let names = model.output_names();
    let program = model.import(&names)?;
    let examples = common.data_at(&common.data).load(&model, &program.feeds, None)?;
    let session = Session::with_options(&model, &common.machine.options())?;
    let tensors = match is_batched(&program) {
        true => run_in_batches(&session, &names, &examples, batch_size(common, &program.feeds))?,
        false => run_once(&session, &names, &examples)?,
    };
    let mut outputs = Vec::new();
    names
        .into_iter()
        .zip(&tensors)
        .try_for_each(|(name, tensor)| flatten(name, tensor, &mut outputs))?;
    let classes = model.classes().filter(|_| outputs.len() == 1).and_then(|classes| {
        predictions(
            &outputs[0].1,
            &classes,
            program.graph.comes_from(program.entries[0].outputs[0], &Activation::Sigmoid.into()),
        )
    });
    let Some(path) = out else {
        let entry = |(name, tensor): &(String, Tensor)| {
            (name.clone(), nested(&json_cells(tensor), tensor.shape()))
        };
        return match json {
            true => output::print(Value::Object(outputs.iter().map(entry).collect::<Map<_, _>>())),
            false => output::write_result(|out| write_csv(out, &outputs, classes.as_deref())),
        };
    };
    match path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz")) {
        true => write_atomically(path, |file| npz::write(file, &outputs))?,
        false => write_atomically(path, |file| write_csv(file, &outputs, classes.as_deref()))?,
    }
    output::note(format_args!("Wrote {}", path.display()));
    if json { output::print(json!({"out": path.to_string_lossy()})) } else { Ok(()) }
}

/// Appends the plain tensors in `value`. A sequence of maps with the same keys, which is how classifiers
/// give probabilities, becomes one vector for each key.
fn flatten(name: String, value: &Tensor, plain: &mut Vec<(String, Tensor)>) -> Result<()> {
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

/// Whether all inputs and outputs are numbers with one row for each example.
fn is_batched(program: &Program) -> bool {
    let outputs = program.entries[0].outputs.iter().map(|&output| program.graph.ty(output));
    let first = program.feeds.first().and_then(|port| port.ty.shape.first());
    let mut types = program.feeds.iter().map(|port| &port.ty).chain(outputs);
    first.is_some_and(|batch| {
        types.all(|ty| {
            ty.dtype.is_plain()
                && ty.shape.first() == Some(batch)
                && ty.shape.iter().all(|dim| dim.newest_measurement().is_none())
                && !ty.shape[1..].iter().any(|dim| dim == batch && dim.known().is_none())
        })
    })
}

fn run_once(session: &Session, names: &[String], examples: &Examples) -> Result<Vec<Tensor>> {
    let feed: Vec<_> = examples
        .inputs
        .iter()
        .map(|(name, tensor)| (name.as_str(), TensorView(tensor.view())))
        .collect();
    let outputs = session.run(&feed)?;
    Ok(names.iter().map(|name| outputs[name].0.clone()).collect())
}

fn run_in_batches(
    session: &Session,
    names: &[String],
    examples: &Examples,
    size: usize,
) -> Result<Vec<Tensor>> {
    let (count, mut joined) = (examples.count()?, Vec::new());

    for first in (0..count).step_by(size) {
        let batch =
            examples.select(&Vec::from_iter(first..count.min(first.saturating_add(size))))?;
        for (position, part) in run_once(session, names, &batch)?.into_iter().enumerate() {
            if first == 0 {
                joined.push(Tensor::zeros(part.dtype(), &[&[count], &part.shape()[1..]].concat())?);
            }
            let start = joined[position].bytes().len() / count * first;
            joined[position].bytes_mut()?[start..][..part.bytes().len()]
                .copy_from_slice(part.bytes());
        }
    }
    Ok(joined)
}

/// Each element in the fewest digits that read back as the same number.
fn cells(tensor: &Tensor) -> Vec<String> {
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

fn nested(cells: &[Value], shape: &[usize]) -> Value {
    let Some((&len, inner)) = shape.split_first() else {
        return cells[0].clone();
    };
    let width: usize = inner.iter().product();
    (0..len).map(|row| nested(&cells[row * width..], inner)).collect()
}

/// Keeps a spreadsheet from running `text` as a formula.
fn inert(text: &str) -> String {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text.into()
    }
}

/// The class that each row of `scores` picks, if it has a score for each class, or one for two.
fn predictions(scores: &Tensor, classes: &[String], is_probability: bool) -> Option<Vec<String>> {
    let name = |position: usize| {
        classes.get(position).map_or_else(|| position.to_string(), |name| inert(name))
    };
    let best =
        |row: &[f64]| (0..row.len()).rev().max_by(|&a, &b| row[a].total_cmp(&row[b])).unwrap_or(0);
    match *scores.shape() {
        [_] | [_, 1] if classes.len() == 2 => {
            let threshold = if is_probability { 0.5 } else { 0.0 };
            Some(
                scores.floats().iter().map(|&score| name(usize::from(score > threshold))).collect(),
            )
        }
        [_, width] if width >= classes.len().max(2) => {
            Some(scores.floats().chunks(width).map(best).map(name).collect())
        }
        _ => None,
    }
}

/// One row for each example, and one column for each element of each output.
fn write_csv(
    out: &mut dyn Write,
    outputs: &[(String, Tensor)],
    predicted: Option<&[String]>,
) -> io::Result<()> {
    let rows_of = |tensor: &Tensor| tensor.shape().first().copied().unwrap_or(1);
    let rows = outputs.first().map_or(1, |output| rows_of(&output.1));
    let rows =
        if outputs.iter().all(|output| rows_of(&output.1) == rows) { rows.max(1) } else { 1 };
    let mut header = Vec::from_iter(predicted.map(|_| "class".to_string()));
    let mut blocks = Vec::from_iter(predicted.map(<[String]>::to_vec));
    for (name, tensor) in outputs {
        let (name, width) = (inert(name), tensor.count() / rows);
        header.extend(
            (0..width).map(|at| if width == 1 { name.clone() } else { format!("{name}_{at}") }),
        );
        blocks.push(cells(tensor));
    }
    let mut writer = csv::Writer::from_writer(out);
    let unwrap_io = |error: csv::Error| match error.into_kind() {
        csv::ErrorKind::Io(why) => why,
        other => io::Error::other(format!("{other:?}")),
    };
    writer.write_record(header).map_err(unwrap_io)?;
    for row in 0..rows {
        let record = blocks
            .iter()
            .flat_map(|cells| &cells[cells.len() / rows * row..][..cells.len() / rows]);
        writer.write_record(record).map_err(unwrap_io)?;
    }
    writer.flush()
}
