//! The functions of one element. Each is one row of a table, which gives its name and what it
//! computes in double and in single precision. The reference interpreter and the CPU both read it.

use serde::{Deserialize, Serialize};

macro_rules! functions {
    ($($(#[$doc:meta])* $name:ident: $double:expr, $single:expr;)+) => {
        /// A function of one element. On a GPU it is the C function of its name, unless that back end
        /// has another rule.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[expect(missing_docs, reason = "the variants are the functions' usual names")]
        pub enum Unary {
            $($(#[$doc])* $name,)+
        }

        impl Unary {
            /// Its definition, which the reference interpreter computes.
            pub fn on_f64(self) -> fn(f64) -> f64 {
                match self { $(Self::$name => $double,)+ }
            }

            /// What the CPU calls for each element, if it has no vector routine.
            pub fn on_f32(self) -> fn(f32) -> f32 {
                match self { $(Self::$name => $single,)+ }
            }
        }
    };
}

functions! {
    Neg: |x| -x, |x| -x;
    Abs: f64::abs, f32::abs;
    Sign: |x| if x == 0.0 { x } else { x.signum() }, |x| if x == 0.0 { x } else { x.signum() };
    Floor: f64::floor, f32::floor;
    Ceil: f64::ceil, f32::ceil;
    /// Halves round to the even neighbour.
    Round: f64::round_ties_even, f32::round_ties_even;
    /// [`Self::Round`], whose gradient passes straight through.
    RoundThrough: f64::round_ties_even, f32::round_ties_even;
    Sqrt: f64::sqrt, f32::sqrt;
    Exp: f64::exp, f32::exp;
    Expm1: f64::exp_m1, f32::exp_m1;
    Log: f64::ln, f32::ln;
    Log1p: f64::ln_1p, f32::ln_1p;
    Sin: f64::sin, f32::sin;
    Cos: f64::cos, f32::cos;
    Tan: f64::tan, f32::tan;
    Asin: f64::asin, f32::asin;
    Acos: f64::acos, f32::acos;
    Atan: f64::atan, f32::atan;
    Sinh: f64::sinh, f32::sinh;
    Cosh: f64::cosh, f32::cosh;
    Asinh: libm::asinh, libm::asinhf;
    Acosh: libm::acosh, libm::acoshf;
    Atanh: libm::atanh, libm::atanhf;
    Tanh: f64::tanh, f32::tanh;
    Erf: libm::erf, libm::erff;
    Not: |x| f64::from(x == 0.0), |x| f32::from(x == 0.0);
}
