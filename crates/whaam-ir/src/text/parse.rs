//! Reads a graph from the text form, a line at a time. Nodes go through a [`Builder`], so their
//! types are inferred and checked like any others.
//!
//! Only tests read graphs, and the derived reader of ops is a lot of machine code. The functions
//! that lead to it are `#[inline]`, so that it is compiled only into crates that call them.

use std::collections::HashMap;
use std::str::FromStr;
use std::sync::Arc;

use crate::{Builder, Error, Graph, Op, Region, Result, Val, bail, ensure, error};

/// The lines that are still to be read, trimmed and without blank ones.
type Lines<'a, 't> = &'a mut dyn Iterator<Item = &'t str>;

/// The values that have been defined so far, by names such as `%x`.
type Scope<'t, 'b> = HashMap<&'t str, Val<'b>>;

impl FromStr for Graph {
    type Err = Error;

    #[inline]
    fn from_str(text: &str) -> Result<Self> {
        read_graph(&mut text.lines().map(without_result_types).filter(|line| !line.is_empty()))
    }
}

fn without_result_types(line: &str) -> &str {
    line.split_once(" : ").map_or(line, |(code, _)| code).trim()
}

/// Reads lines up to and including a `return`.
#[inline]
fn read_graph(lines: Lines<'_, '_>) -> Result<Graph> {
    let builder = Builder::default();
    let mut scope = Scope::new();
    while let Some(line) = lines.next() {
        if let Some(outputs) = line.strip_prefix("return") {
            return builder.finish(&look_up(&scope, outputs)?);
        }
        if let Some(declaration) = line.strip_prefix("input ")
            && let Some((name, ty)) = declaration.split_once(':')
        {
            scope.insert(name, builder.input(ty.trim().parse()?));
        } else {
            read_node(&builder, &mut scope, line, lines)?;
        }
    }
    bail!(Model, "the graph has no return")
}

/// Reads a `line` such as `%y = Unary(Exp) %x`, and any regions that follow it.
#[inline]
fn read_node<'t, 'b>(
    builder: &'b Builder,
    scope: &mut Scope<'t, 'b>,
    line: &'t str,
    lines: Lines<'_, '_>,
) -> Result<()> {
    let Some((names, call)) = line.split_once(" = ") else {
        bail!(Model, "cannot read '{line}'");
    };
    let regions = if call.ends_with('{') { read_regions(lines)? } else { Vec::new() };

    let call = call.trim_end_matches('{');
    let (op, operands) = call.split_at(call.find(" %").unwrap_or(call.len()));
    let op: Op = super::op_syntax().from_str(op).map_err(|why| error!(Model, "{op}: {why}"))?;
    let outputs = builder.node(op, &look_up(scope, operands)?, regions);
    builder.check().map_err(|error| error.within(line))?;

    let names: Vec<_> = names.split_whitespace().collect();
    ensure!(names.len() == outputs.len(), Model, "{line}: expected {} outputs", outputs.len());
    scope.extend(names.into_iter().zip(outputs));
    Ok(())
}

/// Reads the regions of one node, from after the first `{` to the last `}`.
#[inline]
fn read_regions(lines: Lines<'_, '_>) -> Result<Vec<Region>> {
    let mut regions = vec![Arc::new(read_graph(lines)?)];
    while lines.next() == Some("} {") {
        regions.push(Arc::new(read_graph(lines)?));
    }
    Ok(regions)
}

/// The values of the `names`, which are separated by spaces.
fn look_up<'b>(scope: &Scope<'_, 'b>, names: &str) -> Result<Vec<Val<'b>>> {
    let mut values = Vec::new();
    for name in names.split_whitespace() {
        let Some(&value) = scope.get(name) else { bail!(Model, "{name} is not defined") };
        values.push(value);
    }
    Ok(values)
}
