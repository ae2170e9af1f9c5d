//! ONNX's floats of at most 8 bits.

use crate::DType;

/// What the codes beyond the finite numbers mean.
#[derive(Clone, Copy, PartialEq)]
enum Specials {
    /// There are none, so what is too large saturates.
    None,
    Nan,
    InfinityAndNan,
    /// The code of minus zero is the only NaN.
    UnsignedZero,
    /// There is neither a sign nor a zero, and the last code is NaN.
    PowersOfTwo,
}

/// The layout of one of them.
#[derive(Clone, Copy)]
pub(crate) struct Minifloat {
    mantissa_bits: i32,
    bias: i32,
    /// The code of the largest finite number.
    largest: u8,
    sign: u8,
    specials: Specials,
}

impl Minifloat {
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, largest, specials) = match dtype {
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
        Some(Self { mantissa_bits, bias, largest, sign: 1 << (dtype.bits() - 1), specials })
    }

    pub fn largest(self) -> f64 {
        self.decode(self.largest)
    }

    pub fn decode(self, code: u8) -> f64 {
        let magnitude = match (code & (self.sign - 1), self.specials) {
            (_, Specials::PowersOfTwo) if code > self.largest => return f64::NAN,
            (_, Specials::PowersOfTwo) => return 2_f64.powi(i32::from(code) - self.bias),
            (_, Specials::UnsignedZero) if code == self.sign => f64::NAN,
            (rest, Specials::InfinityAndNan) if rest == self.largest + 1 => f64::INFINITY,
            (rest, _) if rest > self.largest => f64::NAN,
            (rest, _) => {
                // Subnormal numbers share the exponent of the smallest normal ones.
                let exponent = i32::from(rest >> self.mantissa_bits).max(1);
                let units = i32::from(rest) - ((exponent - 1) << self.mantissa_bits);
                f64::from(units) * 2_f64.powi(exponent - self.bias - self.mantissa_bits)
            }
        };
        if code & self.sign == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest, and to even on a tie. What is too large becomes infinity, or else NaN,
    /// or else the largest number.
    pub fn encode(self, value: f64) -> u8 {
        let sign = if value.is_sign_negative() { self.sign } else { 0 };
        let biased = |bits: u64| (bits >> 52) as i32 - 1023 + self.bias;
        if self.specials == Specials::PowersOfTwo {
            return u8::try_from(biased(value.abs().to_bits() + (1 << 51))).unwrap_or(u8::MAX);
        }
        let exponent = biased(value.abs().to_bits()).max(1);
        let units =
            (value.abs() / 2_f64.powi(exponent - self.bias - self.mantissa_bits)).round_ties_even();
        let code = f64::from((exponent - 1) << self.mantissa_bits) + units;
        match (code <= f64::from(self.largest), self.specials) {
            (true, Specials::UnsignedZero) if code == 0.0 => 0,
            (true, _) => sign | code as u8,
            (false, Specials::InfinityAndNan) if !value.is_nan() => sign | (self.largest + 1),
            (false, Specials::UnsignedZero) => self.sign,
            (false, Specials::None) if value.is_nan() => sign ^ self.sign,
            (false, _) => sign | (self.sign - 1),
        }
    }
}
