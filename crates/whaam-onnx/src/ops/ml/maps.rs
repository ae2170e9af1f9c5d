//! Ops that turn ONNX's maps into tensors, and back.
//!
//! In the IR a map is a container of two items: a vector of keys, and a vector of their values.

use whaam_ir::{DType, Dim, HostOp, ListOp, Op, Result, Tensor, TensorType, Val};

use super::class_labels;
use crate::import::attributes::List;
use crate::import::node::{Node, required};
use crate::import::partial_type::PartialType;
use crate::ops::scatter::overwrite;
use crate::ops::text::positions_in;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "DictVectorizer" 1 Exact Plain => dict_vectorizer(n)?;
    "CastMap" 1 Exact Plain => cast_map(n)?;
    "ZipMap" 1 None Plain => zip_map(n)?;
}

struct Entries<'b> {
    keys: Val<'b>,
    values: Val<'b>,
}

/// The entries of the node's input, which must be a map.
fn input_entries<'b>(n: &Node<'_, 'b>, key_type: DType) -> Result<Entries<'b>> {
    let map = n.input(0)?;
    let value_type = if map.dtype() == DType::Map { n.scope.partial_type(map).item } else { None };
    let value_type = required(value_type, "a map as input")?;

    let values = n.scope.item(map, n.b.dim_value(Dim::ONE), &value_type)?;
    let keys = map.item(n.b.dim_value(Dim::ZERO), TensorType::new(key_type, values.shape()));
    Ok(Entries { keys, values })
}

/// One row with the map's value for each word of a vocabulary, or zero if it has none.
fn dict_vectorizer<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let vocabulary =
        n.vector(&[List::Ints("int64_vocabulary"), List::Strings("string_vocabulary")])?;
    let vocabulary = required(vocabulary, "vocabulary")?;
    let Entries { keys, values } = input_entries(n, vocabulary.dtype())?;
    let zeros = n.b.filled(values.dtype(), &[vocabulary.count().into()], 0.0);
    Ok(overwrite(zeros, positions_in(keys, &vocabulary), values).unsqueeze(0))
}

/// One row with the values of a map whose keys are integers.
///
/// A dense row has them in the order of their keys. In a sparse row the keys are positions.
fn cast_map<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let targets =
        [("TO_FLOAT", DType::F32), ("TO_STRING", DType::String), ("TO_INT64", DType::I64)];
    let dtype = n.choose("cast_to", &targets)?;
    let Entries { keys, values } = input_entries(n, DType::I64)?;
    let sparse_len = n.int("max_map", 1)?;

    let row = if n.choice("map_form", &["DENSE", "SPARSE"])? == "DENSE" {
        let values = values.cast(dtype);
        let ascending = keys.apply(Op::TopK { axis: 0, count: keys.dim(0), largest: false });
        values.gather(0, ascending)
    } else {
        // Zeros are made as integers, so that as strings they are "0".
        let zeros = n.b.filled(DType::I64, &[sparse_len.into()], 0.0).cast(dtype);
        overwrite(zeros, keys, values.cast(dtype))
    };
    Ok(row.unsqueeze(0))
}

/// A sequence with one map for each example, from the labels of the classes to their scores.
fn zip_map<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let scores = n.input_with_min_rank(0, 1)?;
    let labels = class_labels(n, "classlabels_int64s")?;
    let matrix = scores.flatten(scores.last_axis());
    // The reshape checks that there is one label for each column.
    let matrix = matrix.reshape(&[matrix.dim(0), labels.dim(0)]);
    let row_lens = n.b.filled(DType::I64, &[matrix.dim(0)], 1.0);
    let rows = n.b.op(ListOp::Cut { axis: 0, keeps: false }, &[matrix, row_lens]);

    let zip = HostOp::new("ZipMap", TensorType::new(DType::Sequence, []), |inputs| {
        let labels = &inputs[0];
        let mut maps = Vec::new();
        for row in inputs[1].items().iter().flatten() {
            maps.push(Tensor::container(DType::Map, [labels.clone(), Tensor::clone(row)]));
        }
        Ok(Tensor::container(DType::Sequence, maps))
    });
    let maps = zip.apply(n.b, &[labels, rows]);

    let value_type = PartialType::tensor(scores.dtype(), [Some(labels.dim(0))]);
    let map_type = PartialType::holding(DType::Map, Some(value_type));
    Ok(n.scope.with_item_type(maps, Some(map_type)))
}
