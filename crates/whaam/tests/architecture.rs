//! Keeps the worked example of `docs/architecture.md` true.
//!
//! The test takes `architecture.onnx` through the compiler's stages one by one, as a trainer does,
//! and prints it after each. The page has one fenced block for each stage, which is tagged with the
//! stage's name. `INSTA_UPDATE=always` rewrites those blocks.

use std::path::Path;

use whaam::{MSE, Model, Plan, Repair, Result, SGD, Tensor, Trainer};
use whaam_compile::{KernelInfo, MemoryBudget, MemoryStrategy, Passes, Schedule};
use whaam_cpu::CpuBackend;
use whaam_ir::Program;
use whaam_onnx::proto::text;
use whaam_onnx::{Document, ImportSettings};
use whaam_runtime::{Engine, Runtime};
use whaam_train::{EntryPoint, Loss, LossKind, Optimizer, Rule, StepSettings, TrainableWeight};

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/architecture.onnx");
const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/architecture.md");
const BATCH_SIZE: usize = 32;
const STEP: usize = EntryPoint::Step as usize;

#[test]
fn the_worked_example_is_current() -> Result<()> {
    let stored = std::fs::read_to_string(PAGE).unwrap();
    let mut page = stored.clone();

    let document = Document::open(Path::new(MODEL))?;
    replace_block(&mut page, "file", &file_text(&document));

    let imported = import(&document)?;
    let model = imported.graph.sliced(&imported.entries[0].outputs);
    replace_block(&mut page, "imported", &model.to_string());

    let passes = Passes::default();
    let prepared = passes.prepare(imported)?;
    replace_block(&mut page, "prepared", &prepared.graph.to_string());

    let program = training_program(prepared)?;
    let step = Schedule::for_entry(&program, STEP)?;
    replace_block(&mut page, "step", &step.graph.to_string());

    let backend = CpuBackend::new(Some(1))?;
    let schedule = step.compiled(&passes, &backend, &MemoryStrategy::default())?;
    replace_block(&mut page, "schedule", &schedule.graph.to_string());

    let x = Tensor::new(&[0.0_f32; BATCH_SIZE * 16], &[BATCH_SIZE, 16])?;
    let labels = Tensor::new(&[0.0_f32; BATCH_SIZE * 4], &[BATCH_SIZE, 4])?;
    let batch = [("x", x.view()), ("labels", labels.view())];
    let plan = Trainer::new(&Model::load(MODEL)?, MSE::new("y"), SGD::new())?.plan(&batch)?;
    replace_block(&mut page, "plan", &plan_text(&plan));

    // The stages above are those of a real trainer only if they end in the same kernels.
    let kernels = kernels_by_hand(backend, program)?;
    assert_eq!(
        Vec::from_iter(kernels.iter().map(|kernel| &kernel.name)),
        Vec::from_iter(plan.kernels.iter().map(|kernel| &kernel.name))
    );

    if std::env::var("INSTA_UPDATE").is_ok_and(|mode| mode == "always") {
        std::fs::write(PAGE, &page).unwrap();
    } else {
        assert!(stored == page, "run this test with INSTA_UPDATE=always, and reread the prose");
    }
    Ok(())
}

fn import(document: &Document) -> Result<Program> {
    let repaired = whaam_edit::repair(document, Repair::default())?;
    let settings =
        ImportSettings { trains: true, ..ImportSettings::new(whaam_train::backpropagate) };
    // A training program gives the model's outputs, and then the tensor that the loss is taken on.
    let outputs = ["y", "y"];
    Ok(whaam_onnx::import(&repaired.document, &repaired.table, &outputs, &settings)?.program)
}

/// Trains all weights of `model` with plain SGD on the mean squared error.
fn training_program(model: Program) -> Result<Program> {
    let settings = StepSettings {
        loss: Loss { output: "y".into(), labels: "labels".into(), kind: LossKind::Mse },
        model_inputs: model.feeds.len(),
        replaced_inputs: Vec::new(),
        has_teacher: false,
        groups: vec![Optimizer::new(Rule::Sgd)],
        trainable: (0..model.state.len()).map(|slot| TrainableWeight { slot, group: 0 }).collect(),
        accumulates: false,
        clip_norm: None,
    };
    Ok(whaam_train::training_step(model, &settings)?.program)
}

/// The kernels of the step of `program`, bound without a trainer.
fn kernels_by_hand(backend: CpuBackend, program: Program) -> Result<Vec<KernelInfo>> {
    let ports = program.feeds.clone();
    let mut zeros = Vec::new();
    for port in &ports {
        let shape =
            Vec::from_iter(port.ty.shape.iter().map(|dim| dim.size().unwrap_or(BATCH_SIZE)));
        zeros.push(whaam_ir::Tensor::zeros(port.ty.dtype, &shape)?);
    }
    let feeds = ports.iter().zip(&zeros).map(|(port, tensor)| (port.name.as_str(), tensor.view()));

    let runtime = Runtime::new(backend, program, Passes::default(), MemoryBudget::default())?;
    Ok(runtime.plan(STEP, &Vec::from_iter(feeds))?.kernels)
}

/// The file's inputs, initializers and nodes, one to a line.
fn file_text(document: &Document) -> String {
    let mut lines = String::new();
    for input in document.inputs() {
        lines += &format!("input {}: {}\n", input.name, input.ty().unwrap());
    }
    for (name, tensor) in document.stored() {
        lines += &format!("initializer {name}: {}\n", tensor.ty());
    }
    for node in &document.graph().node {
        let call = format!("{}({})", text(&node.op_type), node.input.join(", "));
        lines += &format!("[{}] {} = {call}\n", text(&node.name), node.output.join(", "));
    }
    for output in document.outputs() {
        lines += &format!("output {}\n", output.name);
    }
    lines
}

/// Each kernel's phase and name, and the user's nodes that it computes a part of.
fn plan_text(plan: &Plan) -> String {
    let name_width = plan.kernels.iter().map(|kernel| kernel.name.len()).max().unwrap_or(0);
    let mut lines = String::new();
    for kernel in &plan.kernels {
        let sources = kernel.sources.join(", ");
        lines += &format!("{:8}  {:name_width$}  {sources}\n", kernel.phase, kernel.name);
    }
    lines
}

/// Puts `content` into the page's block for `stage`.
fn replace_block(page: &mut String, stage: &str, content: &str) {
    let opening = format!("```text {stage}\n");
    let Some(position) = page.find(&opening) else { panic!("the page has no block '{stage}'") };
    let start = position + opening.len();
    let len = page[start..].find("```").expect("the block is closed");
    page.replace_range(start..start + len, content);
}
