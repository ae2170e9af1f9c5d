//! Functions that a model defines. Each call is inlined: the body is lowered in its place.

use std::collections::HashMap;

use whaam_ir::{Dim, Result, Val, ensure};

use crate::import::node::Node;
use crate::import::scope::{MAX_NESTING, Named, Scope};
use crate::import::walk::MAX_NODES;
use crate::proto::{
    AttributeProto, FunctionProto, ModelProto, NodeProto, all_nodes, domain, standard_opset, text,
};

/// The model or one call of a function, as the nodes in it see it.
pub(crate) struct Frame<'g> {
    /// The version of the standard domain. A function may have another than the model.
    pub opset: i64,
    /// The names of the calls around, each followed by a slash.
    pub path: String,
    /// The attributes of the call, which the attributes of the nodes may refer to.
    pub attributes: HashMap<&'g str, &'g AttributeProto>,
}

/// What tells one function from another.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FunctionId<'g> {
    domain: &'g str,
    name: &'g str,
    overload: &'g str,
}

impl<'g> FunctionId<'g> {
    fn of(function: &'g FunctionProto) -> Self {
        let overload = text(&function.overload);
        Self { domain: domain(&function.domain), name: text(&function.name), overload }
    }

    fn called_by(node: &'g NodeProto) -> Self {
        let overload = text(&node.overload);
        Self { domain: domain(&node.domain), name: text(&node.op_type), overload }
    }
}

/// The functions of a model.
pub(crate) struct Functions<'g> {
    by_id: HashMap<FunctionId<'g>, &'g FunctionProto>,
}

impl<'g> Functions<'g> {
    /// Fails at once for a model whose calls would expand to too many nodes, or never end.
    pub fn of(model: &'g ModelProto) -> Result<Self> {
        let mut by_id = HashMap::new();
        for function in &model.functions {
            by_id.insert(FunctionId::of(function), function);
        }
        let functions = Self { by_id };
        functions.inlined_size(&model.graph.node, 0, &mut HashMap::new())?;
        Ok(functions)
    }

    /// The function that `node` calls, if the model defines one.
    pub fn find(&self, node: &'g NodeProto) -> Option<&'g FunctionProto> {
        self.by_id.get(&FunctionId::called_by(node)).copied()
    }

    /// How many nodes `nodes` become when all calls are inlined. `depth` counts the calls around
    /// them, and `sizes` remembers the result for each function's body.
    fn inlined_size(
        &self,
        nodes: &'g [NodeProto],
        depth: usize,
        sizes: &mut HashMap<FunctionId<'g>, usize>,
    ) -> Result<usize> {
        let mut total = 0;
        for node in all_nodes(nodes) {
            let id = FunctionId::called_by(node);
            if let Some(function) = self.by_id.get(&id)
                && !sizes.contains_key(&id)
            {
                ensure!(
                    depth < MAX_NESTING,
                    Model,
                    "the function '{}' calls itself, or calls nest more than {MAX_NESTING} deep",
                    id.name
                );
                let size = self.inlined_size(&function.node, depth + 1, sizes)?;
                sizes.insert(id, size);
            }
            total += 1 + sizes.get(&id).unwrap_or(&0);
            ensure!(total <= MAX_NODES, Model, "the model expands to more than {MAX_NODES} nodes");
        }
        Ok(total)
    }
}

/// Lowers the body of `function` in place of the node `n`, and returns its outputs.
pub(crate) fn call<'b>(n: &Node<'_, 'b>, function: &FunctionProto) -> Result<Vec<Val<'b>>> {
    let expected = function.input.len();
    let found = n.inputs.len();
    ensure!(found <= expected, Model, "the function takes {expected} inputs, found {found}");

    // The call's attributes replace the function's defaults.
    let mut attributes = HashMap::new();
    for default in &function.attribute_proto {
        attributes.insert(text(&default.name), default);
    }
    attributes.extend(n.attributes());
    let frame = Frame {
        opset: standard_opset(&function.opset_import).unwrap_or(n.opset),
        path: format!("{}{}/", n.scope.frame.path, n.proto.label()),
        attributes,
    };
    let mut scope = Scope { frame: &frame, ..n.scope.nested()? };
    for (position, name) in function.input.iter().enumerate() {
        scope.names.insert(name, n.optional(position).map_or(Named::Absent, Named::Value));
    }

    // An output that the caller leaves out is not lowered: it may need an input that was left out.
    let mut wanted = Vec::new();
    for (position, name) in function.output.iter().enumerate() {
        if n.wants_output(position) {
            wanted.push(name.as_str());
        }
    }
    scope.lower(&function.node, &wanted)?;

    let mut outputs = Vec::new();
    for (position, name) in function.output.iter().enumerate() {
        if n.wants_output(position) {
            outputs.push(scope.look_up(name)?);
        } else {
            // Nothing reads this. It only keeps the later outputs in their positions.
            outputs.push(n.b.dim_value(Dim::ZERO));
        }
    }
    Ok(outputs)
}
