//! A running MPI as a [`Transport`].

use std::ffi::c_int;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use libloading::os::unix::Library;
use whaam_ir::{DType, Error, Result, Transfer, ensure, error};

use super::abi::{Constants, Flavour, Functions, THREAD_SERIALIZED};
use crate::{Job, Pending, Transport};

/// MPI counts in 32 bits.
const PIECE_BYTES: usize = 1 << 30;
/// How often transfers are moved on while this rank computes.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(1);
/// A rank that has waited this long stops spinning.
const PATIENCE: Duration = Duration::from_millis(200);

/// `MPI_Finalize`, if it was whaam that started MPI.
static FINALIZE: OnceLock<unsafe extern "C" fn() -> c_int> = OnceLock::new();

trait Handle: Copy + Default + Send + Sync + 'static {}
impl Handle for c_int {}
impl Handle for usize {}

struct World<H> {
    functions: Functions<H>,
    constants: Constants<H>,
    /// A communicator of our own, so that the program's messages never meet ours.
    peers: H,
    rank: usize,
    size: usize,
    /// Held during every call.
    turn: Mutex<()>,
    under_way: AtomicUsize,
    progress: OnceLock<Thread>,
}

pub(crate) fn start() -> Result<Job> {
    let library = ManuallyDrop::new(super::library::load()?);
    let job = match Flavour::of(&library)? {
        Flavour::Mpich(constants) => World::start(&library, constants)?,
        Flavour::OpenMpi(constants) => World::start(&library, constants)?,
    };
    let launched = super::launched_count().unwrap_or(1);
    ensure!(
        job.size() > 1 || launched == 1,
        Options,
        "the launcher started {launched} processes, but MPI sees one, so the library is not the \
         launcher's own. Set WHAAM_MPI_LIBRARY to the right one, or give srun its --mpi option"
    );
    // SAFETY: the handler takes no argument, and cannot unwind into C.
    unsafe { libc::atexit(at_exit) };
    Ok(job)
}

extern "C" fn at_exit() {
    super::leave();
    if let Some(finalize) = FINALIZE.get().filter(|_| super::joined().is_some()) {
        // SAFETY: whaam started MPI, and all ranks have just agreed that their transfers are over.
        unsafe { finalize() };
    }
}

impl<H: Handle> World<H> {
    fn start(library: &Library, constants: Constants<H>) -> Result<Job> {
        let f = Functions::<H>::load(library)?;
        let ([mut is_running, mut is_over, mut level, mut rank, mut size], mut peers) =
            ([0; 5], H::default());
        // SAFETY: each pointer is to a local of the declared type, and the arguments may be null.
        // MPI is started once, and handles are used only while it runs.
        unsafe {
            (f.initialized)(&raw mut is_running);
            (f.finalized)(&raw mut is_over);
            ensure!(is_over == 0, Options, "the program has already finalised MPI");
            if is_running == 0 {
                let code =
                    (f.init_thread)(null_mut(), null_mut(), THREAD_SERIALIZED, &raw mut level);
                ensure!(code == 0, Unsupported, "MPI failed to start, with error {code}");
                FINALIZE.get_or_init(|| f.finalize);
            }
            (f.query_thread)(&raw mut level);
            (f.duplicate)(constants.world, &raw mut peers);
            (f.rank)(peers, &raw mut rank);
            (f.size)(peers, &raw mut size);
        }
        ensure!(
            level >= THREAD_SERIALIZED,
            Options,
            "MPI must be started with MPI_THREAD_SERIALIZED or MPI_THREAD_MULTIPLE"
        );
        let world: &Self = Box::leak(Box::new(Self {
            functions: f,
            constants,
            peers,
            rank: rank as usize,
            size: size as usize,
            turn: Mutex::default(),
            under_way: AtomicUsize::new(0),
            progress: OnceLock::new(),
        }));
        let progress =
            thread::Builder::new().name("whaam-mpi".into()).spawn(|| world.keep_moving());
        let progress = progress.map_err(|why| error!(Memory, "cannot start a thread: {why}"))?;
        world.progress.get_or_init(|| progress.thread().clone());
        Ok(world)
    }

    fn call(&self, call: impl FnOnce(&Functions<H>) -> c_int) {
        let code = {
            let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
            call(&self.functions)
        };
        if code != 0 {
            self.abort(&error!(Io, "MPI failed with error {code}"));
        }
    }

    /// MPI moves a transfer on only during calls, so one that is to overlap with work needs some.
    fn keep_moving(&self) {
        let (rank, ignore, mut found) = (self.rank as c_int, self.constants.ignore_status, 0);
        loop {
            thread::sleep(PROGRESS_INTERVAL);
            let mut is_idle = false;
            self.call(|f| {
                is_idle = self.under_way.load(Ordering::Acquire) == 0;
                if is_idle {
                    0
                } else {
                    // SAFETY: a transfer is under way, so MPI runs, and this only looks for a message.
                    unsafe { (f.probe)(rank, 0, self.peers, &raw mut found, ignore) }
                }
            });
            if is_idle {
                thread::park();
            }
        }
    }

