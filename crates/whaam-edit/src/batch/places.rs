//! Follows the examples of a batch through an imported graph, to see which axis of each value holds
//! them, and whether any op combines one example with another.
//!
//! Shapes are compared as numbers. An open batch counts as a large prime, so that no other length
//! can be mistaken for it.

use whaam_ir::{Bindings, Composite, Dim, Graph, Node, Op, Program, Result, ValueId, bail, error};

const PRIME_BATCH: usize = 10_007;
/// What any other open length counts as.
const OPEN_LENGTH: i64 = 256;

/// Where a value has the examples. An axis may hold more than them, as `[time * batch, width]` does.
#[derive(Clone, Copy, PartialEq)]
struct Place {
    axis: usize,
    /// How often the axis runs through the batch. It is `time` in the example.
    rounds: u128,
}

impl Place {
    fn on(axis: usize) -> Self {
        Self { axis, rounds: 1 }
    }

    fn moved_to(self, axis: usize) -> Self {
        Self { axis, ..self }
    }
}

/// The place of each value that depends on the examples.
pub(super) struct Places<'g> {
    graph: &'g Graph,
    /// The symbol for the number of examples, if that is open.
    symbol: Option<Dim>,
    count: usize,
    places: Vec<Option<Place>>,
}

impl<'g> Places<'g> {
    /// For a program whose `inputs` take exactly `size` examples. Other axes may be as long, so this
    /// can go astray, and then goes on with the first axis.
    pub fn guess(program: &'g Program, inputs: &[String], size: usize) -> Result<Self> {
        let mut traced = Self::at_inputs(program, inputs, size);
        for node in program.graph.nodes() {
            if traced.reads_examples(node) {
                let place = traced.through(node)?.unwrap_or(Place::on(0));
                traced.set_outputs(node, place);
            }
        }
        Ok(traced)
    }

    /// For a program whose `inputs` take any number of examples. It fails at a node that mixes them.
    pub fn prove(program: &'g Program, inputs: &[String]) -> Result<Self> {
        let mut traced = Self::at_inputs(program, inputs, PRIME_BATCH);
        let is_needed = program.graph.needed(&program.entries[0].outputs);
        for node in program.graph.nodes() {
            if !node.outputs.iter().any(|output| is_needed[output.index()]) {
                continue;
            }
            if traced.uses_count(node)? {
                bail!(Unsupported, "{} depends on the size of the batch", describe(node));
            }
            if traced.reads_examples(node) {
                let mixes = || error!(Unsupported, "{} may mix the examples", describe(node));
                let place = traced.through(node)?.ok_or_else(mixes)?;
                if traced.batch_axes(node.outputs[0])? != [place.axis] {
                    return Err(mixes());
                }
                traced.set_outputs(node, place);
            }
        }
        Ok(traced)
    }

    fn at_inputs(program: &'g Program, inputs: &[String], count: usize) -> Self {
        let mut places = vec![None; program.graph.value_count()];
        let mut symbol = None;
        for port in program.feeds.iter().filter(|port| inputs.contains(&port.name)) {
            places[port.value.index()] = Some(Place::on(0));
            symbol = port.ty.shape.first().copied().filter(|dim| dim.is_symbol());
        }
        Self { graph: &program.graph, symbol, count, places }
    }

    /// The axis of `value` that holds the examples.
    pub fn axis(&self, value: ValueId) -> Option<usize> {
        self.place(value).map(|place| place.axis)
    }

    /// The shape of `value` for `count` examples.
    pub fn shape_for(&self, value: ValueId, count: usize) -> Result<Vec<u128>> {
        let mut bindings = Bindings::assuming(OPEN_LENGTH);
        if let Some(symbol) = self.symbol {
            bindings.bind(symbol, count as i64);
        }
        let mut shape = Vec::new();
        for &dim in &self.graph.ty(value).shape {
            shape.push(bindings.eval(dim)?.size().unwrap_or(0) as u128);
        }
        Ok(shape)
    }

