//! Tests that `docs/operators.md` says what the tables of ops do, so that it cannot fall behind.
//!
//! After a change to a table, run this test with `INSTA_UPDATE=always` to write the page again.

use super::{DOMAINS, Domain, Gradient, Operator, STANDARD_DOMAIN, Trait};
use crate::import::OPSETS;

const INTRODUCTION: &str = "# Operators

This page is generated from the tables in `crates/whaam-onnx/src/ops`. [Models](models.md) has the limits.

- **Versions** are those of the op's domain. An op's meaning and attributes follow the version.
- **Gradient** is *exact*, or passes *straight through* rounding, or is *zero* between jumps. A dash means that
  the op maps no floats to floats.
- **Kernel** says whether the op runs on tuned kernels in float32, float16 and bfloat16. The others run as plain
  code on one thread, as does all arithmetic in float64 and uint64. A plan or a profile names them `host:` or
  `reference:`.
";

fn section(domain: &Domain) -> String {
    let title = if domain.name == STANDARD_DOMAIN { "ai.onnx" } else { domain.name };
    let newest_version = match domain.name {
        STANDARD_DOMAIN => *OPSETS.end(),
        "ai.onnx.ml" => 5,
        _ => 1,
    };
    let mut ops: Vec<_> = domain.operators().collect();
    ops.sort_by_key(|op| op.name);
    let rows: String = ops.iter().map(|op| row(op, newest_version)).collect();
    format!("\n## {title}\n\n| Op | Versions | Gradient | Kernel |\n|---|---|---|---|\n{rows}")
}

fn row(op: &Operator, newest_version: i64) -> String {
    let versions = if op.since == newest_version {
        newest_version.to_string()
    } else {
        format!("{}-{newest_version}", op.since)
    };
    let gradient = match op.gradient {
        Gradient::Exact => "exact",
        Gradient::Through => "straight through",
        Gradient::Zero => "zero",
        Gradient::None => "-",
    };
    let kernel = if op.traits.contains(&Trait::Plain) { "plain" } else { "tuned" };
    format!("| {} | {versions} | {gradient} | {kernel} |\n", op.name)
}

#[test]
fn the_manual_is_current() {
    let mut page = INTRODUCTION.to_string();
    page.extend(DOMAINS.iter().map(section));

    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(path, &page).unwrap();
    }
    let stored = std::fs::read_to_string(path).unwrap();
    assert!(stored == page, "run this test with INSTA_UPDATE=always");
}
