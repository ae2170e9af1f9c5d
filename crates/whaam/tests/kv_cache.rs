//! Real decoders whose KV cache is kept in state, against ONNX Runtime's runs of the files as they are.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde::Deserialize;
use whaam_compile::{
    Backend, DecoderInputs, KernelInfo, KernelSet, KernelTime, KvCache, Layout, MemoryBudget,
    Passes, PlanInfo, Schedule, State,
};
use whaam_cpu::CpuBackend;
use whaam_ir::{
    Builder, DType, Dim, Entry, Error, ErrorKind, Graph, Node, Op, Port, Program, Result, Tensor,
    TensorType, TensorView,
};
use whaam_onnx::{Document, ImportSettings};
use whaam_runtime::{Engine, ReferenceBackend, Runtime};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/decoders");
const VOCABULARY: usize = 13;
/// The tokens of all recorded runs together.
const TOKENS: usize = 8;

#[derive(Deserialize)]
struct RecordedRun {
    /// All but the cache, with a row for each sequence. Only the first is not padded.
    inputs: BTreeMap<String, Vec<Vec<i64>>>,
    logits: Vec<f32>,
}

/// The runs of each file, in order.
fn recorded_runs() -> BTreeMap<String, Vec<RecordedRun>> {
    let text = std::fs::read_to_string(Path::new(FOLDER).join("runs.json")).unwrap();
    serde_json::from_str(&text).unwrap()
}

fn import(file: &str) -> Result<Program> {
    let document = Document::open(&Path::new(FOLDER).join(file))?;
    let repaired = whaam_edit::repair(&document, whaam_edit::Repair::default())?;
    let outputs =
        ["present.0.key", "present.0.value", "logits", "present.1.key", "present.1.value"];
    let settings = ImportSettings::new(whaam_train::backpropagate);
    Ok(whaam_onnx::import(&repaired.document, &repaired.table, &outputs, &settings)?.program)
}

fn inputs_of(program: &Program) -> DecoderInputs {
    let starting = |start: &str| {
        let names = program.feeds.iter().map(|port| port.name.clone());
        names.filter(|name| name.starts_with(start)).collect()
    };
    DecoderInputs {
        tokens: "input_ids".into(),
        attention_mask: Some("attention_mask".into()),
        positions: starting("position_ids"),
        past: starting("past"),
    }
}

fn cache_for(inputs: &DecoderInputs, capacity: usize) -> KvCache<'_> {
    KvCache { inputs, batch_size: 1, capacity, gives_only_last_logits: false }
}

struct Decoder {
    engine: Box<dyn Engine>,
    length_slot: usize,
}

impl Decoder {
    fn new(backend: impl Backend, file: &str, capacity: usize, passes: Passes) -> Result<Self> {
        let program = import(file)?;
        let decoder = cache_for(&inputs_of(&program), capacity).keep_in_state(program, &passes)?;
        let engine = Runtime::new(backend, decoder.program, passes, MemoryBudget::default())?;
        Ok(Self { engine: Box::new(engine), length_slot: decoder.length_slot })
    }

    fn on_cpu(file: &str, capacity: usize) -> Result<Self> {
        Self::new(CpuBackend::new(Some(2))?, file, capacity, Passes::default())
    }

