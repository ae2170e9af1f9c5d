//! Checks that all ranks are about to do the same thing.
//!
//! Ranks that make different calls would wait for each other for ever, and ranks with different
//! settings would train garbage. So before each joint action they compare a hash of what they are
//! doing. Only if the hashes differ do they exchange the details, to say what is wrong:
//! "rank 0 and rank 1 differ in: seed (0 against 1)".

use std::hash::{DefaultHasher, Hash, Hasher};

use serde::{Deserialize, Serialize};
use whaam_ir::{Error, Result, error};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::Transport;

/// A named value that must be the same on all ranks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Fact {
    name: String,
    value: String,
    /// Whether an error message quotes the value.
    is_shown: bool,
}

impl Fact {
    /// A fact whose value is worth quoting if ranks differ in it.
    pub fn shown(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into(), is_shown: true }
    }

    /// A fact whose value would mean nothing to the user, who is told only its name.
    pub fn hidden(name: &str, value: impl Into<String>) -> Self {
        Self { name: name.into(), value: value.into(), is_shown: false }
    }

    /// A [hidden](Self::hidden) fact about large data, given as the hashes of its parts in order.
    pub fn of_hashes(name: &str, hashes: &[u64]) -> Self {
        let mut combined = 0;
        for hash in hashes {
            combined = xxh3_64_with_seed(&hash.to_le_bytes(), combined);
        }
        Self::hidden(name, combined.to_string())
    }
}

/// What one rank is about to do.
#[derive(Serialize, Deserialize)]
struct Intention {
    doing: String,
    facts: Vec<Fact>,
}

impl dyn Transport {
    /// Fails on all ranks unless all are `doing` the same, with the same `facts`. `doing` completes
    /// the sentence "rank 0 is ...".
    pub fn agree(&'static self, doing: &str, facts: &[Fact]) -> Result<()> {
        let mut hasher = DefaultHasher::new();
        (doing, facts).hash(&mut hasher);
        let hashes = self.gather_numbers(hasher.finish() as usize);
        if hashes.iter().all(|&hash| hash == hashes[0]) {
            return Ok(());
        }

        let unreadable = |why| error!(Options, "the ranks differ in their version of whaam: {why}");
        let intention = Intention { doing: doing.into(), facts: facts.into() };
        let messages = self.gather(&serde_json::to_vec(&intention).map_err(unreadable)?);
        // Builds from different compilers may hash equal facts differently.
        let Some(rank) = messages.iter().position(|message| *message != messages[0]) else {
            return Ok(());
        };
        let first = serde_json::from_slice(&messages[0]).map_err(unreadable)?;
        let other = serde_json::from_slice(&messages[rank]).map_err(unreadable)?;
        Err(disagreement(&first, &other, rank))
    }

    /// The `outcome` of what each rank has been `doing` on its own share. If that has failed on any, it
    /// fails on all, so that none is left waiting.
    pub fn all_or_none<T>(&'static self, doing: &str, outcome: Result<T>) -> Result<T> {
        self.agree(doing, &[])?;
        let have_failed = self.gather_numbers(outcome.is_err().into());
        let Some(rank) = have_failed.iter().position(|&has_failed| has_failed == 1) else {
            return outcome;
        };
        let message = outcome.as_ref().err().map(Error::to_string).unwrap_or_default();
        let messages = self.gather(message.as_bytes());
        outcome.and(Err(error!(Data, "rank {rank}: {}", String::from_utf8_lossy(&messages[rank]))))
    }
}

/// Says how the intention of rank 0 differs from that of `rank`.
fn disagreement(first: &Intention, other: &Intention, rank: usize) -> Error {
    if first.doing != other.doing {
        return error!(
            Options,
            "rank 0 is {} while rank {rank} is {}; all ranks must make the same calls",
            first.doing,
            other.doing
        );
    }

    let mut differences = Vec::new();
    for (fact, other_fact) in first.facts.iter().zip(&other.facts) {
        if fact == other_fact {
            continue;
        }
        if fact.is_shown {
            differences
                .push(format!("{} ({} against {})", fact.name, fact.value, other_fact.value));
        } else {
            differences.push(fact.name.clone());
        }
    }
    error!(Options, "rank 0 and rank {rank} differ in: {}", differences.join(", "))
}
