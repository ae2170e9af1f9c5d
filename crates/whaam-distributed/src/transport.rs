//! What the processes of one job need from whatever connects them.

use std::hash::{DefaultHasher, Hash, Hasher};

use whaam_ir::{Error, Result, Transfer, bail};

/// Waits for a transfer, and gives its buffer back.
pub type Pending = Box<dyn FnOnce() -> Vec<u8> + Send>;

/// The ranks of a job. All must start their collectives in one order. A failure ends the job.
pub trait Transport: Send + Sync {
    /// This process's position.
    fn rank(&self) -> usize;

    /// The number of processes.
    fn size(&self) -> usize;

    /// The name of this rank's machine.
    fn host(&self) -> String;

    /// A name that ranks share if they share their cores.
    fn place(&self) -> String;

    /// Starts a transfer, which goes on in the background.
    fn start(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Pending;

    /// Prints `error` and ends all ranks, since the others may be waiting for this one.
    fn abort(&self, error: &Error) -> !;
}

/// The ranks of this process's job.
pub type Job = &'static dyn Transport;

fn length(bytes: &[u8]) -> usize {
    u64::from_le_bytes(*bytes.first_chunk().expect("a length has eight bytes")) as usize
}

impl dyn Transport {
    /// Does a transfer to its end.
    pub fn transfer(&'static self, transfer: Transfer, buffer: Vec<u8>) -> Vec<u8> {
        self.start(transfer, buffer)()
    }

    fn gather_padded(&'static self, own: &[u8], block: usize) -> Vec<u8> {
        let mut all = vec![0; block * self.size()];
        all[block * self.rank()..][..own.len()].copy_from_slice(own);
        self.transfer(Transfer::GatherBlocks, all)
    }

    /// Each rank's number.
    pub fn gather_numbers(&'static self, own: usize) -> Vec<usize> {
        self.gather_padded(&(own as u64).to_le_bytes(), 8).chunks(8).map(length).collect()
    }

    /// Each rank's bytes.
    pub fn gather(&'static self, own: &[u8]) -> Vec<Vec<u8>> {
        let lens = self.gather_numbers(own.len());
        let block = lens.iter().fold(1, |most, &len| len.max(most));
        let all = self.gather_padded(own, block);
        all.chunks(block).zip(lens).map(|(block, len)| block[..len].to_vec()).collect()
    }

    /// Sends or broadcasts bytes whose number the other end does not know.
    pub fn tell(&'static self, transfer: Transfer, bytes: Vec<u8>) -> Pending {
        let header = self.start(transfer, (bytes.len() as u64).to_le_bytes().into());
        let body = self.start(transfer, bytes);
        Box::new(|| (header(), body()).1)
    }

    /// The other end of [`tell`](Self::tell).
    pub fn hear(&'static self, transfer: Transfer) -> Vec<u8> {
        self.transfer(transfer, vec![0; length(&self.transfer(transfer, vec![0; 8]))])
    }

    /// Fails on all ranks unless all are `doing` the same, with the same named `facts`. Values that
    /// start with `#` are digests, which the message leaves out.
    pub fn agree(&'static self, doing: &str, facts: &[(&str, String)]) -> Result<()> {
        let mut hasher = DefaultHasher::new();
        (doing, facts).hash(&mut hasher);
        let digests = self.gather_numbers(hasher.finish() as usize);
        if digests.iter().all(|&digest| digest == digests[0]) {
            return Ok(());
        }
        let words = facts.iter().flat_map(|(name, value)| [*name, value]);
        let all =
            self.gather(Vec::from_iter([doing].into_iter().chain(words)).join("\0").as_bytes());
        let Some(other) = all.iter().position(|own| *own != all[0]) else { return Ok(()) };
        let texts = [0, other].map(|rank| String::from_utf8_lossy(&all[rank]));
        let [first, second] = texts.each_ref().map(|text| Vec::from_iter(text.split('\0')));
        if first[0] != second[0] {
            bail!(
                Options,
                "rank 0 is {} while rank {other} is {}; all ranks must make the same calls",
                first[0],
                second[0]
            );
        }
        let pairs = first[1..].chunks(2).zip(second[1..].chunks(2)).filter(|pair| pair.0 != pair.1);
        let differences = pairs.map(|(one, other)| match one[1].starts_with('#') {
            true => one[0].into(),
            false => format!("{} ({} against {})", one[0], one[1], other[1]),
        });
        bail!(
            Options,
            "rank 0 and rank {other} differ in: {}",
            Vec::from_iter(differences).join(", ")
        )
    }
}
