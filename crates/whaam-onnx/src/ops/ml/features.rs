//! Ops that prepare features and present results.

use whaam_ir::{DType, Dim, HostOp, ListOp, Reduction, Result, Tensor, TensorType, Val, ensure};

use super::{classes, numbers};
use crate::import::node::{Node, checked_indices, required};
use crate::import::partial_type::PartialType;
use crate::ops::normalize::lp_normalized;
use crate::ops::scatter::overwrite;
use crate::ops::text::positions_in;

operators! { n:
    "ArrayFeatureExtractor" 1 Exact => {
        let x = n.input_with_min_rank(0, 1).map(|x| if x.rank() == 1 { x.unsqueeze(0) } else { x })?;
        x.gather(x.last_axis(), checked_indices(n.integers(1)?.ravel(), x.dim(x.last_axis())))
    };
    "Binarizer" 1 Zero => n.input(0)?.cast(DType::F32).greater(n.float("threshold", 0.0)?).cast(n.input(0)?.dtype());
    "Scaler" 1 Exact => {
        let x = n.input(0).map(|x| if x.dtype().is_float() { x } else { x.cast(DType::F32) })?;
        let x = numbers(n, "offset", x)?.map_or(x, |offset| x - offset);
        numbers(n, "scale", x)?.map_or(x, |scale| x * scale).cast(DType::F32)
    };
    "Normalizer" 1 Exact => {
        let x = n.input_with_min_rank(0, 1)?.cast(DType::F32);
        let largest = x.reduce(Reduction::Max, &[x.last_axis()]);
        match n.choice("norm", &["MAX", "L1", "L2"])? {
            "MAX" => x / (!largest.equal(0.0)).select(largest, 1.0),
            norm => lp_normalized(x, x.last_axis(), if norm == "L1" { 1.0 } else { 2.0 }),
        }
    };
    "Imputer" 1 Exact => impute(n)?;
    "FeatureVectorizer" 1 Exact => {
        let (inputs, widths) = (n.all_inputs()?, required(n.ints("inputdimensions")?, "inputdimensions")?);
        ensure!(inputs.len() == widths.len(), Model, "expected one of inputdimensions for each input");
        let rows = inputs.into_iter().map(|x| x.cast(DType::F32).flatten(x.last_axis().min(1)));
        n.b.concat(&rows.zip(widths).map(|(x, width)| x.pad(1, [Dim::ZERO, Dim::from(width) - x.dim(1)], 0.0)).collect::<Vec<_>>(), 1)
    };
    "OneHotEncoder" 1 Zero Plain => {
        let known = required(n.vector(["cats_int64s", "", "cats_strings"])?, "cats")?;
        let found = positions_in(n.input(0)?, &known);
        let found = if n.flag("zeros", true)? { found } else { found.provided(found.at_least(0.0), "a category is not among the known ones") };
        found.unsqueeze(found.rank()).equal(n.b.iota(known.count())).cast(DType::F32)
    };
    "LabelEncoder" 1 Zero Plain => encode(n)?;
    "CategoryMapper" 1 None Plain => {
        let (numbers, names) = (required(n.vector(["cats_int64s", "", ""])?, "cats_int64s")?, required(n.vector(["", "", "cats_strings"])?, "cats_strings")?);
        if n.input(0)?.dtype() == DType::String { translate(n, names, numbers)? } else { translate(n, numbers, names)? }
    };
    "DictVectorizer" 1 Exact Plain => {
        let vocabulary = required(n.vector(["int64_vocabulary", "", "string_vocabulary"])?, "vocabulary")?;
        let [keys, values] = entries(n, vocabulary.dtype())?;
        overwrite(n.b.filled(values.dtype(), &[vocabulary.count().into()], 0.0), positions_in(keys, &vocabulary), values).unsqueeze(0)
    };
    "CastMap" 1 Exact Plain => cast_map(n)?;
    "ZipMap" 1 None Plain => zip(n)?;
}

fn impute<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, values) = (
        n.input(0)?,
        required(n.vector(["imputed_value_int64s", "imputed_value_floats", ""])?, "imputed_value")?,
    );
    let is_missing =
        match (n.float("replaced_value_float", 0.0)?, n.int("replaced_value_int64", 0)?) {
            (_, marker) if !x.dtype().is_float() => x.equal(Dim::from(marker)),
            (marker, _) if marker.is_nan() => x.is_nan(),
            (marker, _) => x.equal(marker),
        };
    Ok(is_missing.select(n.b.constant(values).cast(x.dtype()), x))
}

