//! Converts between `f64` and ONNX's floats of at most 8 bits, such as `float8_e4m3fn`.
//!
//! A code is a sign bit, a biased exponent and a mantissa, as in IEEE 754. The formats differ in
//! the widths of those fields, and in which codes they give up for infinity and NaN.

use crate::DType;

const F64_MANTISSA_BITS: u32 = 52;
const F64_BIAS: i32 = 1023;

/// Which codes are not finite numbers.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// None, so what is too large saturates.
    None,
    /// The codes above the largest number are NaN.
    Nan,
    /// The first code above the largest number is infinity, and the rest are NaN.
    InfinityAndNan,
    /// The code of minus zero is the only NaN.
    UnsignedZero,
    /// There is neither a sign nor a zero, and the last code is NaN.
    PowersOfTwo,
}

/// The layout of one format.
#[derive(Clone, Copy)]
pub(super) struct Minifloat {
    mantissa_bits: i32,
    bias: i32,
    /// The code of the largest finite number.
    largest_code: u8,
    sign_bit: u8,
    specials: Specials,
}

impl Minifloat {
    /// The layout of `dtype`, if it is a float of at most 8 bits.
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, largest_code, specials) = match dtype {
            DType::F8E4M3FN => (3, 7, 0x7e, Specials::Nan),
            DType::F8E4M3FNUZ => (3, 8, 0x7f, Specials::UnsignedZero),
            DType::F8E5M2 => (2, 15, 0x7b, Specials::InfinityAndNan),
            DType::F8E5M2FNUZ => (2, 16, 0x7f, Specials::UnsignedZero),
            DType::F8E8M0 => (0, 127, 0xfe, Specials::PowersOfTwo),
            DType::F6E2M3 => (3, 1, 0x1f, Specials::None),
            DType::F6E3M2 => (2, 3, 0x1f, Specials::None),
            DType::F4E2M1 => (1, 1, 0x07, Specials::None),
            _ => return None,
        };
        let sign_bit = 1 << (dtype.bits() - 1);
        Some(Self { mantissa_bits, bias, largest_code, sign_bit, specials })
    }

    /// The largest finite number.
    pub fn largest(self) -> f64 {
        self.decode(self.largest_code)
    }

    pub fn decode(self, code: u8) -> f64 {
        if self.specials == Specials::PowersOfTwo {
            if code > self.largest_code {
                return f64::NAN;
            }
            return 2_f64.powi(i32::from(code) - self.bias);
        }

        let unsigned = code & (self.sign_bit - 1);
        let magnitude = match self.specials {
            Specials::UnsignedZero if code == self.sign_bit => f64::NAN,
            Specials::InfinityAndNan if unsigned == self.largest_code + 1 => f64::INFINITY,
            _ if unsigned > self.largest_code => f64::NAN,
            _ => {
                // Subnormal numbers share the exponent of the smallest normal ones.
                let exponent = i32::from(unsigned >> self.mantissa_bits).max(1);
                let significand = i32::from(unsigned) - self.code_offset(exponent);
                f64::from(significand) * self.spacing(exponent)
            }
        };
        if code & self.sign_bit == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest number, and to an even code on a tie. What is too large becomes
    /// infinity if the format has it, or else NaN, or else the largest number.
    pub fn encode(self, value: f64) -> u8 {
        let magnitude = value.abs();
        if self.specials == Specials::PowersOfTwo {
            // Adding a half to the mantissa carries into the exponent from 1.5 on.
            let rounded = magnitude.to_bits() + (1 << (F64_MANTISSA_BITS - 1));
            return u8::try_from(self.biased_exponent(rounded)).unwrap_or(u8::MAX);
        }

        let exponent = self.biased_exponent(magnitude.to_bits()).max(1);
        let significand = (magnitude / self.spacing(exponent)).round_ties_even();
        // A significand that rounds up to a power of two carries into the exponent by itself.
        let unsigned = f64::from(self.code_offset(exponent)) + significand;

        let sign = if value.is_sign_negative() { self.sign_bit } else { 0 };
        if self.specials == Specials::UnsignedZero && unsigned == 0.0 {
            return 0;
        }
        if unsigned <= f64::from(self.largest_code) {
            return sign | unsigned as u8;
        }
        match self.specials {
            Specials::InfinityAndNan if !value.is_nan() => sign | (self.largest_code + 1),
            Specials::UnsignedZero => self.sign_bit,
            // A format without NaN turns it into a zero of the other sign.
            Specials::None if value.is_nan() => sign ^ self.sign_bit,
            // All ones is NaN, or the largest number in a format without NaN.
            _ => sign | (self.sign_bit - 1),
        }
    }

    /// The exponent of the positive `f64` with these bits, under this format's bias.
    fn biased_exponent(self, bits: u64) -> i32 {
        (bits >> F64_MANTISSA_BITS) as i32 - F64_BIAS + self.bias
    }

    /// The distance between neighbouring numbers that have this biased exponent.
    fn spacing(self, exponent: i32) -> f64 {
        2_f64.powi(exponent - self.bias - self.mantissa_bits)
    }

    /// A code less its significand, which is the mantissa with a normal number's implicit leading 1.
    fn code_offset(self, exponent: i32) -> i32 {
        (exponent - 1) << self.mantissa_bits
    }
}
