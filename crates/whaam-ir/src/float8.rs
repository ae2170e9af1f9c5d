//! ONNX's 8-bit floats.

use crate::DType;

/// The layout of one of them.
#[derive(Clone, Copy)]
pub(crate) struct Float8 {
    mantissa_bits: i32,
    bias: i32,
    /// The code of the largest finite number.
    largest: u8,
    has_infinity: bool,
    /// Whether the code of minus zero is the only NaN.
    unsigned_zero: bool,
}

const SIGN: u8 = 0x80;

impl Float8 {
    pub fn of(dtype: DType) -> Option<Self> {
        let (mantissa_bits, bias, largest) = match dtype {
            DType::F8E4M3FN => (3, 7, 0x7e),
            DType::F8E4M3FNUZ => (3, 8, 0x7f),
            DType::F8E5M2 => (2, 15, 0x7b),
            DType::F8E5M2FNUZ => (2, 16, 0x7f),
            _ => return None,
        };
        let (has_infinity, unsigned_zero) = (dtype == DType::F8E5M2, largest == 0x7f);
        Some(Self { mantissa_bits, bias, largest, has_infinity, unsigned_zero })
    }

    pub fn largest(self) -> f64 {
        self.decode(self.largest)
    }

    pub fn decode(self, code: u8) -> f64 {
        let magnitude = match code & !SIGN {
            _ if self.unsigned_zero && code == SIGN => f64::NAN,
            rest if self.has_infinity && rest == self.largest + 1 => f64::INFINITY,
            rest if rest > self.largest => f64::NAN,
            rest => {
                // Subnormal numbers share the exponent of the smallest normal ones.
                let exponent = i32::from(rest >> self.mantissa_bits).max(1);
                let units = i32::from(rest) - ((exponent - 1) << self.mantissa_bits);
                f64::from(units) * 2_f64.powi(exponent - self.bias - self.mantissa_bits)
            }
        };
        if code & SIGN == 0 { magnitude } else { -magnitude }
    }

    /// Rounds to the nearest, and to even on a tie. What is too large becomes infinity, or else NaN.
    pub fn encode(self, value: f64) -> u8 {
        let sign = if value.is_sign_negative() { SIGN } else { 0 };
        let exponent = ((value.abs().to_bits() >> 52) as i32 - 1023 + self.bias).max(1);
        let units =
            (value.abs() / 2_f64.powi(exponent - self.bias - self.mantissa_bits)).round_ties_even();
        let code = f64::from((exponent - 1) << self.mantissa_bits) + units;
        match code <= f64::from(self.largest) {
            true if code == 0.0 && self.unsigned_zero => 0,
            true => sign | code as u8,
            false if self.has_infinity && !value.is_nan() => sign | (self.largest + 1),
            false if self.unsigned_zero => SIGN,
            false => sign | !SIGN,
        }
    }
}
