//! Runs plans: stages the feeds, launches the recorded graphs, and does what the host must do.

use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use whaam_compile::bind::{Storage, View};
use whaam_ir::{Node, Result, Tensor, TensorView};

use crate::Buffer;
use crate::device::{Blas, Event, Extent, Function, Graph, Memory, Pinned, Stream, nccl};
use crate::plan::{Block, Plan, STATUS_BYTES};
use crate::work::{Address, Argument, Work};

/// The memory that all plans of a back end share. It grows to what the largest needs.
pub(crate) struct Workspace {
    stream: Arc<Stream>,
    /// Brings the feeds while the last step's updates still run.
    uploads: Stream,
    /// Runs nothing. Graphs are recorded on it, so that other threads may use `stream` meanwhile.
    recorder: Stream,
    blas: Blas,
    /// The status, the feeds and the arena.
    block: Memory,
    /// Where feeds wait until the last step has finished with its own.
    inbox: Memory,
    outgoing: Pinned,
    incoming: Pinned,
    staged: Event,
    delivered: Event,
}

/// What a plan has on the device.
pub(crate) struct Prepared {
    /// For each step, its kernel if it is a launch.
    functions: Vec<Option<Function>>,
    constants: (Memory, Block),
    sections: Vec<Section>,
    /// The allocations whose addresses the graphs hold, and whether each step has a graph of its own.
    recorded_for: Option<(Vec<u64>, bool)>,
}

/// Steps as one graph, or else one step that cannot be in a graph.
struct Section {
    steps: Range<usize>,
    graph: Option<Graph>,
}

/// Where each of a plan's buffers is.
struct Places(Vec<Extent>);

impl Places {
    fn address(&self, address: Address) -> u64 {
        self.0[address.buffer].start + address.bytes as u64
    }

    /// The memory of a row-major view.
    fn of(&self, view: &View) -> Extent {
        let start = if view.count() == 0 { 0 } else { Address::of(view).bytes };
        self.0[view.buffer].part(start..start + view.bytes())
    }
}

