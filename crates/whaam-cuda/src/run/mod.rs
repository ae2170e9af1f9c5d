//! Runs plans on the GPU.
//!
//! Launching kernels one by one would cost the host more time than most of them take. So a plan's
//! steps are recorded once as a CUDA graph, and a run is one upload and one launch:
//!
//! ```text
//! host:           feeds -> pinned memory                            pinned memory -> outputs
//! upload stream:           pinned memory -> inbox                   ^
//! main stream:                              Receive, kernels..., Deliver, weight updates...
//! ```
//!
//! The caller waits only for Deliver. Its next batch then reaches the inbox while the updates of
//! this one still run. A step that needs the host cuts the graph into sections.
//!
//! A graph holds addresses, and a value that passes between stages has another in each run. So such a
//! feed is copied into the inbox before the launch, and such an output out of the arena after it. Only a
//! loop's invariant feeds are worth a recording of their own, and are read where they lie.

mod loaded;
mod pool;
mod probe;
mod rounded;

use std::ops::Range;
use std::sync::Arc;

use whaam_compile::bind::View;
use whaam_compile::{DeviceTensor, KernelTime, StageFeed, StageOutput};
use whaam_ir::{Node, Result, Tensor};

pub(crate) use self::loaded::LoadedPlan;
use self::loaded::{BufferTable, RecordingKey, Section};
use self::pool::Pool;
pub(crate) use self::rounded::RoundedCopy;
use crate::Buffer;
use crate::device::{
    Blas, DeviceSlice, Event, Function, Memory, PinnedMemory, Stream, cudnn, lock, nccl,
};
use crate::plan::{CudaPlan, Launch, STATUS_BYTES, Work};

/// The streams and the memory that all plans of a back end share. The memory grows to what the
/// largest plan needs.
pub(crate) struct Workspace {
    stream: Arc<Stream>,
    /// Brings the feeds while the last run's updates are still under way on `stream`.
    upload_stream: Stream,
    /// Runs nothing. Graphs are recorded on it, so that other threads may use `stream` meanwhile.
    capture_stream: Stream,
    blas: Blas,
    /// The status, the feeds and the arena.
    main_memory: Memory,
    /// Where feeds wait until the last run has finished with `main_memory`.
    inbox: Memory,
    pinned_feeds: PinnedMemory,
    pinned_outputs: PinnedMemory,
    /// For the outputs that stay on the device.
    pool: Pool,
    /// Reached once the feeds are in the inbox.
    uploaded: Event,
    /// Reached once the status and the outputs are in `pinned_outputs`.
    delivered: Event,
}

impl Workspace {
    pub fn new(stream: &Arc<Stream>) -> Result<Self> {
        let gpu = stream.gpu();
        Ok(Self {
            stream: Arc::clone(stream),
            upload_stream: Stream::new(gpu)?,
            capture_stream: Stream::new(gpu)?,
            blas: Blas::new(stream)?,
            main_memory: Memory::new(stream, 0)?,
            inbox: Memory::new(stream, 0)?,
            pinned_feeds: PinnedMemory::new(stream),
            pinned_outputs: PinnedMemory::new(stream),
            pool: Pool::default(),
            uploaded: Event::new(gpu)?,
            delivered: Event::new(gpu)?,
        })
    }

