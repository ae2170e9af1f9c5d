//! Dimensions as text.

use std::fmt;

use super::{Dim, DimFunction, Factor};

impl fmt::Display for Factor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Size(name) => f.write_str(name),
            Self::Element(input, index) => write!(f, "{input}#{index}"),
            Self::Measured(serial, is_length) => {
                write!(f, "{}{serial}", if *is_length { "?" } else { "??" })
            }
            Self::Call(DimFunction::Product, a, b) => write!(f, "product({a};{b})"),
            Self::Call(DimFunction::FloorDiv, a, b) => write!(f, "div({a};{b})"),
            Self::Call(DimFunction::Min, a, b) => write!(f, "min({a};{b})"),
            Self::Call(DimFunction::Max, a, b) => write!(f, "max({a};{b})"),
            Self::Call(DimFunction::Broadcast, a, b) => write!(f, "broadcast({a};{b})"),
        }
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, (factors, coefficient)) in self.terms().iter().rev().enumerate() {
            match (*coefficient < 0, position) {
                (true, _) => f.write_str("-")?,
                (false, 0) => {}
                (false, _) => f.write_str("+")?,
            }
            let shown = coefficient.unsigned_abs() != 1 || factors.is_empty();
            let coefficient = shown.then(|| coefficient.unsigned_abs().to_string());
            let parts = coefficient.into_iter().chain(factors.iter().map(Factor::to_string));
            f.write_str(&parts.collect::<Vec<_>>().join("*"))?;
        }
        Ok(())
    }
}

impl fmt::Debug for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
