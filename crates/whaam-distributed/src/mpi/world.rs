//! A running MPI as a [`Transport`].
//!
//! Every transfer is one of MPI's non-blocking calls. MPI moves those on only while some call into it
//! is running, so a background thread pokes it while this rank computes. A lock makes the threads
//! take turns, which is all that the thread level `MPI_THREAD_SERIALIZED` allows.

use std::ffi::c_int;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use libloading::os::unix::Library;
use whaam_ir::{DType, Error, Result, Transfer, ensure, error};

use super::abi::{Constants, Family, Functions};
use crate::context::lock;
use crate::launch::Launch;
use crate::launch::processes::Process;
use crate::{Job, Pending, Transport};

/// MPI counts elements in 32 bits, so a larger buffer travels in pieces of this size.
const PIECE_BYTES: usize = 1 << 30;
/// How often transfers are moved on while this rank computes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1);
/// A rank that has waited this long for a transfer stops spinning, and naps between its checks.
const SPIN_TIME: Duration = Duration::from_millis(200);
const NAP: Duration = Duration::from_micros(20);
/// Messages between two ranks arrive in order, so all can have one tag.
const TAG: c_int = 0;
/// What MPI's functions return on success.
const SUCCESS: c_int = 0;

/// `MPI_Finalize`, if it was whaam that started MPI. Otherwise the program ends it too.
static FINALIZE: OnceLock<unsafe extern "C" fn() -> c_int> = OnceLock::new();

/// The type of MPI's handles in one [`Family`].
trait Handle: Copy + Default + Send + Sync + 'static {}
impl Handle for c_int {}
impl Handle for usize {}

struct World<H> {
    mpi: Functions<H>,
    constants: Constants<H>,
    /// A copy of `MPI_COMM_WORLD`, so that the program's own messages never meet whaam's.
    communicator: H,
    rank: usize,
    size: usize,
    /// Held during every call into MPI.
    call_lock: Mutex<()>,
    /// The number of transfers that have been started and not waited for.
    transfers_under_way: AtomicUsize,
    progress_thread: OnceLock<Thread>,
}

/// Loads MPI and joins its job. It must be called only once.
pub(super) fn start() -> Result<Job> {
    // Never unloaded, since the job keeps pointers into it until the process ends.
    let library = ManuallyDrop::new(super::library::load()?);
    let job = match Family::of(&library)? {
        Family::Mpich(constants) => World::join(&library, constants)?,
        Family::OpenMpi(constants) | Family::Standard(constants) => {
            World::join(&library, constants)?
        }
    };

    if let Some(launch) = Launch::find() {
        launch.check_joined(job.size())?;
    }
    // SAFETY: the handler takes no argument, and cannot unwind into C.
    unsafe { libc::atexit(at_exit) };
    Ok(job)
}

extern "C" fn at_exit() {
    super::leave();
    // A forked child runs this handler too, but has not joined.
    if super::joined().is_some()
        && let Some(finalize) = FINALIZE.get()
    {
        // SAFETY: whaam started MPI, and all ranks have just agreed that their transfers are over.
        unsafe { finalize() };
    }
}

/// Starts MPI, unless the program has done so.
fn ensure_running<H>(mpi: &Functions<H>, wanted_level: c_int) -> Result<()> {
    let mut has_started = 0;
    let mut has_ended = 0;
    // SAFETY: these two may be called at any time, and each writes one int.
    unsafe {
        (mpi.initialized)(&raw mut has_started);
        (mpi.finalized)(&raw mut has_ended);
    }
    ensure!(has_ended == 0, Options, "the program has already finalised MPI");
    if has_started != 0 {
        return Ok(());
    }

    let mut thread_level = 0;
    // SAFETY: MPI has not been started, and the pointers for the program's arguments may be null.
    let code =
        unsafe { (mpi.init_thread)(null_mut(), null_mut(), wanted_level, &raw mut thread_level) };
    ensure!(code == SUCCESS, Unsupported, "MPI failed to start, with error {code}");
    FINALIZE.get_or_init(|| mpi.finalize);
    Ok(())
}

