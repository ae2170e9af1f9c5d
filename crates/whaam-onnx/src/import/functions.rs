//! Functions that a model defines, which are lowered in place of each call.

use std::collections::HashMap;

use whaam_ir::{Result, Val, ensure};

use crate::import::node::Node;
use crate::import::scope::{MAX_NESTING, MAX_NODES, Named, Scope};
use crate::proto::{
    AttributeProto, FunctionProto, ModelProto, NodeProto, all_nodes, domain, standard_opset, text,
};

/// The model or one call of a function, as the nodes in it see it.
pub(crate) struct Frame<'g> {
    pub opset: i64,
    /// The names of the calls around, each followed by a slash.
    pub path: String,
    /// What the nodes' attributes may refer to.
    pub attributes: HashMap<&'g str, &'g AttributeProto>,
}

/// A function's domain, name and overload.
type Key<'g> = (&'g str, &'g str, &'g str);

fn called(node: &NodeProto) -> Key<'_> {
    (domain(&node.domain), text(&node.op_type), text(&node.overload))
}

pub(crate) struct Functions<'g>(HashMap<Key<'g>, &'g FunctionProto>);

impl<'g> Functions<'g> {
    /// Refuses at once a model whose calls would expand without measure.
    pub fn of(model: &'g ModelProto) -> Result<Self> {
        let key = |function: &'g FunctionProto| {
            (domain(&function.domain), text(&function.name), text(&function.overload))
        };
        let functions =
            Self(model.functions.iter().map(|function| (key(function), function)).collect());
        functions.expanded_size(&model.graph.node, 0, &mut HashMap::new())?;
        Ok(functions)
    }

    pub fn find(&self, node: &'g NodeProto) -> Option<&'g FunctionProto> {
        self.0.get(&called(node)).copied()
    }

    fn expanded_size(
        &self,
        nodes: &'g [NodeProto],
        depth: usize,
        sizes: &mut HashMap<Key<'g>, usize>,
    ) -> Result<usize> {
        let mut total = 0;
        for node in all_nodes(nodes) {
            if let Some(function) = self.find(node).filter(|_| !sizes.contains_key(&called(node))) {
                ensure!(
                    depth < MAX_NESTING,
                    Model,
                    "the function '{}' calls itself, or calls nest more than {MAX_NESTING} deep",
                    text(&function.name)
                );
                let size = self.expanded_size(&function.node, depth + 1, sizes)?;
                sizes.insert(called(node), size);
            }
            total += 1 + sizes.get(&called(node)).unwrap_or(&0);
            ensure!(total <= MAX_NODES, Model, "the model expands to more than {MAX_NODES} nodes");
        }
        Ok(total)
    }
}

pub(crate) fn call<'b>(n: &Node<'_, 'b>, function: &FunctionProto) -> Result<Vec<Val<'b>>> {
    ensure!(
        n.inputs.len() <= function.input.len(),
        Model,
        "the function takes {} inputs, found {}",
        function.input.len(),
        n.inputs.len()
    );
    let defaults =
        function.attribute_proto.iter().map(|attribute| (text(&attribute.name), attribute));
    let frame = Frame {
        opset: standard_opset(&function.opset_import).unwrap_or(n.opset),
        path: format!("{}{}/", n.scope.frame.path, n.proto.label()),
        attributes: defaults.chain(n.attributes()).collect(),
    };
    let mut scope = Scope { frame: &frame, ..n.scope.nested()? };
    for (position, name) in function.input.iter().enumerate() {
        scope.names.insert(name, n.optional(position).map_or(Named::Absent, Named::Value));
    }
    // An output that the caller leaves out may need an input that it left out too.
    let wanted = || {
        function
            .output
            .iter()
            .enumerate()
            .map(|(position, name)| n.wants_output(position).then_some(name.as_str()))
    };
    scope.lower(&function.node, &wanted().flatten().collect::<Vec<_>>())?;
    wanted()
        .map(|name| name.map_or_else(|| Ok(n.b.dim_value(0.into())), |name| scope.look_up(name)))
        .collect()
}