/// For each element of the input the value of its key, or the node's default.
fn translate<'b>(n: &Node<'_, 'b>, keys: Tensor, values: Tensor) -> Result<Val<'b>> {
    ensure!(keys.count() == values.count(), Model, "expected one value for each key");
    let defaults = (
        n.string("default_string")?.unwrap_or("_Unused".into()),
        n.float("default_float", -0.0)?,
        n.int("default_int64", -1)?,
    );
    let default = match (n.tensor("default_tensor")?, values.dtype()) {
        (Some(default), _) => default,
        (_, DType::String) => Tensor::from_texts(&[], [defaults.0])?,
        (_, dtype) if dtype.is_float() => Tensor::from_floats(dtype, &[], [defaults.1])?,
        (_, dtype) => Tensor::from_integers(dtype, &[], [defaults.2.into()])?,
    };
    let table = n.b.concat(&[default, values].map(|part| n.b.constant(part).ravel()), 0);
    Ok(table.gather(0, positions_in(n.input(0)?, &keys) + 1.0))
}

fn encode<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    if let Some(names) = n.vector(["", "", "classes_strings"])? {
        let numbers = Tensor::from_integers(DType::I64, names.shape(), 0..names.count() as i128)?;
        return if n.input(0)?.dtype() == DType::String {
            translate(n, names, numbers)
        } else {
            translate(n, numbers, names)
        };
    }
    let keys =
        n.tensor("keys_tensor")?.or(n.vector(["keys_int64s", "keys_floats", "keys_strings"])?);
    let values = n.tensor("values_tensor")?.or(n.vector([
        "values_int64s",
        "values_floats",
        "values_strings",
    ])?);
    translate(n, required(keys, "keys")?, required(values, "values")?)
}

/// The keys and the values of the input, which is a map.
fn entries<'b>(n: &Node<'_, 'b>, key_type: DType) -> Result<[Val<'b>; 2]> {
    let map = n.input(0)?;
    let form = required(
        n.scope.partial_type(map).item.filter(|_| map.dtype() == DType::Map),
        "a map as input",
    )?;
    let values = n.scope.item(map, n.b.dim_value(Dim::ONE), &form)?;
    Ok([map.item(n.b.dim_value(Dim::ZERO), TensorType::new(key_type, values.shape())), values])
}

fn cast_map<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let dtype = match n.choice("cast_to", &["TO_FLOAT", "TO_STRING", "TO_INT64"])? {
        "TO_FLOAT" => DType::F32,
        "TO_STRING" => DType::String,
        _ => DType::I64,
    };
    let ([keys, values], len) = (entries(n, DType::I64)?, n.int("max_map", 1)?);
    Ok(match n.choice("map_form", &["DENSE", "SPARSE"])? {
        "DENSE" => values.cast(dtype).gather(
            0,
            keys.apply(whaam_ir::Op::TopK { axis: 0, count: keys.dim(0), largest: false }),
        ),
        _ => overwrite(
            n.b.filled(DType::I64, &[len.into()], 0.0).cast(dtype),
            keys,
            values.cast(dtype),
        ),
    }
    .unsqueeze(0))
}

fn zip<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let (x, names) = (n.input_with_min_rank(0, 1)?, classes(n, "classlabels_int64s")?);
    let rows = x.flatten(x.last_axis());
    let rows = rows.reshape(&[rows.dim(0), names.dim(0)]);
    let op = HostOp::new("ZipMap", TensorType::new(DType::Sequence, []), |inputs| {
        let maps = inputs[1]
            .items()
            .iter()
            .flatten()
            .map(|row| Tensor::container(DType::Map, [inputs[0].clone(), Tensor::clone(row)]));
        Ok(Tensor::container(DType::Sequence, maps))
    });
    let rows = n.b.op(
        ListOp::Cut { axis: 0, keeps: false },
        &[rows, n.b.filled(DType::I64, &[rows.dim(0)], 1.0)],
    );
    Ok(n.scope.with_item_type(
        op.apply(n.b, &[names, rows]),
        Some(PartialType::holding(
            DType::Map,
            Some(PartialType::tensor(x.dtype(), [Some(names.dim(0))])),
        )),
    ))
}
