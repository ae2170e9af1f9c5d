//! Checks a caller's inputs against a program's, and reads the symbols' values from them.

use std::collections::HashMap;

use whaam_ir::{Bindings, Port, Result, TensorView, bail, ensure};

/// The caller's tensors in the order of `ports`.
pub(crate) fn arrange<'a>(
    ports: &[&Port],
    given: &[(&str, TensorView<'a>)],
) -> Result<Vec<TensorView<'a>>> {
    let expected = || {
        let names: Vec<_> = ports
            .iter()
            .filter(|port| !port.name.is_empty())
            .map(|port| format!("'{}'", port.name))
            .collect();
        names.join(", ")
    };
    for (position, (name, _)) in given.iter().enumerate() {
        let known = ports.iter().any(|port| port.name == *name);
        ensure!(known, Input, "there is no input '{name}'; expected {}", expected());
        let repeated = given[..position].iter().any(|earlier| earlier.0 == *name);
        ensure!(!repeated, Input, "input '{name}' is given twice");
    }
    let find = |port: &&Port| {
        let Port { name, ty, .. } = port;
        let Some((_, tensor)) = given.iter().find(|given| given.0 == name) else {
            bail!(Input, "input '{name}' is missing; expected {ty}");
        };
        let fits = tensor.dtype() == ty.dtype && tensor.shape().len() == ty.rank();
        ensure!(fits, Input, "input '{name}': expected {ty}, found {}", tensor.ty());
        Ok(tensor.clone())
    };
    ports.iter().map(find).collect()
}

/// Gives each symbol its value, and checks every dimension of every input.
pub(crate) fn bind(ports: &[&Port], feeds: &[TensorView<'_>]) -> Result<Bindings> {
    let mut bindings = Bindings::default();
    let mut bound_by = HashMap::new();
    for (port, feed) in ports.iter().zip(feeds) {
        bindings.observe(port, feed);
        port.ty
            .shape
            .iter()
            .filter(|dim| dim.is_symbol())
            .for_each(|&dim| _ = bound_by.entry(dim).or_insert(&port.name));
    }
    for (port, feed) in ports.iter().zip(feeds) {
        for (&dim, &len) in port.ty.shape.iter().zip(feed.shape()) {
            let value = bindings.eval(dim)?;
            if value != len.into() {
                let reason = match bound_by.get(&dim) {
                    Some(input) => format!(" with {dim} = {value} as in '{input}'"),
                    None if dim == value => String::new(),
                    None => format!(" with {dim} = {value}"),
                };
                let Port { name, ty, .. } = port;
                bail!(Input, "input '{name}': expected {ty}{reason}, found {}", feed.ty());
            }
        }
    }
    Ok(bindings)
}