    /// Runs `plan` and returns its outputs, perhaps before its updates of `state` have finished. Any
    /// later use of the state waits for those. `stays` says which outputs are left on the device, and
    /// `timings` gets the duration of each step.
    pub fn run(
        &mut self,
        plan: &CudaPlan,
        feeds: &[StageFeed<'_, Buffer>],
        stays: &[bool],
        state: &[Buffer],
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<Vec<StageOutput<Buffer>>> {
        self.reserve_memory(plan)?;
        let mut slot = lock(&plan.loaded);
        let loaded = match &mut *slot {
            Some(loaded) => loaded,
            None => slot.insert(LoadedPlan::new(plan, &self.stream)?),
        };

        // A copy lasts as long as its weight's memory, so the key need not name it.
        let copies = self.kept_copies(plan, state)?;
        let buffers = loaded.buffer_table(plan, self.main_memory.whole(), feeds, state, &copies);
        self.prepare_copies(plan, loaded, &buffers, state)?;
        let invariant_id = |feed: &StageFeed<'_, Buffer>| match feed {
            StageFeed::Invariant(buffer) => Some(buffer.memory.id()),
            StageFeed::Host(_) | StageFeed::Device(_) => None,
        };
        let key = RecordingKey {
            allocations: self.allocations(state),
            invariant_feeds: feeds.iter().map(invariant_id).collect(),
            stays: stays.to_vec(),
            is_timed: timings.is_some(),
        };
        if loaded.recorded_for.as_ref() != Some(&key) {
            loaded.recorded_for = None;
            self.write_job_tables(plan, loaded, &buffers)?;
            loaded.sections = self.record(plan, loaded, &buffers, &key)?;
            loaded.recorded_for = Some(key);
        }

        let outputs = self
            .upload_feeds(plan, feeds)
            .and_then(|()| self.execute(plan, &loaded.sections, &buffers, timings))
            .and_then(|()| self.collect_outputs(plan, stays, &buffers));
        if outputs.is_err() {
            // The next run expects that no copy uses the pinned memory any more.
            let _ = self.upload_stream.synchronize();
            let _ = self.stream.synchronize();
        }
        outputs
    }

    fn reserve_memory(&mut self, plan: &CudaPlan) -> Result<()> {
        let feed_bytes = plan.feed_packing.total_bytes;
        self.main_memory.reserve(feed_bytes.saturating_add(plan.arena_bytes))?;
        self.inbox.reserve(feed_bytes)?;
        self.pinned_feeds.reserve(feed_bytes)?;
        self.pinned_outputs.reserve(plan.output_packing.total_bytes)
    }

    /// The ids of all allocations that a recording refers to, and that may have been replaced since.
    fn allocations(&self, state: &[Buffer]) -> Vec<u64> {
        let mut ids: Vec<_> = state.iter().map(|buffer| buffer.memory.id()).collect();
        ids.extend([self.main_memory.id(), self.inbox.id(), self.pinned_outputs.id()]);
        ids
    }

    fn status(&self) -> DeviceSlice {
        self.main_memory.whole().slice(0..STATUS_BYTES)
    }

    fn write_job_tables(
        &self,
        plan: &CudaPlan,
        loaded: &LoadedPlan,
        buffers: &BufferTable,
    ) -> Result<()> {
        for (step, table) in plan.steps.iter().zip(&loaded.job_tables) {
            if let Work::Launch(launch) = &step.kernel
                && let Some(table) = table
            {
                let words = launch.job_table().words.into_iter().map(|word| buffers.word(word));
                self.stream.write(*table, &words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>())?;
            }
        }
        Ok(())
    }

    /// Cuts the plan's steps into sections, and records the graph of each.
    fn record(
        &self,
        plan: &CudaPlan,
        loaded: &LoadedPlan,
        buffers: &BufferTable,
        key: &RecordingKey,
    ) -> Result<Vec<Section>> {
        let is_recordable = |step: usize| plan.steps[step].kernel.is_recordable();
        let mut sections = Vec::new();
        let mut start = 0;
        while start < plan.steps.len() {
            let mut end = start + 1;
            if is_recordable(start) {
                while !key.is_timed && end < plan.steps.len() && is_recordable(end) {
                    end += 1;
                }
                let enqueue = || self.enqueue_steps(plan, start..end, loaded, buffers, key);
                sections.push(Section::Graph(self.capture_stream.capture(enqueue)?));
            } else {
                sections.push(Section::HostStep(start));
            }
            start = end;
        }
        Ok(sections)
    }

    /// Adds the steps at `positions` to the graph that is being recorded.
    fn enqueue_steps(
        &self,
        plan: &CudaPlan,
        positions: Range<usize>,
        loaded: &LoadedPlan,
        buffers: &BufferTable,
        key: &RecordingKey,
    ) -> Result<()> {
        for position in positions {
            let step = &plan.steps[position];
            let outcome = match &step.kernel {
                Work::Receive => self.enqueue_receive(plan, key),
                Work::Launch(launch) => {
                    let function = loaded.functions[position].expect("each launch was compiled");
                    let table = loaded.job_tables[position];
                    self.enqueue_launch(&self.capture_stream, launch, function, buffers, table)
                }
                Work::MatMul(matmul) => {
                    let resolve = |address| buffers.resolve(address);
                    // SAFETY: the matrices are views of the plan's buffers, and the graph is recorded
                    // again once any buffer has moved.
                    unsafe { self.blas.enqueue_matmul(&self.capture_stream, matmul, &resolve) }
                }
                Work::Convolution(convolution) => {
                    let resolve = |address| buffers.resolve(address);
                    // SAFETY: as for a matmul.
                    unsafe { cudnn::enqueue(&self.capture_stream, convolution, &resolve) }
                }
                Work::Deliver(_) => self.enqueue_deliver(plan, buffers, &key.stays),
                Work::OnHost { .. } | Work::Collective { .. } => {
                    unreachable!("the step is recordable")
                }
            };
            outcome.map_err(|error| step.origin.blame(error))?;
        }
        Ok(())
    }

    /// The copy also resets the status, which the upload has set to zero.
    fn enqueue_receive(&self, plan: &CudaPlan, key: &RecordingKey) -> Result<()> {
        for run in plan.feed_packing.runs(|feed| key.invariant_feeds[feed].is_none()) {
            let source = self.inbox.whole().slice(run.clone());
            self.capture_stream.copy(source, self.main_memory.whole().slice(run))?;
        }
        Ok(())
    }

    /// `job_table` is where the table of a launch with several jobs is.
    fn enqueue_launch(
        &self,
        stream: &Stream,
        launch: &Launch,
        function: Function,
        buffers: &BufferTable,
        job_table: Option<DeviceSlice>,
    ) -> Result<()> {
        let mut arguments = vec![self.status().start()];
        let mut blocks = launch.blocks;
        if let Some(place) = job_table {
            let table = launch.job_table();
            arguments.extend([place.start(), table.job_count as u64]);
            blocks = [table.block_count, 1];
        } else {
            arguments.extend(launch.arguments.iter().map(|&argument| buffers.word(argument)));
        }
        // SAFETY: the source was generated together with these arguments, and reaches only the views
        // that they describe. The graph is recorded again once any buffer has moved.
        unsafe { stream.launch(function, blocks, launch.block.threads, &mut arguments) }
    }

    fn enqueue_deliver(
        &self,
        plan: &CudaPlan,
        buffers: &BufferTable,
        stays: &[bool],
    ) -> Result<()> {
        let download = |source: DeviceSlice, offset: usize| {
            // SAFETY: the host reads `pinned_outputs` only between `delivered` and the next launch.
            unsafe { self.pinned_outputs.start_download(&self.capture_stream, source, offset) }
        };
        for (position, view) in plan.outputs.iter().enumerate() {
            if !stays[position] {
                download(buffers.slice(view), plan.output_packing.ranges[position].start)?;
            }
        }
        download(self.status(), 0)?;
        self.delivered.record_in_graph(&self.capture_stream)
    }

    /// Starts to copy a cleared status and the feeds to the inbox, and makes the main stream wait
    /// for that.
    fn upload_feeds(&mut self, plan: &CudaPlan, feeds: &[StageFeed<'_, Buffer>]) -> Result<()> {
        // The last run has delivered, so it has finished with both the pinned feeds and the inbox.
        let pinned = self.pinned_feeds.bytes_mut();
        pinned[..STATUS_BYTES].fill(0);
        for (range, feed) in plan.feed_packing.ranges.iter().zip(feeds) {
            match feed {
                StageFeed::Host(view) => pinned[range.clone()].copy_from_slice(view.bytes()),
                StageFeed::Device(buffer) => {
                    let place = self.inbox.whole().slice(range.clone());
                    self.stream.copy(buffer.memory.whole(), place)?;
                }
                StageFeed::Invariant(_) => {}
            }
        }

        for run in plan.feed_packing.runs(|feed| matches!(feeds[feed], StageFeed::Host(_))) {
            let place = self.inbox.whole().slice(run.clone());
            // SAFETY: this run ends only after its graph has read the inbox, or after both streams have
            // finished. Until then nothing touches the pinned feeds.
            unsafe { self.pinned_feeds.start_upload(&self.upload_stream, run.start, place)? };
        }
        self.uploaded.record(&self.upload_stream)?;
        self.stream.wait_for(&self.uploaded)
    }

    /// Starts each section, and waits for the outputs.
    fn execute(
        &mut self,
        plan: &CudaPlan,
        sections: &[Section],
        buffers: &BufferTable,
        timings: Option<&mut Vec<KernelTime>>,
    ) -> Result<()> {
        // A timed run has an event before the first section, and one after each. They are created
        // beforehand, so that creating them is not timed.
        let mut boundaries = Vec::new();
        if timings.is_some() {
            for _ in 0..=sections.len() {
                boundaries.push(Event::new(self.stream.gpu())?);
            }
            boundaries[0].record(&self.stream)?;
        }

        for (position, section) in sections.iter().enumerate() {
            match section {
                Section::Graph(graph) => graph.launch(&self.stream)?,
                Section::HostStep(step) => {
                    self.run_host_step(plan, &plan.steps[*step].kernel, buffers)?
                }
            }
            if let Some(boundary) = boundaries.get(position + 1) {
                boundary.record(&self.stream)?;
            }
        }
        self.delivered.synchronize()?;

        if let Some(timings) = timings {
            for pair in boundaries.windows(2) {
                timings.push(pair[1].elapsed_since(&pair[0])?.into());
            }
        }
        Ok(())
    }

    fn collect_outputs(
        &mut self,
        plan: &CudaPlan,
        stays: &[bool],
        buffers: &BufferTable,
    ) -> Result<Vec<StageOutput<Buffer>>> {
        let pinned = self.pinned_outputs.bytes_mut();
        plan.check_status(pinned)?;
        let mut outputs = Vec::with_capacity(plan.outputs.len());
        for (position, view) in plan.outputs.iter().enumerate() {
            let dtype = view.dtype;
            if stays[position] {
                // A plan without updates ends with its delivery, so the arena still holds the output.
                let memory = self.pool.take(&self.stream, view.bytes())?;
                self.stream.copy(buffers.slice(view), memory.whole())?;
                let buffer = Buffer::new(memory, dtype, view.shape.clone());
                let shape = view.shape.clone();
                outputs.push(StageOutput::Device(DeviceTensor { buffer, dtype, shape }));
            } else {
                let bytes = &pinned[plan.output_packing.ranges[position].clone()];
                outputs.push(StageOutput::Host(Tensor::from_bytes(dtype, &view.shape, bytes)?));
            }
        }
        Ok(outputs)
    }

    fn run_host_step(&self, plan: &CudaPlan, work: &Work, buffers: &BufferTable) -> Result<()> {
        match work {
            Work::OnHost { node, inputs, outputs } => {
                self.interpret(plan, node, inputs, outputs, buffers)
            }
            Work::Collective { collective, source, target } => {
                let source = buffers.slice(source);
                let target = buffers.slice(target);
                if (collective.is_due)() {
                    nccl::enqueue(&self.stream, collective.transfer, source, target)
                } else {
                    self.stream.clear(target)
                }
            }
            _ => unreachable!("all other work is recorded"),
        }
    }

    /// Runs a node in the reference interpreter, with copies from and to the device.
    fn interpret(
        &self,
        plan: &CudaPlan,
        node: &Node,
        inputs: &[View],
        outputs: &[View],
        buffers: &BufferTable,
    ) -> Result<()> {
        // After a failed check the inputs may be nonsense, and an output may be state.
        let mut status = [0; STATUS_BYTES];
        self.stream.read(self.status(), &mut status)?;
        plan.check_status(&status)?;

        let mut operands = Vec::new();
        for view in inputs {
            let mut tensor = Tensor::zeros(view.dtype, &view.shape)?;
            self.stream.read(buffers.slice(view), tensor.bytes_mut()?)?;
            operands.push(tensor);
        }
        let results = whaam_reference::evaluate(&node.op, &node.regions, &operands)
            .map_err(|error| node.origin.blame(error))?;
        for (view, result) in outputs.iter().zip(results) {
            self.stream.write(buffers.slice(view), result.bytes())?;
        }
        Ok(())
    }
}