    fn with_feeds<R>(
        &self,
        run: &RecordedRun,
        work: impl FnOnce(&[(&str, TensorView<'_>)]) -> Result<R>,
    ) -> Result<R> {
        let tokens = &run.inputs["input_ids"][0];
        work(&[("input_ids", Tensor::new(tokens, &[1, tokens.len()])?.view())])
    }

    /// Adds the tokens of `run`, and compares the logits with the recorded ones.
    fn check(&self, run: &RecordedRun) -> Result<()> {
        let outputs = self.with_feeds(run, |feeds| self.engine.run(0, feeds, None))?;
        let logits: &[f32] = outputs[0].as_slice()?;
        let want = &run.logits[..run.inputs["input_ids"][0].len() * VOCABULARY];
        assert_eq!(logits.len(), want.len());
        let is_close = logits.iter().zip(want).all(|(got, want)| (got - want).abs() < 2e-5);
        assert!(is_close, "{logits:?}\n{want:?}");
        Ok(())
    }

    fn plan(&self, run: &RecordedRun) -> Result<PlanInfo> {
        self.with_feeds(run, |feeds| self.engine.plan(0, feeds))
    }

    fn set_length(&self, length: i64) -> Result<()> {
        self.engine.write_state(vec![(self.length_slot, Tensor::new(&[length], &[])?)])
    }

    /// The length, and then each cache.
    fn state(&self) -> Result<Vec<Tensor>> {
        (self.length_slot..self.length_slot + 5).map(|slot| self.engine.read_state(slot)).collect()
    }
}

#[test]
fn logits_are_those_of_onnx_runtime_at_any_capacity() -> Result<()> {
    for (file, runs) in recorded_runs() {
        let decoders = [
            Decoder::on_cpu(&file, TOKENS)?,
            Decoder::on_cpu(&file, 197)?,
            Decoder::new(ReferenceBackend, &file, 11, Passes::default())?,
        ];
        for decoder in decoders {
            for run in &runs {
                decoder.check(run)?;
            }
        }
    }
    Ok(())
}

/// The CPU, counting the plans that it binds.
struct CountingBackend {
    cpu: CpuBackend,
    plan_count: Arc<AtomicUsize>,
}

impl KernelSet for CountingBackend {
    fn has_kernel(&self, graph: &Graph, node: &Node) -> bool {
        self.cpu.has_kernel(graph, node)
    }
}

impl Backend for CountingBackend {
    type Buffer = Tensor;
    type Plan = <CpuBackend as Backend>::Plan;

    fn zeros(&self, dtype: DType, shape: &[usize], layout: &Layout) -> Result<Tensor> {
        self.cpu.zeros(dtype, shape, layout)
    }

    fn upload(&self, tensor: Tensor, layout: &Layout) -> Result<Tensor> {
        self.cpu.upload(tensor, layout)
    }

    fn download(&self, buffer: &Tensor, layout: &Layout) -> Result<Tensor> {
        self.cpu.download(buffer, layout)
    }

    fn bind(&self, schedule: Schedule, layouts: &[Layout]) -> Result<Self::Plan> {
        self.plan_count.fetch_add(1, Relaxed);
        self.cpu.bind(schedule, layouts)
    }

    fn describe(&self, plan: &Self::Plan) -> PlanInfo {
        self.cpu.describe(plan)
    }

    fn run(
        &self,
        plan: &Self::Plan,
        feeds: &[TensorView<'_>],
        state: State<'_, Tensor>,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<Tensor>> {
        self.cpu.run(plan, feeds, state, timings)
    }
}

#[test]
fn only_a_new_number_of_tokens_binds_a_plan() -> Result<()> {
    for (file, runs) in recorded_runs() {
        let plan_count = Arc::new(AtomicUsize::new(0));
        let backend =
            CountingBackend { cpu: CpuBackend::new(Some(1))?, plan_count: Arc::clone(&plan_count) };
        let decoder = Decoder::new(backend, &file, 20, Passes::default())?;
        let mut new_plans = Vec::new();
        for run in &runs {
            plan_count.store(0, Relaxed);
            decoder.check(run)?;
            new_plans.push(plan_count.load(Relaxed));
        }
        // The runs have 3, 1, 1, 2 and 1 tokens.
        assert_eq!(new_plans, [1, 1, 0, 1, 0], "{file}");
    }
    Ok(())
}

#[test]
fn no_cache_is_copied() -> Result<()> {
    const CAPACITY: usize = 200;
    // Each has two heads of four floats.
    const CACHE_BYTES: usize = CAPACITY * 8 * size_of::<f32>();
    for (file, runs) in recorded_runs() {
        let plan = Decoder::on_cpu(&file, CAPACITY)?.plan(&runs[1])?;
        let uses_cache =
            |kernel: &&KernelInfo| matches!(&*kernel.name, "DynamicUpdate" | "Attention");
        assert_eq!(plan.kernels.iter().filter(uses_cache).count(), 6, "{file}");
        // While they run, the workspace has no room for a copy.
        for kernel in plan.kernels.iter().filter(uses_cache) {
            assert!(kernel.live_bytes < CACHE_BYTES, "{file}: {kernel:?}");
        }
    }
    Ok(())
}

#[test]
fn a_full_cache_refuses_more_and_tokens_can_be_taken_back() -> Result<()> {
    for (file, runs) in recorded_runs() {
        let decoder = Decoder::on_cpu(&file, TOKENS)?;
        for run in &runs {
            decoder.check(run)?;
        }
        let full = decoder.state()?;
        let error = decoder.check(&runs[1]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Input);
        assert!(error.to_string().contains("room for only 8 tokens"), "{error}");
        assert!(decoder.state()? == full);

        // The keys of the later tokens are still there, and must have no effect.
        decoder.set_length(3)?;
        decoder.check(&runs[1])?;
        decoder.set_length(0)?;
        decoder.check(&runs[0])?;
    }
    Ok(())
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() -> Result<()> {
    let assert_says = |error: Option<Error>, words: &str| {
        let message = error.expect("it should fail").to_string();
        assert!(message.contains(words), "{message}");
    };
    let file = "gpt2-default.onnx";
    let runs = &recorded_runs()[file];
    assert_says(Decoder::on_cpu(file, 2)?.check(&runs[0]).err(), "room for only 2 tokens");
    assert_says(Decoder::on_cpu(file, 0).err(), "at least 1");

    let passes = Passes::default();
    let inputs = inputs_of(&import(file)?);
    let misnamed = DecoderInputs { tokens: "ids".into(), ..inputs.clone() };
    let refusal = cache_for(&misnamed, TOKENS).keep_in_state(import(file)?, &passes).err();
    assert_says(refusal, "no input 'ids'");

    let mut without_presents = import(file)?;
    without_presents.entries[0].outputs.remove(0);
    let refusal = cache_for(&inputs, TOKENS).keep_in_state(without_presents, &passes).err();
    assert_says(refusal, "no output is 'past_key_values.0.key' followed by the new tokens");
    Ok(())
}

#[test]
fn attention_that_is_spelt_out_gives_no_weight_to_unused_keys() -> Result<()> {
    let mut unrecognised = Passes::default();
    unrecognised.set("recognize-attention", false)?;
    for (file, runs) in recorded_runs() {
        let decoder = Decoder::new(CpuBackend::new(Some(1))?, &file, 11, unrecognised.clone())?;
        for run in &runs {
            decoder.check(run)?;
        }
    }
    Ok(())
}

/// Exporters also slice tables by the cache's length, join masks, and count the tokens in a mask.
#[test]
fn other_ops_on_growing_axes_ignore_what_is_not_in_use() -> Result<()> {
    let [past, new] = ["past", "new"].map(Dim::symbol);
    let builder = Builder::default();
    let tokens = builder.input(TensorType::new(DType::I64, [2.into(), new]));
    let cache = builder.input(TensorType::new(DType::I64, [2.into(), past]));
    let present = builder.concat(&[cache, tokens], 1);

    let table = builder.iota(10) * 7.0;
    let rows_of_table = table.narrow(0, past.minimum(10.into()), new);
    let joined = builder.concat(&[present + 1.0, cache, tokens * 3.0], 1);
    let places = builder.iota(joined.dim(1));
    let flattened = present.ravel().apply(Op::CumSum(0));
    let outputs = [
        present,
        rows_of_table,
        (joined * places).sum(&[1]),
        (flattened * builder.iota(flattened.dim(0))).sum_to(&[]),
        present.flip(1).narrow(1, 0, new),
        (present + 1.0).gather(1, builder.iota(9)),
    ];
    let graph = builder.finish(&outputs)?;

    let mut feeds = Vec::new();
    for (name, &value) in ["tokens", "past"].into_iter().zip(&graph.inputs) {
        feeds.push(Port { name: name.into(), ty: graph.ty(value).clone(), value });
    }
    let entry = Entry { feeds: vec![0, 1], outputs: graph.outputs.clone(), ..Entry::default() };
    let program = Program { graph, feeds, state: Vec::new(), entries: vec![entry] };
    let passes = Passes::default();
    let inputs = DecoderInputs {
        tokens: "tokens".into(),
        attention_mask: None,
        positions: Vec::new(),
        past: vec!["past".into()],
    };
    let cache = KvCache { batch_size: 2, ..cache_for(&inputs, 8) };
    let caching = cache.keep_in_state(program.clone(), &passes)?.program;
    let caching =
        Runtime::new(CpuBackend::new(Some(1))?, caching, passes, MemoryBudget::default())?;
    let plain = Runtime::new(ReferenceBackend, program, Passes::none(), MemoryBudget::default())?;

    let mut past = Tensor::zeros(DType::I64, &[2, 0])?;
    for count in [2, 1, 3, 1] {
        let ids: Vec<_> = (0..2 * count as i64).map(|id| id * id + past.count() as i64).collect();
        let tokens = Tensor::new(&ids, &[2, count])?;
        let mut want = plain.run(0, &[("tokens", tokens.view()), ("past", past.view())], None)?;
        past = want.remove(0);
        assert_eq!(caching.run(0, &[("tokens", tokens.view())], None)?, want);
    }
    Ok(())
}
