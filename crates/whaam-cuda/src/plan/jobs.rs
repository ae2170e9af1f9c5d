//! A launch that runs one kernel for several sets of arguments, its *jobs*.
//!
//! Such a launch gets a table with one row of 64-bit words for each job: the job's first block, the
//! size of its grid, and its arguments. Each block finds its row, and calls the kernel's body with
//! the coordinates that it would have had in a launch of that job alone.

use super::{Argument, Launch};

/// How many words of a row come before the arguments.
const HEADER_WORDS: usize = 3;
pub(super) const LIBRARY: &str = include_str!("../../kernels/jobs.cu");

/// The grid and the arguments of one job.
#[derive(Clone)]
pub(crate) struct Job {
    blocks: [u32; 2],
    arguments: Vec<Argument>,
}

impl Launch {
    /// Whether both compile to the same kernel.
    pub(super) fn has_code_of(&self, other: &Self) -> bool {
        self.body == other.body
            && self.parameters == other.parameters
            && self.library == other.library
            && self.skips_after_failure == other.skips_after_failure
    }

    /// Makes `other`, which has the same code and does not depend on any job so far, a further job.
    pub(super) fn add_job(&mut self, mut other: Self) {
        self.accesses.append(&mut other.accesses);
        self.further_jobs.push(Job { blocks: other.blocks, arguments: other.arguments });
    }

    /// The table of all jobs, with the number of blocks that they take together. It is empty if there
    /// is only one.
    pub fn job_table(&self) -> JobTable {
        let mut table = JobTable::default();
        if self.further_jobs.is_empty() {
            return table;
        }
        let first = Job { blocks: self.blocks, arguments: self.arguments.clone() };
        for job in [&first].into_iter().chain(&self.further_jobs) {
            let [blocks_x, blocks_y] = job.blocks;
            let header: [u32; HEADER_WORDS] = [table.block_count, blocks_x, blocks_y];
            table.words.extend(header.map(|number| Argument::Bits(number.into())));
            table.words.extend(&job.arguments);
            table.job_count += 1;
            table.block_count += blocks_x * blocks_y;
        }
        table
    }

    /// The body of the kernel that finds a block's job, and calls the function `run_job` for it.
    pub(super) fn dispatch_to_job(&self) -> String {
        let row_len = HEADER_WORDS + self.arguments.len();
        let arguments: String =
            (HEADER_WORDS..row_len).map(|word| format!(", job[{word}]")).collect();
        format!(
            "const Word* job = find_job(table, job_count, {row_len});\n\
             run_job(block_in_job(job), grid_of_job(job), status{arguments});\n"
        )
    }
}

/// What a launch with several jobs takes in place of arguments.
#[derive(Default)]
pub(crate) struct JobTable {
    pub words: Vec<Argument>,
    pub job_count: usize,
    pub block_count: u32,
}
