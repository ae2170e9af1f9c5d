//! Prints the public items in a crate's rustdoc JSON, for `tests/test_interface.py`.
//!
//! Each line holds an item's id, its parent's id (if any) and its declaration, with tabs between.

use std::error::Error;

fn main() -> Result<(), Box<dyn Error>> {
    let path = std::env::args_os().nth(1).ok_or("usage: list-interface CRATE.json")?;
    let builder = public_api::Builder::from_rustdoc_json(path).omit_blanket_impls(true);
    let interface = builder
        .build()
        .map_err(|error| format!("{error}; does this public-api read this rustdoc's format?"))?;
    for item in interface.items() {
        let parent = item.parent_id().map(|id| id.0.to_string()).unwrap_or_default();
        println!("{}\t{parent}\t{item}", item.id().0);
    }
    Ok(())
}
