//! MoE and QMoE: a feed-forward layer with several experts, of which a router picks a few for each token.
//!
//! Every expert is computed for every token, and those that were not picked are left out of the sum. So
//! all shapes are fixed and the gradient is exact, at the price of the work that routing would save.

use whaam_ir::{Activation, Composite, DType, Dim, Op, Quantized, Result, Val, bail, ensure};

use super::add_optional;
use super::quantized::middle_code;
use crate::import::node::Node;

// Each row: name, first opset, kind of gradient, any traits => the formula for the node `n`.
// `ops/mod.rs` explains the gradients and the traits.
operators! { n:
    "MoE" 1 Exact Wide => float_experts(n)?;
    "QMoE" 1 Exact => quantized_experts(n)?;
}

/// More experts than any model has. Each adds its own nodes.
const MOST_EXPERTS: usize = 1024;

/// One linear layer of all experts. Each tensor has the experts on its first axis, and then the outputs.
struct Projection<'b> {
    weights: Val<'b>,
    quantization: Option<Quantization<'b>>,
    bias: Option<Val<'b>>,
}

struct Quantization<'b> {
    format: Quantized,
    scales: Val<'b>,
}

impl<'b> Projection<'b> {
    fn apply(&self, x: Val<'b>, expert: usize) -> Val<'b> {
        let weights = self.weights.layer(0, expert);
        let y = match self.quantization {
            Some(Quantization { format, scales }) => {
                let scales = scales.layer(0, expert);
                let zero_points = x.builder.full(&scales.ty(), middle_code(format.bits));
                x.builder.op(Composite::QuantizedMatMul(format), &[x, weights, scales, zero_points])
            }
            None => x.matmul(weights.transpose()),
        };
        add_optional(y, self.bias.map(|bias| bias.layer(0, expert)))
    }
}

fn float_experts<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    let projection = |position: usize| -> Result<Projection<'b>> {
        let weights = n.input_with_rank(position, 3)?;
        Ok(Projection { weights, quantization: None, bias: n.optional(position + 1) })
    };
    mixture(n, &projection(2)?, &projection(4)?)
}

fn quantized_experts<'b>(n: &Node<'_, 'b>) -> Result<Val<'b>> {
    // It allows less precise arithmetic, and does not ask for it.
    n.ignore(&["accuracy_level"]);
    n.choice("quant_type", &["int"])?;
    n.expect_default("weights_prepacked", 0)?;
    let bits = n.int("expert_weight_bits", 4)?;
    ensure!(matches!(bits, 2 | 4 | 8), Unsupported, "codes of {bits} bits are not supported");
    // Files for CUDA have float16, and their codes in an order of its own that no attribute shows.
    let is_half = n.input(0)?.dtype().is_half() || n.scope.context.settings.widens;
    ensure!(
        !is_half,
        Unsupported,
        "its half-precision experts may be packed for CUDA; build the model for the CPU"
    );
    let block_size = n.count("block_size", None)?;
    let format = Quantized::in_blocks(bits as u32, block_size as usize);

    let projection = |position: usize| -> Result<Projection<'b>> {
        let weights = n.input_with_rank(position, 3)?;
        let scales = n.input_with_rank(position + 1, 3)?;
        let quantization = Some(Quantization { format, scales });
        Ok(Projection { weights, quantization, bias: n.optional(position + 2) })
    };
    mixture(n, &projection(2)?, &projection(5)?)
}

fn mixture<'b>(n: &Node<'_, 'b>, up: &Projection<'b>, down: &Projection<'b>) -> Result<Val<'b>> {
    let x = n.input_with_min_rank(0, 2)?;
    let count = n.fixed(up.weights.dim(0), "the number of experts")?;
    ensure!(count <= MOST_EXPERTS, Unsupported, "{count} experts are more than {MOST_EXPERTS}");
    let scores = n.input_with_rank(1, 2)?.reshape(&x.shape_with(x.last_axis(), count));
    let routing = Routing::new(n, scores)?;

    let mut sum = x.zeros_like();
    for expert in 0..count {
        let y = down.apply(activate(n, up.apply(x, expert))?, expert);
        let column = |matrix: Val<'b>| matrix.narrow(x.last_axis(), expert, 1);
        // A product with zero would let an overflow in an expert that was not picked through.
        sum = sum + column(routing.is_picked).select(y * column(routing.shares), 0.0);
    }
    Ok(sum)
}

/// For each token and expert, whether the router picks it, and what share it then has.
struct Routing<'b> {
    is_picked: Val<'b>,
    shares: Val<'b>,
}

impl<'b> Routing<'b> {
    fn new(n: &Node<'_, 'b>, scores: Val<'b>) -> Result<Self> {
        n.expect_default("use_sparse_mixer", 0)?;
        let axis = scores.last_axis();
        let count = Dim::from(n.count("k", Some(1))?);
        let picked = scores.apply(Op::TopK { axis, count, largest: true });
        let matches = picked.unsqueeze(axis).equal(n.b.iota(scores.last_dim()).unsqueeze(1));
        let is_picked =
            matches.cast(DType::F32).sum(&[axis + 1]).reshape(&scores.shape()).greater(0.0);

        let mut counted = scores;
        if n.flag("normalize_routing_weights", false)? {
            counted = is_picked.select(scores, f64::NEG_INFINITY);
        }
        Ok(Self { is_picked, shares: counted.apply(Composite::Softmax) })
    }
}

/// SwiGLU, on a projection that has each gate beside the value that it scales.
fn activate<'b>(n: &Node<'_, 'b>, hidden: Val<'b>) -> Result<Val<'b>> {
    let kind = n.string("activation_type")?.unwrap_or("relu".into());
    let fusion = n.int("swiglu_fusion", 0)?;
    if kind != "swiglu" || fusion != 1 {
        bail!(
            Unsupported,
            "only swiglu with a swiglu_fusion of 1 is supported, found {kind} with {fusion}"
        );
    }
    let axis = hidden.last_axis();
    let pairs = hidden.regroup(axis, 1, &[hidden.last_dim().floor_div(2.into()), 2.into()]);
    let mut gate = pairs.layer(axis + 1, 0);
    let mut value = pairs.layer(axis + 1, 1);
    if let Some(limit) = n.optional_float("swiglu_limit")?.map(f64::from) {
        gate = gate.min(limit);
        value = value.min(limit).max(-limit);
    }
    let openness = (gate * n.float("activation_alpha", 1.0)?).apply(Activation::Sigmoid);
    Ok(gate * openness * (value + n.float("activation_beta", 0.0)?))
}