/// Whether the buffer of `transfer` consists of one block for each rank.
fn has_blocks(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::SumBlocks(_) | Transfer::GatherBlocks)
}

impl<H: Handle> World<H> {
    fn join(library: &Library, constants: Constants<H>) -> Result<Job> {
        let mpi = Functions::<H>::load(library)?;
        ensure_running(&mpi, constants.thread_serialized)?;

        let mut thread_level = 0;
        let mut communicator = H::default();
        let mut rank = 0;
        let mut size = 0;
        // SAFETY: MPI is running, and each pointer is to a local of the declared type.
        unsafe {
            (mpi.query_thread)(&raw mut thread_level);
            (mpi.duplicate)(constants.world, &raw mut communicator);
            (mpi.rank)(communicator, &raw mut rank);
            (mpi.size)(communicator, &raw mut size);
        }
        ensure!(
            thread_level >= constants.thread_serialized,
            Options,
            "MPI must be started with MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE"
        );

        let world: &'static Self = Box::leak(Box::new(Self {
            mpi,
            constants,
            communicator,
            rank: rank as usize,
            size: size as usize,
            call_lock: Mutex::default(),
            transfers_under_way: AtomicUsize::new(0),
            progress_thread: OnceLock::new(),
        }));
        let progress = thread::Builder::new()
            .name("whaam-mpi".into())
            .spawn(|| world.keep_transfers_moving())
            .map_err(|why| error!(Memory, "cannot start a thread: {why}"))?;
        world.progress_thread.get_or_init(|| progress.thread().clone());
        Ok(world)
    }

    /// Makes a call into MPI under the lock, and ends the job if it fails.
    fn call(&self, call: impl FnOnce(&Functions<H>) -> c_int) {
        let guard = lock(&self.call_lock);
        let code = call(&self.mpi);
        drop(guard);
        if code != SUCCESS {
            self.abort(&error!(Io, "MPI failed with error {code}"));
        }
    }

    /// The background thread's loop. It sleeps while no transfer is under way.
    fn keep_transfers_moving(&self) {
        loop {
            thread::sleep(PROGRESS_INTERVAL);
            if !self.poke() {
                thread::park();
            }
        }
    }

    /// Lets MPI move transfers on, by a call that has no other effect. Returns whether there are any.
    fn poke(&self) -> bool {
        let source = self.rank as c_int;
        let ignore_status = self.constants.ignore_status;
        let mut has_message = 0;
        let mut is_busy = false;
        self.call(|mpi| {
            // The count falls only under the lock, so it stays above 0 during the probe.
            is_busy = self.transfers_under_way.load(Ordering::Acquire) > 0;
            if !is_busy {
                return SUCCESS;
            }
            // SAFETY: a transfer is under way, so MPI has not ended, and this only looks for a message.
            unsafe {
                (mpi.probe)(source, TAG, self.communicator, &raw mut has_message, ignore_status)
            }
        });
        is_busy
    }

    /// Starts `transfer` on `buffer`, and returns MPI's request for it.
    ///
    /// # Safety
    /// `buffer` must stay allocated and untouched until the request has been waited for.
    unsafe fn request(&self, transfer: Transfer, buffer: &mut [u8]) -> H {
        let Constants { byte, float, double, sum, in_place, .. } = self.constants;
        let (datatype, element_bytes) = match transfer {
            Transfer::Sum(DType::F64) | Transfer::SumBlocks(DType::F64) => {
                (double, size_of::<f64>())
            }
            Transfer::Sum(_) | Transfer::SumBlocks(_) => (float, size_of::<f32>()),
            _ => (byte, 1),
        };
        let block_count = if has_blocks(transfer) { self.size } else { 1 };
        let Ok(count) = c_int::try_from(buffer.len() / element_bytes / block_count) else {
            self.abort(&error!(
                Memory,
                "one rank's share of a tensor is over MPI's limit of 2 GiB"
            ));
        };

        let data = buffer.as_mut_ptr();
        let ranks = self.communicator;
        let mut request = H::default();
        let out = &raw mut request;
        // SAFETY: `block_count` times `count` elements fit in `buffer`, which the caller keeps alive.
        self.call(|mpi| unsafe {
            match transfer {
                Transfer::Sum(_) => {
                    (mpi.all_reduce)(in_place, data, count, datatype, sum, ranks, out)
                }
                Transfer::SumBlocks(_) => {
                    (mpi.reduce_scatter)(in_place, data, count, datatype, sum, ranks, out)
                }
                Transfer::GatherBlocks => {
                    (mpi.all_gather)(in_place, 0, datatype, data, count, datatype, ranks, out)
                }
                Transfer::Broadcast(root) => {
                    (mpi.broadcast)(data, count, datatype, root as c_int, ranks, out)
                }
                Transfer::Send(to) => {
                    (mpi.send)(data, count, datatype, to as c_int, TAG, ranks, out)
                }
                Transfer::Receive(from) => {
                    (mpi.receive)(data, count, datatype, from as c_int, TAG, ranks, out)
                }
            }
        });
        request
    }

    /// Polls instead of calling `MPI_Wait`. That never yields its core, which starves the other ranks
    /// where there are more ranks than cores.
    fn wait(&self, mut request: H) {
        let start = Instant::now();
        loop {
            let mut is_done = 0;
            // SAFETY: the request is live until this reports that it is done.
            self.call(|mpi| unsafe {
                (mpi.test)(&raw mut request, &raw mut is_done, self.constants.ignore_status)
            });
            if is_done != 0 {
                return;
            }
            if start.elapsed() < SPIN_TIME {
                thread::yield_now();
            } else {
                thread::sleep(NAP);
            }
        }
    }
}

