//! Checks a caller's inputs, the feeds, against those that an entry declares.
//!
//! [`arrange`] checks names, types and ranks, and runs in every call. [`bind_symbols`] checks the
//! lengths, and is not needed when a cached plan already has the same shapes.

use whaam_ir::{Bindings, Dim, Port, Result, TensorView, bail, ensure};

/// The caller's tensors in the order of `ports`.
pub(crate) fn arrange<'a>(
    ports: &[&Port],
    named_feeds: &[(&str, TensorView<'a>)],
) -> Result<Vec<TensorView<'a>>> {
    for (position, (name, _)) in named_feeds.iter().enumerate() {
        let is_known = ports.iter().any(|port| port.name == *name);
        ensure!(is_known, Input, "there is no input '{name}'; expected {}", list_names(ports));
        let is_repeated = named_feeds[..position].iter().any(|(earlier, _)| earlier == name);
        ensure!(!is_repeated, Input, "input '{name}' is given twice");
    }

    let mut feeds = Vec::with_capacity(ports.len());
    for Port { name, ty, .. } in ports {
        let Some((_, tensor)) = named_feeds.iter().find(|(given, _)| given == name) else {
            bail!(Input, "input '{name}' is missing; expected {ty}");
        };
        let fits = tensor.dtype() == ty.dtype && tensor.shape().len() == ty.rank();
        ensure!(fits, Input, "input '{name}': expected {ty}, found {}", tensor.ty());
        feeds.push(tensor.clone());
    }
    Ok(feeds)
}

/// The names that a user may give. A port without a name is one that whaam feeds itself.
fn list_names(ports: &[&Port]) -> String {
    let named = ports.iter().filter(|port| !port.name.is_empty());
    let names: Vec<_> = named.map(|port| format!("'{}'", port.name)).collect();
    names.join(", ")
}

/// Gives each symbol its value from the shapes of `feeds`, and checks every dimension of every feed.
pub(crate) fn bind_symbols(ports: &[&Port], feeds: &[TensorView<'_>]) -> Result<Bindings> {
    // A dimension such as `2 * n` may come before the input that tells `n`, so all are seen first.
    let mut bindings = Bindings::default();
    for (port, feed) in ports.iter().zip(feeds) {
        bindings.observe(port, feed);
    }

    for (Port { name, ty, .. }, feed) in ports.iter().zip(feeds) {
        for (&dim, &len) in ty.shape.iter().zip(feed.shape()) {
            let expected = bindings.eval(dim)?;
            if expected != len.into() {
                let reason = explain(ports, dim, expected);
                bail!(Input, "input '{name}': expected {ty}{reason}, found {}", feed.ty());
            }
        }
    }
    Ok(bindings)
}

/// Why `dim` should be `value`, as the part of a message after the expected type.
fn explain(ports: &[&Port], dim: Dim, value: Dim) -> String {
    if dim.is_symbol()
        && let Some(first) = ports.iter().find(|port| port.ty.shape.contains(&dim))
    {
        format!(" with {dim} = {value} as in '{}'", first.name)
    } else if dim == value {
        String::new()
    } else {
        format!(" with {dim} = {value}")
    }
}
