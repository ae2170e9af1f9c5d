//! `whaam profile`.

use std::io::{self, Write};
use std::time::Duration;

use indicatif::HumanBytes;
use serde_json::{Value, json};
use whaam::internal::ir::{Bindings, Dim, Tensor, TensorType};
use whaam::internal::{Filler, write_atomically};
use whaam::{AdamW, CrossEntropy, DType, Kernel, Loss, MSE, Model, Plan, Result, Session, Trainer};

use crate::arguments::Profile;
use crate::output;
use crate::task::judged_output;

/// Each kernel's time is its median over this many runs, after one to warm up.
const RUNS: usize = 5;
const SHOWN_NODES: usize = 3;

/// Floats are noise. Integers are 1, which is a valid id, class and mask alike.
fn made_up(ty: &TensorType, bindings: &mut Bindings) -> Result<Tensor> {
    let shape = ty.shape.iter().map(|&dim| bindings.eval(dim)).collect::<Result<Vec<_>>>()?;
    let (zeros, mut rng) =
        (Tensor::zeros(ty.dtype, &ty.with_shape(shape).sizes()?)?, fastrand::Rng::with_seed(0));
    let values = (0..zeros.count()).map(|_| if ty.dtype.is_float() { rng.f64() } else { 1.0 });
    Tensor::from_floats(ty.dtype, zeros.shape(), values)
}

fn median_run(mut run: impl FnMut() -> Result<Plan>) -> Result<Plan> {
    let mut plan = run()?;
    let runs = (0..RUNS).map(|_| run()).collect::<Result<Vec<_>>>()?;
    for (position, kernel) in plan.kernels.iter_mut().enumerate() {
        let mut times: Vec<_> = runs.iter().map(|run| run.kernels[position].info.time).collect();
        times.sort();
        kernel.info.time = times[RUNS / 2];
    }
    Ok(plan)
}

fn measure(arguments: &Profile) -> Result<Plan> {
    let model = Model::load(&arguments.model)?;
    let outputs = match arguments.training {
        true => vec![arguments.output.clone().map_or_else(|| judged_output(&model), Ok)?],
        false => model.output_names(),
    };
    let program = model.import(&outputs)?;
    let batch_size =
        arguments.batch_size.map_or(if arguments.training { 32 } else { 1 }, usize::from);
    let mut bindings = Bindings::assuming(arguments.length.get() as i64);
    let batch_axes =
        program.feeds.iter().filter_map(|port| port.ty.shape.first()).filter(|dim| dim.is_symbol());
    batch_axes.for_each(|&dim| bindings.bind(dim, batch_size as i64));
    let filler = Filler::new(&program.feeds, &[])?;
    let mut inputs: Vec<_> = program
        .feeds
        .iter()
        .filter(|port| !filler.fills(&port.name))
        .map(|port| (port.name.as_str(), port.ty.clone()))
        .collect();
    let mut loss = Loss::from(MSE::new(&outputs[0]));
    if arguments.training {
        let mut labels = program.graph.ty(program.entries[0].outputs[0]).clone();
        if labels.rank() > 1 && labels.shape.pop_if(|classes| *classes != Dim::ONE).is_some() {
            (loss, labels.dtype) = (CrossEntropy::new(&outputs[0]).into(), DType::I64);
        }
        inputs.push(("labels", labels));
    }
    let given = inputs.iter().map(|(name, ty)| Ok(((*name).into(), made_up(ty, &mut bindings)?)));
    let given: Vec<(String, Tensor)> = given.collect::<Result<_>>()?;
    let described = Vec::from_iter(given.iter().map(|(name, own)| format!("{name} {}", own.ty())));
    output::note(format_args!("Profiling on made-up {}", described.join(", ")));
    let options = arguments.machine.options().outputs(&outputs);
    if arguments.training {
        let mut trainer = Trainer::with_options(&model, loss, AdamW::new().lr(0.0), &options)?;
        return filler.complete(&given, |feed| median_run(|| trainer.profile(feed)));
    }
    let session = Session::with_options(&model, &options)?;
    filler.complete(&given, |feed| median_run(|| session.profile(feed)))
}

