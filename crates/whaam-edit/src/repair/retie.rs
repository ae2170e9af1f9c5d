//! Makes one parameter of the copies that an exporter made of it.
//!
//! A language model often uses its embedding table again as the last layer. An exporter stores the
//! transpose for that as a second initializer, and the two would then drift apart in training. Here
//! the copy becomes one more site of the same parameter. The file keeps both.

use std::collections::HashMap;

use whaam_ir::{Result, Tensor};
use whaam_onnx::{Document, ParameterTable, Site};

use super::{Repair, is_uniform};
use crate::parameters::sources::Sources;

/// Tables with fewer elements are not taken to be tied just because they are equal.
const SMALLEST_TABLE: usize = 256;

pub(super) fn retie(
    document: &Document,
    table: &mut ParameterTable,
    level: Repair,
    repairs: &mut Vec<String>,
) -> Result<()> {
    let sources = Sources::of(document.graph());
    let parameters = &mut table.parameters;
    let mut by_origin: HashMap<_, Vec<_>> = HashMap::new();
    let mut trainable = Vec::new();
    let mut is_embedding = Vec::new();
    for (index, parameter) in parameters.iter().enumerate() {
        by_origin.entry(parameter.origin.clone()).or_default().push(index);
        if parameter.trainable {
            trainable.push(index);
        }
        let reads = sources.reads_of(&parameter.name);
        is_embedding.push(reads.iter().any(|read| read.node.is("Gather") && read.position == 0));
    }
    // Embedding tables go first, so that they keep their names and their layouts.
    trainable.sort_by_key(|&index| !is_embedding[index]);

    // A parameter that is tied to another gives up its site, and is removed at the end.
    for &kept in &trainable {
        if parameters[kept].sites.is_empty() {
            continue;
        }
        let value = document.read(&parameters[kept])?;
        if is_uniform(&value) {
            continue;
        }
        let is_large_embedding = is_embedding[kept] && value.count() >= SMALLEST_TABLE;
        let candidates = if level == Repair::All && is_large_embedding {
            &trainable
        } else if parameters[kept].origin.is_some() {
            &by_origin[&parameters[kept].origin]
        } else {
            continue;
        };

        for &other in candidates {
            let candidate = &parameters[other];
            if other == kept || !candidate.trainable || candidate.sites.len() != 1 {
                continue;
            }
            let other_value = document.read(candidate)?;
            let is_equal = value == other_value;
            if is_equal || is_transpose(&value, &other_value) {
                repairs.push(format!("retied '{}' to '{}'", candidate.name, parameters[kept].name));
                let place = parameters[other].sites.remove(0).place;
                parameters[kept].sites.push(Site { place, transposed: !is_equal });
            }
        }
    }
    parameters.retain(|parameter| !parameter.sites.is_empty());
    Ok(())
}

/// Whether `other` is the transpose of `matrix`, bit for bit.
pub(crate) fn is_transpose(matrix: &Tensor, other: &Tensor) -> bool {
    let &[rows, columns] = matrix.shape() else { return false };
    if other.shape() != [columns, rows] || other.dtype() != matrix.dtype() {
        return false;
    }
    let size = matrix.dtype().size();
    let other_bytes = other.bytes();
    matrix.bytes().chunks(size).enumerate().all(|(index, element)| {
        let row = index / columns;
        let column = index % columns;
        other_bytes[(column * rows + row) * size..].starts_with(element)
    })
}
