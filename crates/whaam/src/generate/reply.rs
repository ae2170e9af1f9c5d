//! What generation returns, and how fast it came.

use std::time::Duration;

use crate::generate::decoding::{Chosen, Ending, Sequence};

/// What a model has added to a prompt.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Reply {
    /// The new text, without special tokens or a stop text. It is empty if there is no tokenizer.
    pub text: String,
    /// The new tokens, up to and including the one that ended the reply.
    pub tokens: Vec<u32>,
    ending: Option<Ending>,
    usage: Usage,
}

/// The tokens of a call, and the time that they took.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Usage {
    pub prompt_tokens: usize,
    first_tokens: usize,
    /// Of an encoder, and of the steps that gave a reply's first token.
    pub prompt_time: Duration,
    later_tokens: usize,
    later_time: Duration,
}

impl Usage {
    pub fn add_step(&mut self, chosen: &Chosen, time: Duration) {
        if chosen.first_tokens > 0 {
            self.first_tokens += chosen.first_tokens;
            self.prompt_time += time;
        } else {
            self.later_tokens += chosen.later_tokens;
            self.later_time += time;
        }
    }
}

impl Reply {
    pub(super) fn new(sequence: Sequence, usage: Usage) -> Self {
        let tokens = sequence.reply_tokens().to_vec();
        Self { tokens, ending: sequence.ending, text: sequence.into_text(), usage }
    }

    /// How fast the prompts of the call were read, until each had its first new token.
    pub fn prompt_tokens_per_second(&self) -> f64 {
        rate(self.usage.prompt_tokens, self.usage.prompt_time)
    }

    /// How fast the call's tokens came after the first of each reply, or else how fast those did.
    pub fn tokens_per_second(&self) -> f64 {
        match self.usage.later_tokens {
            0 => rate(self.usage.first_tokens, self.usage.prompt_time),
            count => rate(count, self.usage.later_time),
        }
    }

    /// For the command: whether it ended only because it had the most tokens that were allowed.
    #[doc(hidden)]
    pub fn has_max_tokens(&self) -> bool {
        self.ending == Some(Ending::MaxTokens)
    }
}

fn rate(count: usize, time: Duration) -> f64 {
    count as f64 / time.max(Duration::from_nanos(1)).as_secs_f64()
}