pub(crate) fn profile(arguments: &Profile, json: bool) -> Result<()> {
    arguments
        .trace
        .iter()
        .try_for_each(|path| output::check_destination(path, &[&arguments.model]))?;
    let plan = measure(arguments)?;
    if let Some(path) = &arguments.trace {
        write_atomically(path, |file| write!(file, "{}", trace(&plan)))?;
    }
    if !json {
        return output::write_result(|out| write_table(out, &plan));
    }
    let kernels: Vec<_> = plan.kernels.iter().map(kernel_json).collect();
    output::print(
        json!({"state_bytes": plan.state_bytes, "workspace_bytes": plan.workspace_bytes, "kernels": kernels}),
    )
}

fn seconds(kernel: &Kernel) -> f64 {
    kernel.info.time.as_ref().map_or(0.0, Duration::as_secs_f64)
}

fn phase(kernel: &Kernel) -> String {
    format!("{:?}", kernel.info.phase).to_lowercase()
}

fn kernel_json(kernel: &Kernel) -> Value {
    let (name, nodes, info) = (&kernel.name, &kernel.nodes, &kernel.info);
    json!({"name": name, "nodes": nodes, "phase": phase(kernel), "seconds": seconds(kernel), "flops": info.flops, "bytes": info.bytes, "live_bytes": info.live_bytes})
}

/// The Trace Event Format that Perfetto reads: a slice for each kernel, and a counter of memory.
fn trace(plan: &Plan) -> Value {
    let (mut events, mut now) = (Vec::new(), 0_u64);
    for kernel in &plan.kernels {
        // Whole nanoseconds, so that rounding never makes two slices overlap.
        let nanoseconds = (seconds(kernel) * 1e9) as u64;
        let (start, duration) = (now as f64 / 1e3, nanoseconds.saturating_sub(2) as f64 / 1e3);
        let name = kernel
            .nodes
            .first()
            .map_or_else(|| kernel.name.clone(), |node| format!("{node}: {}", kernel.name));
        events.push(json!({"ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration, "name": name, "cat": phase(kernel), "args": kernel_json(kernel)}));
        events.push(json!({"ph": "C", "pid": 1, "ts": start, "name": "workspace", "args": {"bytes": kernel.info.live_bytes}}));
        now += nanoseconds;
    }
    json!({"traceEvents": events})
}

fn write_table(out: &mut dyn Write, plan: &Plan) -> io::Result<()> {
    let total: f64 = plan.kernels.iter().map(seconds).sum();
    let (state, workspace) =
        (HumanBytes(plan.state_bytes as u64), HumanBytes(plan.workspace_bytes as u64));
    writeln!(
        out,
        "{:.3} ms in {} kernels; state {state}, workspace {workspace}\n",
        1e3 * total,
        plan.kernels.len()
    )?;
    writeln!(
        out,
        "{:>9} {:>6} {:>14} {:>11}  {:9}  kernel (nodes)",
        "ms", "share", "rate", "in use", "phase"
    )?;
    let mut kernels: Vec<_> = plan.kernels.iter().collect();
    kernels.sort_by_key(|kernel| std::cmp::Reverse(kernel.info.time));
    for kernel in kernels {
        let (time, info) = (seconds(kernel).max(1e-9), &kernel.info);
        let rate = match (info.flops, info.bytes) {
            (0, 0) => String::new(),
            (0, bytes) => format!("{:.1} GB/s", bytes as f64 / time / 1e9),
            (flops, _) => format!("{:.1} GFLOP/s", flops as f64 / time / 1e9),
        };
        let mut nodes: Vec<_> =
            info.sources.iter().take(SHOWN_NODES).map(|source| source.name.as_str()).collect();
        nodes.extend((info.sources.len() > SHOWN_NODES).then_some("..."));
        let (share, live) = (100.0 * time / total, HumanBytes(info.live_bytes as u64).to_string());
        writeln!(
            out,
            "{:9.3} {share:5.1}% {rate:>14} {live:>11}  {:9}  {} ({})",
            1e3 * time,
            phase(kernel),
            kernel.name,
            nodes.join(", ")
        )?;
    }
    Ok(())
}
