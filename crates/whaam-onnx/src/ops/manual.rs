//! Writes `docs/operators.md` from the tables. Set `INSTA_UPDATE=always` to accept a change.

use std::fmt::Write;

use super::{DOMAINS, Gradient, Trait};
use crate::import::OPSETS;

const INTRODUCTION: &str = "# Operators

This page is generated from the tables in `crates/whaam-onnx/src/ops`. [Models](models.md) has the limits.

- **Versions** are those of the op's domain. Each has its own meaning and attributes.
- **Gradient** is *exact*, or passes *straight through* rounding, or is *zero* between jumps. A dash means that
  the op maps no floats to floats.
- **Kernel** says whether the op runs on tuned kernels in float32, float16 and bfloat16. The others run as plain
  code on one thread, as does all arithmetic in float64 and uint64. A plan or a profile names them `host:` or
  `reference:`.
";

#[test]
fn the_manual_is_current() {
    let mut page = INTRODUCTION.to_string();
    for &(domain, tables) in DOMAINS {
        let (domain, newest) = match domain {
            "" => ("ai.onnx", *OPSETS.end()),
            "ai.onnx.ml" => (domain, 5),
            _ => (domain, 1),
        };
        write!(page, "\n## {domain}\n\n| Op | Versions | Gradient | Kernel |\n|---|---|---|---|\n")
            .unwrap();
        let mut ops: Vec<_> = tables.iter().copied().flatten().collect();
        ops.sort_by_key(|op| op.name);
        for op in ops {
            let versions = if op.since == newest {
                newest.to_string()
            } else {
                format!("{}-{newest}", op.since)
            };
            let gradient = match op.gradient {
                Gradient::Exact => "exact",
                Gradient::Through => "straight through",
                Gradient::Zero => "zero",
                Gradient::None => "-",
            };
            let kernel = if op.traits.contains(&Trait::Plain) { "plain" } else { "tuned" };
            writeln!(page, "| {} | {versions} | {gradient} | {kernel} |", op.name).unwrap();
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/operators.md");
    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "run this test with INSTA_UPDATE=always"
    );
}
