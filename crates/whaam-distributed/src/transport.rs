//! Moves bytes between the ranks of a job.
//!
//! A [`Transport`] such as MPI provides only transfers of buffers whose size both ends know. The
//! methods on `dyn Transport` build the rest on that: data of unknown or unequal size is preceded
//! by its length.

use whaam_ir::{Error, Transfer};

/// A transfer that is under way. Calling it waits for the end, and gives the buffer back.
pub type Pending = Box<dyn FnOnce() -> Vec<u8> + Send>;

/// The ranks of this process's job. They live as long as the process, since MPI starts only once.
pub type Job = &'static dyn Transport;

/// What connects the ranks of a job.
///
/// All ranks must start their collectives in the same order. A transfer returns no error: if it
/// fails, the other ranks cannot be told, so the transport ends the job.
pub trait Transport: Send + Sync {
    /// This process's position among the ranks, from 0.
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn size(&self) -> usize;

    /// The name of this rank's machine.
    fn host(&self) -> String;

    /// A name for the set of cores that this rank may use. Ranks with equal names compete for them.
    fn core_set(&self) -> String;

    /// Starts a transfer, which goes on in the background.
    fn start(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Pending;

    /// Prints `error` and ends all ranks, since the others may be waiting for this one.
    fn abort(&self, error: &Error) -> !;
}

/// Numbers travel as little-endian `u64`.
const NUMBER_BYTES: usize = size_of::<u64>();

fn encode_number(number: usize) -> Vec<u8> {
    (number as u64).to_le_bytes().into()
}

fn decode_number(bytes: &[u8]) -> usize {
    u64::from_le_bytes(*bytes.first_chunk().expect("a number has eight bytes")) as usize
}

/// Waits for the end of transfers whose buffers are no longer needed.
pub(crate) fn wait_for_all(transfers: impl IntoIterator<Item = Pending>) {
    for wait in transfers {
        wait();
    }
}

impl dyn Transport {
    /// Does a transfer, and waits for its end.
    pub fn transfer(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Vec<u8> {
        let wait = self.start(transfer, buffer);
        wait()
    }

    /// All ranks' `bytes` in the order of the ranks, each padded with zeros to `block_len`.
    fn gather_blocks(&'static self, bytes: &[u8], block_len: usize) -> Vec<u8> {
        let mut blocks = vec![0; block_len * self.size()];
        blocks[block_len * self.rank()..][..bytes.len()].copy_from_slice(bytes);
        self.transfer(Transfer::GatherBlocks, blocks)
    }

    /// Each rank's `number`.
    pub fn gather_numbers(&'static self, number: usize) -> Vec<usize> {
        let blocks = self.gather_blocks(&encode_number(number), NUMBER_BYTES);
        blocks.chunks(NUMBER_BYTES).map(decode_number).collect()
    }

    /// Each rank's `bytes`, which may differ in length.
    pub fn gather(&'static self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let lens = self.gather_numbers(bytes.len());
        // Blocks cannot be empty, even if all ranks' bytes are.
        let block_len = lens.iter().copied().max().unwrap_or(0).max(1);
        let blocks = self.gather_blocks(bytes, block_len);
        blocks.chunks(block_len).zip(lens).map(|(block, len)| block[..len].to_vec()).collect()
    }

    /// Starts to send or to broadcast bytes whose number the other end does not know.
    pub fn send_with_length(&'static self, transfer: Transfer, bytes: Vec<u8>) -> Pending {
        let wait_for_length = self.start(transfer, encode_number(bytes.len()));
        let wait_for_bytes = self.start(transfer, bytes);
        Box::new(|| {
            wait_for_length();
            wait_for_bytes()
        })
    }

    /// The other end of [`send_with_length`](Self::send_with_length).
    pub fn receive_with_length(&'static self, transfer: Transfer) -> Vec<u8> {
        let len = decode_number(&self.transfer(transfer, vec![0; NUMBER_BYTES]));
        self.transfer(transfer, vec![0; len])
    }

    /// This rank's fair number of threads: the cores that it may use, divided among the ranks that
    /// may use the same ones. All ranks must call it.
    pub fn threads_per_rank(&'static self) -> usize {
        let core_sets = self.gather(self.core_set().as_bytes());
        let sharers = core_sets.iter().filter(|set| **set == core_sets[self.rank()]).count();
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        (cores / sharers).max(1)
    }
}
