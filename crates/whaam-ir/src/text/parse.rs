//! Reads the text form.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Builder, Error, Graph, Result, Val, bail, ensure, error};

fn without_types(line: &str) -> &str {
    line.split_once(" : ").map_or(line, |(code, _)| code).trim()
}

fn look_up<'b>(names: &HashMap<&str, Val<'b>>, list: &str) -> Result<Vec<Val<'b>>> {
    let find =
        |name| names.get(name).copied().ok_or_else(|| error!(Model, "{name} is not defined"));
    list.split_whitespace().map(find).collect()
}

/// Reads lines up to and including a `return`.
fn read_graph(lines: &mut dyn Iterator<Item = &str>) -> Result<Graph> {
    let builder = Builder::default();
    let mut names = HashMap::new();
    while let Some(line) = lines.next() {
        if let Some(outputs) = line.strip_prefix("return") {
            return builder.finish(&look_up(&names, outputs)?);
        }
        if let Some((name, ty)) = line.strip_prefix("input ").and_then(|rest| rest.split_once(':'))
        {
            names.insert(name, builder.input(ty.trim().parse()?));
            continue;
        }
        let Some((results, call)) = line.split_once(" = ") else {
            bail!(Model, "cannot read '{line}'");
        };
        let mut regions = Vec::new();
        let mut opens_region = call.ends_with('{');
        while opens_region {
            regions.push(Arc::new(read_graph(lines)?));
            opens_region = lines.next() == Some("} {");
        }
        let call = call.trim_end_matches('{');
        let (op, operands) = call.split_at(call.find(" %").unwrap_or(call.len()));
        let op = super::op_syntax().from_str(op).map_err(|why| error!(Model, "{op}: {why}"))?;
        let outputs = builder.node(op, &look_up(&names, operands)?, regions);
        builder.check().map_err(|error| error.within(line))?;
        let results: Vec<_> = results.split_whitespace().collect();
        ensure!(
            results.len() == outputs.len(),
            Model,
            "{line}: expected {} outputs",
            outputs.len()
        );
        names.extend(results.into_iter().zip(outputs));
    }
    bail!(Model, "the graph has no return")
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        read_graph(&mut text.lines().map(without_types).filter(|line| !line.is_empty()))
    }
}