impl Workspace {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let gpu = stream.gpu();
        Ok(Self {
            stream: Arc::clone(stream),
            uploads: Stream::new(gpu)?,
            recorder: Stream::new(gpu)?,
            blas: Blas::new(stream)?,
            block: Memory::new(stream, 0)?,
            inbox: Memory::new(stream, 0)?,
            outgoing: Pinned::new(stream),
            incoming: Pinned::new(stream),
            staged: Event::new(gpu)?,
            delivered: Event::new(gpu)?,
        })
    }

    pub fn run(
        &mut self,
        plan: &Plan,
        feeds: &[TensorView<'_>],
        state: &[Buffer],
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        self.block.reserve(plan.feeds.bytes.saturating_add(plan.arena_bytes))?;
        self.inbox.reserve(plan.feeds.bytes)?;
        self.outgoing.reserve(plan.feeds.bytes)?;
        self.incoming.reserve(plan.results.bytes)?;
        let mut prepared = plan.prepared.lock().unwrap_or_else(PoisonError::into_inner);
        let prepared = match &mut *prepared {
            Some(prepared) => prepared,
            empty => empty.insert(self.prepare(plan)?),
        };
        let places = self.places(plan, state, &prepared.constants);
        let own = [self.block.identity(), self.inbox.identity(), self.incoming.identity()];
        let allocations = state.iter().map(|buffer| buffer.memory.identity()).chain(own);
        let wanted = Some((allocations.collect(), timings.is_some()));
        if prepared.recorded_for != wanted {
            prepared.sections =
                self.record(plan, &prepared.functions, &places, timings.is_some())?;
            prepared.recorded_for = wanted;
        }
        let result = self
            .stage(plan, feeds)
            .and_then(|()| self.execute(plan, &prepared.sections, &places, timings));
        // The next run expects that nothing uses the pinned memory any more.
        result.inspect_err(|_| drop([self.uploads.finish(), self.stream.finish()]))
    }

    fn prepare(&self, plan: &Plan) -> Result<Prepared> {
        let sources = plan.steps.iter().map(|step| match &step.kernel {
            Work::Launch(launch) => Some(launch.source()),
            _ => None,
        });
        let functions = Function::all(self.stream.gpu(), sources)?;
        let constants = Vec::from_iter(plan.buffers.iter().filter_map(|storage| match storage {
            Storage::Constant(tensor) => Some(tensor.bytes()),
            _ => None,
        }));
        let block = Block::new(constants.iter().map(|bytes| bytes.len()));
        let (memory, mut all) = (Memory::new(&self.stream, block.bytes)?, vec![0; block.bytes]);
        block
            .parts
            .iter()
            .zip(constants)
            .for_each(|(part, bytes)| all[part.clone()].copy_from_slice(bytes));
        self.stream.write(memory.whole(), &all)?;
        Ok(Prepared {
            functions,
            constants: (memory, block),
            sections: Vec::new(),
            recorded_for: None,
        })
    }

    fn places(
        &self,
        plan: &Plan,
        state: &[Buffer],
        (memory, constants): &(Memory, Block),
    ) -> Places {
        let (block, arena) = (self.block.whole(), plan.feeds.bytes);
        let mut constants = constants.parts.iter().map(|part| memory.whole().part(part.clone()));
        let others = plan.buffers.iter().filter_map(|storage| match *storage {
            Storage::Constant(_) => constants.next(),
            Storage::Arena { offset, bytes } => {
                Some(block.part(arena + offset..arena + offset + bytes))
            }
            _ => None,
        });
        let feeds = plan.feeds.parts.iter().map(|part| block.part(part.clone()));
        Places(
            feeds.chain(state.iter().map(|buffer| buffer.memory.whole())).chain(others).collect(),
        )
    }

    fn status(&self) -> Extent {
        self.block.whole().part(0..STATUS_BYTES)
    }

    fn record(
        &self,
        plan: &Plan,
        functions: &[Option<Function>],
        places: &Places,
        is_timed: bool,
    ) -> Result<Vec<Section>> {
        let is_recordable = |step: usize| plan.steps[step].kernel.is_recordable();
        let all = Vec::from_iter(0..plan.steps.len());
        let runs =
            all.chunk_by(|&one, &next| !is_timed && is_recordable(one) && is_recordable(next));
        let section = |run: &[usize]| {
            let enqueue = |&step: &usize| {
                self.enqueue(plan, step, functions[step], places)
                    .map_err(|error| plan.steps[step].origin.blame(error))
            };
            let graph = is_recordable(run[0])
                .then(|| self.recorder.record(|| run.iter().try_for_each(enqueue)));
            Ok(Section { steps: run[0]..run[0] + run.len(), graph: graph.transpose()? })
        };
        runs.map(section).collect()
    }

    /// Adds a step to the graph that is being recorded.
    fn enqueue(
        &self,
        plan: &Plan,
        step: usize,
        function: Option<Function>,
        places: &Places,
    ) -> Result<()> {
        let recorder = &self.recorder;
        match (&plan.steps[step].kernel, function) {
            (Work::Receive, _) => {
                let [from, to] = [&self.inbox, &self.block]
                    .map(|memory| memory.whole().part(0..plan.feeds.bytes));
                recorder.copy(from, to)
            }
            (Work::Launch(launch), Some(function)) => {
                let arguments = launch.arguments.iter().map(|&argument| match argument {
                    Argument::Bits(bits) => bits,
                    Argument::Address(address) => places.address(address),
                });
                let mut arguments =
                    Vec::from_iter([self.status().start].into_iter().chain(arguments));
                // SAFETY: the source was generated together with these arguments, and reaches only
                // the views that they describe. A graph is recorded anew once any has moved.
                unsafe { recorder.launch(function, launch.blocks, &mut arguments) }
            }
            // SAFETY: as above, the matrices are views of the plan's buffers.
            (Work::Product(product), _) => unsafe {
                self.blas.multiply(recorder, product, &|address| places.address(address))
            },
            (Work::Deliver, _) => {
                let outputs = plan
                    .outputs
                    .iter()
                    .map(|view| places.of(view))
                    .zip(plan.results.parts.iter().map(|part| part.start));
                for (from, offset) in outputs.chain([(self.status(), 0)]) {
                    // SAFETY: `incoming` is read only between `delivered` and the next launch.
                    unsafe { self.incoming.start_download(recorder, from, offset)? };
                }
                self.delivered.mark_in_graph(recorder)
            }
            _ => unreachable!("the step is recordable"),
        }
    }

    /// The last run has delivered, so it has taken its feeds out of `outgoing` and the inbox.
    fn stage(&mut self, plan: &Plan, feeds: &[TensorView<'_>]) -> Result<()> {
        let outgoing = self.outgoing.bytes_mut();
        outgoing[..STATUS_BYTES].fill(0);
        plan.feeds
            .parts
            .iter()
            .zip(feeds)
            .for_each(|(part, feed)| outgoing[part.clone()].copy_from_slice(feed.bytes()));
        // SAFETY: this run ends only after its graph has read the inbox, or both streams have finished.
        unsafe {
            self.outgoing
                .start_upload(&self.uploads, self.inbox.whole().part(0..plan.feeds.bytes))?
        };
        self.staged.mark(&self.uploads)?;
        self.stream.wait_for(&self.staged)
    }

    fn execute(
        &mut self,
        plan: &Plan,
        sections: &[Section],
        places: &Places,
        timings: Option<&mut Vec<Duration>>,
    ) -> Result<Vec<Tensor>> {
        let marks = (0..=sections.len())
            .filter(|_| timings.is_some())
            .map(|_| Event::new(self.stream.gpu()));
        let marks = marks.collect::<Result<Vec<_>>>()?;
        let mark = |at: usize| marks.get(at).map_or(Ok(()), |event| event.mark(&self.stream));
        mark(0)?;
        for (at, Section { steps, graph }) in sections.iter().enumerate() {
            match (graph, &plan.steps[steps.start].kernel) {
                (Some(graph), _) => graph.launch(&self.stream)?,
                (None, Work::OnHost(node, operands)) => {
                    self.on_host(plan, node, operands, places)?
                }
                (None, Work::Collective(collective, views)) => {
                    let [from, to] = views.each_ref().map(|view| places.of(view));
                    if (collective.is_due)() {
                        nccl::start(&self.stream, collective.transfer, from, to)?
                    } else {
                        self.stream.clear(to)?
                    }
                }
                _ => unreachable!("all other work is recorded"),
            }
            mark(at + 1)?;
        }
        self.delivered.wait()?;
        if let Some(timings) = timings {
            for pair in marks.windows(2) {
                timings.push(pair[1].since(&pair[0])?);
            }
        }
        let incoming = self.incoming.bytes_mut();
        plan.verdict(incoming)?;
        let outputs = plan.outputs.iter().zip(&plan.results.parts);
        outputs
            .map(|(view, part)| {
                Tensor::from_bytes(view.dtype, &view.shape, &incoming[part.clone()])
            })
            .collect()
    }

    fn on_host(
        &self,
        plan: &Plan,
        node: &Node,
        [inputs, outputs]: &[Vec<View>; 2],
        places: &Places,
    ) -> Result<()> {
        let mut status = [0; STATUS_BYTES];
        self.stream.read(self.status(), &mut status)?;
        plan.verdict(&status)?;
        let download = |view: &View| {
            let mut tensor = Tensor::zeros(view.dtype, &view.shape)?;
            self.stream.read(places.of(view), tensor.bytes_mut()?).map(|()| tensor)
        };
        let inputs = inputs.iter().map(download).collect::<Result<Vec<_>>>()?;
        let results = whaam_reference::evaluate(&node.op, &node.regions, &inputs);
        let results = results.map_err(|error| node.origin.blame(error))?;
        outputs
            .iter()
            .zip(results)
            .try_for_each(|(view, result)| self.stream.write(places.of(view), result.bytes()))
    }
}
