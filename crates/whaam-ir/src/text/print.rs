//! Writes the text form.

use std::fmt;

use crate::{Graph, ValueId};

fn write_values(f: &mut fmt::Formatter<'_>, values: &[ValueId]) -> fmt::Result {
    values.iter().try_for_each(|value| write!(f, " %{}", value.index()))
}

fn write_graph(f: &mut fmt::Formatter<'_>, graph: &Graph, indent: &str) -> fmt::Result {
    for &input in &graph.inputs {
        writeln!(f, "{indent}input %{}: {}", input.index(), graph.ty(input))?;
    }
    for node in graph.nodes() {
        f.write_str(indent)?;
        node.outputs.iter().try_for_each(|output| write!(f, "%{} ", output.index()))?;
        write!(f, "= {}", super::op_syntax().to_string(&node.op).map_err(|_| fmt::Error)?)?;
        write_values(f, &node.inputs)?;
        for region in &node.regions {
            writeln!(f, " {{")?;
            write_graph(f, region, &format!("{indent}  "))?;
            write!(f, "{indent}}}")?;
        }
        node.outputs.iter().try_for_each(|&output| write!(f, " : {}", graph.ty(output)))?;
        writeln!(f)?;
    }
    write!(f, "{indent}return")?;
    write_values(f, &graph.outputs)?;
    writeln!(f)
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_graph(f, self, "")
    }
}
