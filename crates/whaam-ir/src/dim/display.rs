//! Writes dimensions as text, such as `2*n-2` or `min(512;n)`. `text/literal.rs` reads them back.
//!
//! Element 1 of the input `shape` is `shape#1`. Measurement 3 is `?3` if it is a length, and `??3`
//! if it may be negative. Arguments are separated by `;`, because `,` separates a shape's axes.

use std::fmt;

use super::polynomial::Factor;
use super::{Dim, DimFunction};

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(name) => f.write_str(name),
            Self::Element { input, index } => write!(f, "{input}#{index}"),
            Self::Measured { serial, is_length: true } => write!(f, "?{serial}"),
            Self::Measured { serial, is_length: false } => write!(f, "??{serial}"),
            Self::Call(function, left, right) => {
                let name = match function {
                    DimFunction::Product => "product",
                    DimFunction::FloorDiv => "div",
                    DimFunction::Min => "min",
                    DimFunction::Max => "max",
                    DimFunction::Broadcast => "broadcast",
                };
                write!(f, "{name}({left};{right})")
            }
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The normal form has the constant first, and people write it last.
        for (position, term) in self.terms().iter().rev().enumerate() {
            if term.coefficient < 0 {
                f.write_str("-")?;
            } else if position > 0 {
                f.write_str("+")?;
            }

            let magnitude = term.coefficient.unsigned_abs();
            let mut separator = "";
            if magnitude != 1 || term.factors.is_empty() {
                write!(f, "{magnitude}")?;
                separator = "*";
            }
            for factor in &term.factors {
                write!(f, "{separator}{factor}")?;
                separator = "*";
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
