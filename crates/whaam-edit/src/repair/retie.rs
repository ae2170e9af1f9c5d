//! Makes one parameter of the copies that an exporter made. The file keeps both.

use std::collections::HashMap;

use whaam_ir::{Result, Tensor};

use super::{Repair, is_uniform};
use crate::parameters::sources::Sources;
use whaam_onnx::{Document, ParameterTable, Site};

/// Smaller tables are not taken to be tied just because they are equal.
const SMALLEST_TABLE: usize = 256;

/// Whether `copy` is `original` transposed, or `None` if it is not a copy.
fn likeness(original: &Tensor, copy: &Tensor) -> Option<bool> {
    let is_transposed = || match *original.shape() {
        [rows, columns] if copy.shape() == [columns, rows] && copy.dtype() == original.dtype() => {
            let (size, [a, b]) = (copy.dtype().size(), [original, copy].map(Tensor::bytes));
            a.chunks(size)
                .enumerate()
                .all(|(at, own)| b[(at % columns * rows + at / columns) * size..].starts_with(own))
        }
        _ => false,
    };
    if original == copy { Some(false) } else { is_transposed().then_some(true) }
}

pub(super) fn retie(
    document: &Document,
    table: &mut ParameterTable,
    level: Repair,
    repairs: &mut Vec<String>,
) -> Result<()> {
    let (sources, all) = (Sources::of(document.graph()), &mut table.parameters);
    let mut by_origin: HashMap<_, Vec<_>> = HashMap::new();
    all.iter()
        .enumerate()
        .for_each(|(at, own)| by_origin.entry(own.origin.clone()).or_default().push(at));
    let is_table =
        |name: &str| sources.reads_of(name).iter().any(|read| read.0.is("Gather") && read.1 == 0);
    // A table keeps its name and its layout.
    let mut order: Vec<_> = (0..all.len()).filter(|&at| all[at].trainable).collect();
    order.sort_by_key(|&at| !is_table(&all[at].name));
    for &kept in &order {
        if all[kept].sites.is_empty() {
            continue;
        }
        let value = document.read(&all[kept])?;
        let candidates = match &all[kept].origin {
            _ if is_uniform(&value) => continue,
            _ if level == Repair::All
                && is_table(&all[kept].name)
                && value.count() >= SMALLEST_TABLE =>
            {
                &order
            }
            Some(_) => &by_origin[&all[kept].origin],
            None => continue,
        };
        for &other in candidates {
            if other == kept || !all[other].trainable || all[other].sites.len() != 1 {
                continue;
            }
            if let Some(transposed) = likeness(&value, &document.read(&all[other])?) {
                repairs.push(format!("retied '{}' to '{}'", all[other].name, all[kept].name));
                let site = all[other].sites.remove(0);
                all[kept].sites.push(Site { transposed, ..site });
            }
        }
    }
    all.retain(|parameter| !parameter.sites.is_empty());
    Ok(())
}