    fn shape(&self, value: ValueId) -> Result<Vec<u128>> {
        self.shape_for(value, self.count)
    }

    fn place(&self, value: ValueId) -> Option<Place> {
        self.places[value.index()]
    }

    fn rank(&self, value: ValueId) -> usize {
        self.graph.ty(value).rank()
    }

    fn reads_examples(&self, node: &Node) -> bool {
        !node.outputs.is_empty() && node.inputs.iter().any(|&input| self.place(input).is_some())
    }

    fn set_outputs(&mut self, node: &Node, place: Place) {
        for &output in &node.outputs {
            if place.axis < self.rank(output) {
                self.places[output.index()] = Some(place);
            }
        }
    }

    /// The axes of `value` that grow with the batch.
    fn batch_axes(&self, value: ValueId) -> Result<Vec<usize>> {
        let one = self.shape_for(value, 1)?;
        let many = self.shape(value)?;
        Ok((0..many.len()).filter(|&axis| one[axis] != many[axis]).collect())
    }

    /// Whether the values that `node` computes, and not only its shapes, follow the number of examples.
    fn uses_count(&self, node: &Node) -> Result<bool> {
        let Some(symbol) = self.symbol else { return Ok(false) };
        if matches!(
            node.op,
            Op::Reshape(_) | Op::Broadcast(_) | Op::ConvInputGrad { .. } | Op::Fold { .. }
        ) {
            return Ok(false);
        }
        let stated = match &node.op {
            Op::Dims { values, .. } => values.clone(),
            Op::Iota(len) | Op::CheckIndex { len, .. } => vec![*len],
            Op::Slice(span) | Op::UpdateSlice(span, _) => vec![span.start, span.len],
            _ => Vec::new(),
        };
        if Dim::symbols_in(stated).contains(&symbol) {
            return Ok(true);
        }

        // A constant that was repeated for each example must not be summed over them.
        for &input in node.inputs.iter().filter(|&&input| self.place(input).is_none()) {
            let is_repeated = !self.batch_axes(input)?.is_empty();
            let is_summed =
                matches!(node.op, Op::CumSum(_)) || self.batch_axes(node.outputs[0])?.is_empty();
            if is_repeated && is_summed {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The place of the results of `node`, unless it mixes examples or has no rule.
    fn through(&self, node: &Node) -> Result<Option<Place>> {
        let input = node.inputs[0];
        let output = node.outputs[0];
        // For the ops that work along some axes, and treat the others alike.
        let apart_from = |axes: &[usize]| {
            self.common_place(&node.inputs).filter(|place| !axes.contains(&place.axis))
        };
        let last_axis = self.rank(output).saturating_sub(1);

        Ok(match &node.op {
            Op::Unary(_)
            | Op::Binary(_)
            | Op::Cast(_)
            | Op::BitCast(_)
            | Op::Select
            | Op::StopGradient
            | Op::CheckIndex { .. }
            | Op::Composite(Composite::Activation(_)) => apart_from(&[]),
            Op::Assert { .. } => self.place(input),

            Op::Reshape(_) => match self.place(input) {
                Some(place) => self.reshaped(place, &self.shape(input)?, &self.shape(output)?),
                None => None,
            },
            Op::Permute(axes) => self.place(input).and_then(|place| {
                Some(place.moved_to(axes.iter().position(|&axis| axis == place.axis)?))
            }),
            Op::Broadcast(shape) => self
                .place(input)
                .map(|place| place.moved_to(place.axis + shape.len() - self.rank(input))),

            Op::Slice(span) | Op::UpdateSlice(span, _) => apart_from(&[span.axis]),
            Op::Concat(axis) | Op::ArgMax(axis) | Op::CumSum(axis) | Op::TopK { axis, .. } => {
                apart_from(&[*axis])
            }
            Op::Reduce(_, axes) => apart_from(axes),
            Op::Composite(
                Composite::Softmax
                | Composite::GuardedSoftmax
                | Composite::LogSoftmax
                | Composite::LayerNorm { .. }
                | Composite::QuantizedMatMul(_),
            ) => apart_from(&[last_axis]),

            Op::Gather(axis) => self.gathered(*axis, input, node.inputs[1]),
            Op::MatMul(_) => self.multiplied(node),
            Op::Conv { .. } | Op::ConvInputGrad { .. } if self.place(node.inputs[1]).is_some() => {
                None
            }
            Op::Conv { .. }
            | Op::ConvInputGrad { .. }
            | Op::Unfold { .. }
            | Op::Fold { .. }
            | Op::Composite(
                Composite::MaxPool(_) | Composite::Attention(_) | Composite::Rotary(_),
            ) => apart_from(&[]).filter(|place| place.axis == 0),
            Op::Composite(Composite::Lstm | Composite::Gru) => {
                self.place(input).filter(|place| place.axis == 1)
            }
            _ => None,
        })
    }

    /// The place that all those of `values` have which depend on the examples.
    fn common_place(&self, values: &[ValueId]) -> Option<Place> {
        let mut places = values.iter().filter_map(|&value| self.place(value));
        let first = places.next()?;
        places.all(|place| place == first).then_some(first)
    }

    /// A reshape keeps the number of times that the elements run through the batch.
    fn reshaped(&self, place: Place, before: &[u128], after: &[u128]) -> Option<Place> {
        let count = self.count as u128;
        let product = |lengths: &[u128]| lengths.iter().copied().fold(1, u128::saturating_mul);
        let rounds = product(&before[..place.axis]).saturating_mul(place.rounds);

        let mut candidates = Vec::new();
        for axis in 0..after.len() {
            let outside = product(&after[..axis]);
            let holds_batch = product(&after[..=axis]).is_multiple_of(rounds.saturating_mul(count));
            if outside > 0 && rounds.is_multiple_of(outside) && holds_batch {
                candidates.push(Place { axis, rounds: rounds / outside });
            }
        }
        // A batch of one fits in several places. It most likely has an axis of its own. If not, it
        // starts an axis, as in `[batch * heads]`, but not the last, which holds features.
        let has_own_axis = |place: &&Place| place.rounds == 1 && after[place.axis] == count;
        let starts_axis = |place: &&Place| place.rounds == 1 && place.axis + 1 < after.len();
        let likeliest =
            candidates.iter().find(has_own_axis).or(candidates.iter().find(starts_axis));
        likeliest.or(candidates.first()).copied()
    }

    fn gathered(&self, axis: usize, table: ValueId, indices: ValueId) -> Option<Place> {
        match (self.place(table), self.place(indices)) {
            (None, Some(place)) => Some(place.moved_to(axis + place.axis)),
            (Some(place), None) if place.axis < axis => Some(place),
            (Some(place), None) if place.axis > axis => {
                Some(place.moved_to(place.axis + self.rank(indices) - 1))
            }
            _ => None,
        }
    }

    fn multiplied(&self, node: &Node) -> Option<Place> {
        let left = node.inputs[0];
        let right = node.inputs[1];
        let columns = self.rank(left) - 1;
        let is_summed =
            self.axis(left) == Some(columns) || self.axis(right) == Some(self.rank(right) - 2);
        if is_summed {
            return None;
        }
        // The right operand may be one matrix for a whole stack.
        let added_axes = self.rank(left) - self.rank(right);
        let of_right = self.place(right).map(|place| place.moved_to(place.axis + added_axes));
        let of_addend = node.inputs.get(2).and_then(|&addend| self.place(addend));
        let mut places = [self.place(left), of_right, of_addend].into_iter().flatten();
        let first = places.next()?;
        places.all(|place| place == first).then_some(first)
    }
}

fn describe(node: &Node) -> String {
    match &node.origin.source {
        Some(source) => source.to_string(),
        None => format!("a {}", node.op.name()),
    }
}
