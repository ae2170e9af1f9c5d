//! `whaam profile`: each kernel's time, as a table, as JSON, or as a trace that Perfetto opens.

use std::cmp::Reverse;
use std::io::{self, Write};

use indicatif::HumanBytes;
use serde_json::{Value, json};
use whaam::{Kernel, Model, Plan, Result};
use whaam_onnx::write_atomically;

use crate::arguments::Profile;
use crate::commands::{Format, check_output};
use crate::output;

/// How many of a kernel's nodes the table names.
const SHOWN_NODES: usize = 3;

pub(super) fn profile(arguments: &Profile, format: Format) -> Result<()> {
    if let Some(path) = &arguments.trace {
        check_output(path, &arguments.model, None)?;
    }
    let options = arguments.job_options().on_event(output::show_event);
    let plan = whaam::profile(Model::load(&arguments.model)?, &options)?;
    if let Some(path) = &arguments.trace {
        write_atomically(path, |file| write!(file, "{}", trace(&plan)))?;
    }
    match format {
        Format::Text => {
            output::stream_result(|out| write_table(out, &plan).map_err(output::cannot_write))
        }
        Format::Json => output::print(json!({
            "state_bytes": plan.state_bytes,
            "workspace_bytes": plan.workspace_bytes,
            "kernels": plan.kernels.iter().map(kernel_json).collect::<Value>(),
        })),
    }
}

fn seconds(kernel: &Kernel) -> f64 {
    kernel.time.unwrap_or_default().as_secs_f64()
}

fn kernel_json(kernel: &Kernel) -> Value {
    json!({
        "name": kernel.name,
        "nodes": kernel.nodes,
        "phase": kernel.phase,
        "seconds": seconds(kernel),
        "balance": kernel.balance,
        "flops": kernel.flops,
        "bytes": kernel.bytes,
        "live_bytes": kernel.live_bytes,
    })
}

/// The Trace Event Format: a slice ("X") for each kernel, and a counter ("C") of the memory in use.
fn trace(plan: &Plan) -> Value {
    let mut events = Vec::new();
    let mut elapsed_nanoseconds = 0;
    for kernel in &plan.kernels {
        let nanoseconds = (seconds(kernel) * 1e9) as u64;
        // The format counts in microseconds. Each slice is cut a little short, so that rounding
        // never makes two overlap.
        let start = elapsed_nanoseconds as f64 / 1e3;
        let duration = nanoseconds.saturating_sub(2) as f64 / 1e3;
        let name = match kernel.nodes.first() {
            Some(node) => format!("{node}: {}", kernel.name),
            None => kernel.name.clone(),
        };
        events.push(json!({
            "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": duration,
            "name": name, "cat": kernel.phase, "args": kernel_json(kernel),
        }));
        events.push(json!({
            "ph": "C", "pid": 1, "ts": start,
            "name": "workspace", "args": {"bytes": kernel.live_bytes},
        }));
        elapsed_nanoseconds += nanoseconds;
    }
    json!({"traceEvents": events})
}

/// The kernels, slowest first.
fn write_table(out: &mut dyn Write, plan: &Plan) -> io::Result<()> {
    let total_seconds: f64 = plan.kernels.iter().map(seconds).sum();
    writeln!(
        out,
        "{:.3} ms in {} kernels; state {}, workspace {}\n",
        1e3 * total_seconds,
        plan.kernels.len(),
        HumanBytes(plan.state_bytes as u64),
        HumanBytes(plan.workspace_bytes as u64),
    )?;
    writeln!(
        out,
        "{:>9} {:>6} {:>7} {:>14} {:>11}  {:9}  kernel (nodes)",
        "ms", "share", "balance", "rate", "in use", "phase"
    )?;

    let mut kernels: Vec<_> = plan.kernels.iter().collect();
    kernels.sort_by_key(|kernel| Reverse(kernel.time));
    for kernel in kernels {
        // A kernel may be faster than the clock can tell, and the rate divides by this.
        let time = seconds(kernel).max(1e-9);
        writeln!(
            out,
            "{:9.3} {:5.1}% {:>7} {:>14} {:>11}  {:9}  {} ({})",
            1e3 * time,
            100.0 * time / total_seconds,
            balance(kernel),
            rate(kernel, time),
            HumanBytes(kernel.live_bytes as u64).to_string(),
            kernel.phase,
            kernel.name,
            first_sources(kernel),
        )?;
    }
    Ok(())
}

fn balance(kernel: &Kernel) -> String {
    kernel.balance.map(|share| format!("{:.0}%", 100.0 * share)).unwrap_or_default()
}

/// A matmul is measured by its arithmetic, and any other kernel by the memory that it moves.
fn rate(kernel: &Kernel, seconds: f64) -> String {
    if kernel.flops > 0 {
        format!("{:.1} GFLOP/s", kernel.flops as f64 / seconds / 1e9)
    } else if kernel.bytes > 0 {
        format!("{:.1} GB/s", kernel.bytes as f64 / seconds / 1e9)
    } else {
        String::new()
    }
}

fn first_sources(kernel: &Kernel) -> String {
    if kernel.sources.len() > SHOWN_NODES {
        format!("{}, ...", kernel.sources[..SHOWN_NODES].join(", "))
    } else {
        kernel.sources.join(", ")
    }
}
