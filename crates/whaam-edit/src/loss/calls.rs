//! The parts of a custom loss: further calls of models, ops of any opset, and losses.
//! They make a graph to train, which only whaam reads.

use std::collections::HashSet;
use std::sync::Arc;

use whaam_ir::{Result, error};

use whaam_onnx::proto::{FunctionProto, GraphProto, NodeProto, OperatorSetIdProto, text};
use whaam_onnx::{Attribute, Document, INTERNAL_DOMAIN, OPSETS, needed_nodes};

use crate::Editor;
use crate::parameters::batch_norm;

impl Editor {
    /// Adds the loss that `kind` describes, on an output followed by the loss's inputs.
    pub fn loss(&mut self, kind: String, operands: &[&str]) -> String {
        let output = self.unique("added/Loss");
        self.push(NodeProto::of(
            (INTERNAL_DOMAIN, "Loss"),
            operands,
            &[&output],
            vec![("kind", Attribute::Text(kind))],
        ));
        output
    }

    /// Adds `function` and a call of it, and returns the results.
    fn call(
        &mut self,
        mut function: FunctionProto,
        inputs: &[impl AsRef<str>],
        name: &str,
    ) -> Vec<String> {
        let name = self.unique(name);
        let outputs: Vec<_> =
            function.output.iter().map(|output| self.unique(&format!("{name}/{output}"))).collect();
        self.push(NodeProto {
            name: Some(name.clone()),
            ..NodeProto::of((INTERNAL_DOMAIN, &name), inputs, &outputs, Vec::new())
        });
        (function.domain, function.name) = (Some(INTERNAL_DOMAIN.into()), Some(name));
        Arc::make_mut(&mut self.document.model).functions.push(function);
        outputs
    }

    /// Adds an op as the newest opset has it, or the last one that has its attributes.
    pub fn newest_op(
        &mut self,
        op_type: &str,
        inputs: &[&str],
        outputs: usize,
        attributes: Vec<(&str, Attribute)>,
    ) -> Vec<String> {
        let has = |name| attributes.iter().any(|own| own.0 == name);
        let opset = match op_type {
            "Slice" if has("starts") => 9,
            "Squeeze" | "Unsqueeze" | "Split" if has("axes") || has("split") => 12,
            _ if op_type.starts_with("Reduce") && has("axes") => 12,
            _ => *OPSETS.end(),
        };
        let names =
            |stem: &str, count| (0..count).map(|at| format!("{stem}{at}")).collect::<Vec<_>>();
        let (input, output) = (names("input", inputs.len()), names("output", outputs));
        let node = vec![NodeProto::of(
            op_type.rsplit_once('.').unwrap_or(("", op_type)),
            &input,
            &output,
            attributes,
        )];
        let function = FunctionProto {
            input,
            output,
            node,
            opset_import: vec![OperatorSetIdProto::of("", opset)],
            ..Default::default()
        };
        self.call(function, inputs, &format!("loss/{op_type}"))
    }

    /// The inputs of `model` under `prefix`. Those that are new are added, with lengths of their own.
    fn inputs_for(&mut self, model: &Document, prefix: &str) -> Result<Vec<String>> {
        let mut names = Vec::new();
        for mut input in model.input_protos().cloned() {
            let name = format!("{prefix}{}", text(&input.name));
            let shape = input
                .r#type
                .as_option_mut()
                .and_then(|ty| ty.tensor_type.as_option_mut()?.shape.as_option_mut());
            let named = shape
                .into_iter()
                .flat_map(|shape| &mut shape.dim)
                .filter_map(|dim| dim.dim_param.as_mut());
            named
                .filter(|own| own.contains(char::is_alphabetic) && *own != "None")
                .for_each(|own| own.insert_str(0, prefix));
            input.name = Some(name.clone());
            if self.document.graph().input.iter().all(|own| own.name != input.name) {
                self.declare_input(input)?;
            }
            names.push(name);
        }
        Ok(names)
    }

    /// Calls `model`, which this document started as, with the same weights. Returns its outputs.
    pub fn call_again(&mut self, model: &Document, prefix: &str) -> Result<Vec<String>> {
        let mut outputs: Vec<_> = model.outputs().into_iter().map(|output| output.name).collect();
        if prefix.is_empty() {
            return Ok(outputs);
        }
        let inputs: HashSet<_> = self.inputs_for(model, prefix)?.into_iter().collect();
        let (shared, scope): (HashSet<_>, _) =
            (model.graph().stored_names().collect(), self.unique(&format!("call {prefix}")));
        let mut rename = |name: &mut String| match format!("{prefix}{name}") {
            input if inputs.contains(&input) => *name = input,
            _ if shared.contains(name.as_str()) => {}
            _ => name.insert_str(0, &scope),
        };
        let nodes =
            needed_nodes(&model.graph().node, &Vec::from_iter(outputs.iter().map(String::as_str)))?;
        let mut copy =
            GraphProto { node: nodes.into_iter().cloned().collect(), ..Default::default() };
        copy.rename(&mut rename);
        outputs.iter_mut().for_each(rename);
        self.document.graph_mut().node.extend(copy.node);
        Ok(outputs)
    }

    /// Calls another model, in its own opset and as it evaluates. Returns its outputs.
    pub fn call_frozen(&mut self, model: &Document, prefix: &str) -> Result<Vec<String>> {
        let (mut operands, scope) = (self.inputs_for(model, prefix)?, self.unique("frozen"));
        let mut input: Vec<_> = model.inputs().into_iter().map(|input| input.name).collect();
        let graph = model.graph();
        let sparse =
            graph.sparse_initializer.iter().map(|own| Ok((&own.values.name, own.decode()?)));
        let dense = graph.initializer.iter().zip(&model.weights).map(|(proto, weight)| {
            Ok((
                &proto.name,
                weight.clone().ok_or_else(|| {
                    error!(Unsupported, "the type of '{}' is not supported", text(&proto.name))
                })?,
            ))
        });
        for stored in dense.chain(sparse).collect::<Result<Vec<_>>>()? {
            operands.push(self.store_new(&format!("{scope}/{}", text(stored.0)), stored.1));
            input.push(text(stored.0).into());
        }
        let output = model.outputs().into_iter().map(|output| output.name).collect();
        let body = FunctionProto {
            input,
            output,
            node: graph.node.clone(),
            opset_import: model.model.opset_import.clone(),
            ..Default::default()
        };
        let mut functions = [&model.model.functions[..], &[body]].concat();
        let own: HashSet<_> =
            functions.iter().map(|own| (own.domain.clone(), own.name.clone())).collect();
        // Its functions may have the names of the trained model's.
        let overload = |name: &Option<String>| Some(format!("{scope}{}", text(name)));
        for function in &mut functions {
            let mut graph =
                GraphProto { node: std::mem::take(&mut function.node), ..Default::default() };
            graph.visit_nodes(|node| {
                batch_norm::freeze(node);
                node.input.truncate(if node.is("Dropout") { 1 } else { usize::MAX });
                if own.contains(&(node.domain.clone(), node.op_type.clone())) {
                    node.overload = overload(&node.overload);
                }
            });
            (function.node, function.overload) = (graph.node, overload(&function.overload));
        }
        let body = FunctionProto { overload: None, ..functions.pop().unwrap_or_default() };
        Arc::make_mut(&mut self.document.model).functions.extend(functions);
        Ok(self.call(body, &operands, &scope))
    }
}