    /// # Safety
    /// `piece` must stay allocated and untouched until the request has been waited for.
    unsafe fn request(&self, transfer: Transfer, piece: &mut [u8]) -> H {
        let Constants { byte, float, double, sum, in_place, .. } = self.constants;
        let (unit, kind) = match transfer {
            Transfer::Sum(DType::F64) | Transfer::SumBlocks(DType::F64) => (8, double),
            Transfer::Sum(_) | Transfer::SumBlocks(_) => (4, float),
            _ => (1, byte),
        };
        let count =
            c_int::try_from(piece.len() / unit / if has_blocks(transfer) { self.size } else { 1 });
        let count = count.unwrap_or_else(|_| {
            self.abort(&error!(Memory, "one rank's share of a tensor is over MPI's limit of 2 GiB"))
        });
        let (start, peers, mut request) = (piece.as_mut_ptr(), self.peers, H::default());
        let out = &raw mut request;
        // SAFETY: `count` elements, times the ranks where there are blocks, fit in `piece`.
        self.call(|f| unsafe {
            match transfer {
                Transfer::Sum(_) => (f.all_reduce)(in_place, start, count, kind, sum, peers, out),
                Transfer::SumBlocks(_) => {
                    (f.reduce_scatter)(in_place, start, count, kind, sum, peers, out)
                }
                Transfer::GatherBlocks => {
                    (f.all_gather)(in_place, 0, kind, start, count, kind, peers, out)
                }
                Transfer::Broadcast(root) => {
                    (f.broadcast)(start, count, kind, root as c_int, peers, out)
                }
                Transfer::Send(to) => (f.send)(start, count, kind, to as c_int, 0, peers, out),
                Transfer::Receive(from) => {
                    (f.receive)(start, count, kind, from as c_int, 0, peers, out)
                }
            }
        });
        request
    }

    /// MPI's own wait never yields, which starves the others where ranks outnumber cores.
    fn wait(&self, mut request: H) {
        let (start, mut is_done) = (Instant::now(), 0);
        loop {
            // SAFETY: the request is live until this reports that it is done.
            self.call(|f| unsafe {
                (f.test)(&raw mut request, &raw mut is_done, self.constants.ignore_status)
            });
            match is_done {
                0 if start.elapsed() < PATIENCE => thread::yield_now(),
                0 => thread::sleep(Duration::from_micros(20)),
                _ => return,
            }
        }
    }
}

fn has_blocks(transfer: Transfer) -> bool {
    matches!(transfer, Transfer::SumBlocks(_) | Transfer::GatherBlocks)
}

impl<H: Handle> Transport for World<H> {
    fn rank(&self) -> usize {
        self.rank
    }

    fn size(&self) -> usize {
        self.size
    }

    fn host(&self) -> String {
        let (mut host, mut len) = ([0_u8; 1024], 0);
        // SAFETY: MPI_MAX_PROCESSOR_NAME is at most 256.
        self.call(|f| unsafe { (f.processor_name)(host.as_mut_ptr(), &raw mut len) });
        String::from_utf8_lossy(&host[..len as usize]).into()
    }

    fn core_set(&self) -> String {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let cores =
            status.lines().find(|line| line.starts_with("Cpus_allowed:")).unwrap_or_default();
        format!("{} {cores}", self.host())
    }

    fn start(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Pending {
        let mut buffer = ManuallyDrop::new(buffer);
        let pieces = buffer.chunks_mut(if has_blocks(transfer) { usize::MAX } else { PIECE_BYTES });
        // SAFETY: the buffer is given back only after the waits, and else it is leaked.
        let requests: Vec<_> =
            pieces.map(|piece| unsafe { self.request(transfer, piece) }).collect();
        self.under_way.fetch_add(1, Ordering::AcqRel);
        self.progress.get().inspect(|thread| thread.unpark());
        Box::new(move || {
            requests.into_iter().for_each(|request| self.wait(request));
            // Under the lock, so that no probe follows the last transfer.
            self.call(|_| {
                self.under_way.fetch_sub(1, Ordering::AcqRel);
                0
            });
            ManuallyDrop::into_inner(buffer)
        })
    }

    fn abort(&self, error: &Error) -> ! {
        // An error that all ranks have is printed once, since rank 0 ends the others first.
        let place = match self.rank {
            0 => String::new(),
            rank => {
                thread::sleep(Duration::from_secs(1));
                format!("rank {rank}: ")
            }
        };
        let _ = std::io::stderr().write_all(format!("error: {place}{error}\n").as_bytes());
        // The launcher drops what it has not passed on when the job ends.
        thread::sleep(Duration::from_millis(200));
        let _turn = self.turn.lock();
        // SAFETY: MPI runs, and the process ends without its exit handlers, which would wait.
        unsafe {
            (self.functions.abort)(self.constants.world, 1);
            libc::_exit(1)
        }
    }
}
