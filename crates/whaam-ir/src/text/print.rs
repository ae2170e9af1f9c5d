//! Writes a graph in the text form. Values are named by their ids, and each region has its own.

use std::fmt;

use crate::{Graph, Node, ValueId};

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_graph(f, self, "")
    }
}

fn write_graph(f: &mut fmt::Formatter<'_>, graph: &Graph, indent: &str) -> fmt::Result {
    for &input in &graph.inputs {
        writeln!(f, "{indent}input %{}: {}", input.index(), graph.ty(input))?;
    }
    for node in graph.nodes() {
        write_node(f, graph, node, indent)?;
    }
    write!(f, "{indent}return")?;
    write_operands(f, &graph.outputs)?;
    writeln!(f)
}

fn write_node(f: &mut fmt::Formatter<'_>, graph: &Graph, node: &Node, indent: &str) -> fmt::Result {
    f.write_str(indent)?;
    for output in &node.outputs {
        write!(f, "%{} ", output.index())?;
    }
    let op = super::op_syntax().to_string(&node.op).map_err(|_| fmt::Error)?;
    write!(f, "= {op}")?;
    write_operands(f, &node.inputs)?;

    for region in &node.regions {
        writeln!(f, " {{")?;
        write_graph(f, region, &format!("{indent}  "))?;
        write!(f, "{indent}}}")?;
    }
    for &output in &node.outputs {
        write!(f, " : {}", graph.ty(output))?;
    }
    writeln!(f)
}

fn write_operands(f: &mut fmt::Formatter<'_>, values: &[ValueId]) -> fmt::Result {
    for value in values {
        write!(f, " %{}", value.index())?;
    }
    Ok(())
}