impl<H: Handle> Transport for World<H> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn host(&self) -> String {
        let mut name = [0_u8; 1024];
        let mut len = 0;
        // SAFETY: it writes at most MPI_MAX_PROCESSOR_NAME bytes, which is 256 or less.
        self.call(|mpi| unsafe { (mpi.processor_name)(name.as_mut_ptr(), &raw mut len) });
        String::from_utf8_lossy(&name[..len as usize]).into()
    }

    fn core_set(&self) -> String {
        // A launcher may pin each rank to cores of its own. Only Linux tells.
        format!("{} {}", self.host(), Process::current().core_mask().unwrap_or_default())
    }

    fn start(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Pending {
        let mut buffer = ManuallyDrop::new(buffer);
        // Cutting a buffer of blocks would move their boundaries.
        let piece_bytes = if has_blocks(transfer) { usize::MAX } else { PIECE_BYTES };
        let mut requests = Vec::new();
        for piece in buffer.chunks_mut(piece_bytes) {
            // SAFETY: the buffer is given back only after the waits. If nobody waits, it is leaked.
            requests.push(unsafe { self.request(transfer, piece) });
        }

        self.transfers_under_way.fetch_add(1, Ordering::AcqRel);
        if let Some(thread) = self.progress_thread.get() {
            thread.unpark();
        }

        Box::new(move || {
            for request in requests {
                self.wait(request);
            }
            // Under the lock, so that no probe can follow the last transfer, when MPI may have ended.
            let _guard = lock(&self.call_lock);
            self.transfers_under_way.fetch_sub(1, Ordering::AcqRel);
            ManuallyDrop::into_inner(buffer)
        })
    }

    fn abort(&self, error: &Error) -> ! {
        // If all ranks have the error, rank 0 ends the others while they wait, so it is printed once.
        let mut prefix = String::new();
        if self.rank != 0 {
            thread::sleep(Duration::from_secs(1));
            prefix = format!("rank {}: ", self.rank);
        }
        // A single write, so that the lines of several ranks do not mix.
        let _ = std::io::stderr().write_all(format!("error: {prefix}{error}\n").as_bytes());
        // When the job ends, the launcher drops the output that it has not yet passed on.
        thread::sleep(Duration::from_millis(200));

        let _guard = lock(&self.call_lock);
        // SAFETY: MPI is running. The process ends without its exit handlers, which would wait for
        // the other ranks.
        unsafe {
            (self.mpi.abort)(self.constants.world, 1);
            libc::_exit(1)
        }
    }
}
