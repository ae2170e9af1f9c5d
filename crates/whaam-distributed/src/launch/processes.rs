//! What Linux tells of this process and of those that started it. Other systems tell nothing.

use std::fs;
use std::path::{Path, PathBuf};

/// How the names of launchers and their daemons start.
const LAUNCHERS: [&str; 5] = ["mpiexec", "mpirun", "hydra", "prte", "orte"];

/// A running process, by its id.
#[derive(Clone, Copy)]
pub(crate) struct Process(u32);

impl Process {
    pub fn current() -> Self {
        Self(std::process::id())
    }

    /// Those of this process and its ancestors that are launchers, nearest first.
    pub fn launchers() -> Vec<Self> {
        let ancestors = std::iter::successors(Some(Self::current()), |process| process.parent());
        ancestors
            .filter(|process| process.program().is_some_and(|path| is_launcher(&path)))
            .collect()
    }

    pub fn program(self) -> Option<PathBuf> {
        fs::read_link(format!("/proc/{}/exe", self.0)).ok()
    }

    /// The cores that it may run on, as the bits of hexadecimal numbers between commas.
    pub fn core_mask(self) -> Option<String> {
        self.status("Cpus_allowed:")
    }

    /// The number of cores that it may run on.
    pub fn core_count(self) -> Option<usize> {
        let mask = self.core_mask()?;
        let digits = mask.chars().filter_map(|digit| digit.to_digit(16));
        Some(digits.map(|digit| digit.count_ones() as usize).sum())
    }

    fn parent(self) -> Option<Self> {
        self.status("PPid:")?.parse().ok().map(Self)
    }

    fn status(self, field: &str) -> Option<String> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.0)).ok()?;
        let value = status.lines().find_map(|line| line.strip_prefix(field))?;
        Some(value.trim().into())
    }
}

fn is_launcher(program: &Path) -> bool {
    let name = program.file_name().unwrap_or_default().to_string_lossy();
    LAUNCHERS.iter().any(|start| name.starts_with(start))
}
