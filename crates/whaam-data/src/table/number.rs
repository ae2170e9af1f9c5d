//! Numbers as spreadsheets write them in different countries: `1234.5`, `1234,5`, `1,234.5`,
//! `1.234,5` or `1 234,5`.
//!
//! A cell such as `1,234` could be two different numbers. It is read only if the cells that are read with it
//! settle what a comma means, and is otherwise an error. Nothing is guessed.

/// Typeset tables have this in place of a hyphen.
const MINUS_SIGN: char = '\u{2212}';
/// What may stand between thousands: a space, two kinds of no-break space, or either mark.
const THOUSANDS_SEPARATORS: [char; 5] = [' ', '\u{a0}', '\u{202f}', ',', '.'];

/// From here on, a float64 no longer has a value for each integer.
pub(super) const FIRST_LONG_INTEGER: u64 = 1 << f64::MANTISSA_DIGITS;

/// A number in a cell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Number {
    /// A fraction, or an integer that a float64 holds exactly.
    Float(f64),
    /// An integer that a float64 could round, such as an id of 19 digits.
    LongInteger(i128),
}

impl Number {
    /// The integer `value`, exactly.
    pub fn integer(value: i128) -> Self {
        if value.unsigned_abs() < FIRST_LONG_INTEGER.into() {
            Self::Float(value as f64)
        } else {
            Self::LongInteger(value)
        }
    }

    /// The nearest float64.
    pub fn to_float(self) -> f64 {
        match self {
            Self::Float(value) => value,
            Self::LongInteger(value) => value as f64,
        }
    }

    /// Its value, if that is whole.
    pub fn to_integer(self) -> Option<i128> {
        match self {
            Self::Float(value) => (value.fract() == 0.0).then_some(value as i128),
            Self::LongInteger(value) => Some(value),
        }
    }
}

/// Whether `cell` is an integer that neither int64 nor uint64 holds.
pub fn is_wide_integer(cell: &str) -> bool {
    let digits = cell.strip_prefix('-').unwrap_or(cell);
    let is_integer = !digits.is_empty() && digits.bytes().all(|byte| byte.is_ascii_digit());
    is_integer && cell.parse::<i64>().is_err() && cell.parse::<u64>().is_err()
}

/// The text of a cell that holds the float `value`. Where its digits alone would pass for an exact
/// integer, it has an exponent.
#[cfg(any(feature = "excel", feature = "parquet"))]
pub(super) fn float_text(value: f64) -> String {
    if value.abs() >= FIRST_LONG_INTEGER as f64 { format!("{value:e}") } else { value.to_string() }
}

/// What some cells prove about the decimal mark. `2,5` and `0.125` are proof, and `1,250` is none.
#[derive(Clone, Copy, Default)]
pub struct MarkEvidence {
    /// Whether one of them can only be a number with a decimal comma.
    pub has_comma: bool,
    has_point: bool,
}

impl MarkEvidence {
    pub(super) fn add(&mut self, cell: &str) {
        match cell.rfind([',', '.']).map(|position| &cell[position..=position]) {
            Some(",") if !self.has_comma => self.has_comma = proves_mark(cell, ','),
            Some(".") if !self.has_point => self.has_point = proves_mark(cell, '.'),
            _ => {}
        }
    }

    /// The evidence of both.
    pub fn or(self, other: Self) -> Self {
        Self {
            has_comma: self.has_comma || other.has_comma,
            has_point: self.has_point || other.has_point,
        }
    }
}

/// The character between a number's whole part and its fraction.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum DecimalMark {
    Point,
    Comma,
    /// The table has signs of both, so that neither `1,234` nor `1.234` can be read.
    Unsettled,
}

impl DecimalMark {
    /// The mark of a column. Its own cells decide, or else those of all the columns `in_use`. A
    /// comma in an unused column, where it may well separate the items of a list, can only raise doubt.
    pub fn settle(column: MarkEvidence, in_use: MarkEvidence, is_any_comma: bool) -> Self {
        let evidence = if column.has_comma || column.has_point { column } else { in_use };
        if evidence.has_comma {
            if evidence.has_point { Self::Unsettled } else { Self::Comma }
        } else if is_any_comma && !evidence.has_point {
            Self::Unsettled
        } else {
            Self::Point
        }
    }

    /// Whether `cell` is a number under either mark.
    pub fn is_number(cell: &str) -> bool {
        Self::Point.read(cell).is_ok() || Self::Comma.read(cell).is_ok()
    }

    /// The number in `cell`, or what is wrong with it. `true` and `false` count as 1 and 0.
    pub fn read(self, cell: &str) -> Result<Number, String> {
        if let Some(number) = parse_plain(cell) {
            if self != Self::Point && may_separate_thousands(cell, '.') {
                return Err(format!(
                    "'{cell}' is ambiguous beside decimal commas; remove any thousands separators"
                ));
            }
            return Ok(number);
        }

        if cell.is_empty() {
            Err("the cell is empty; expected a number".into())
        } else if cell.starts_with('=') {
            Err(format!(
                "the formula '{cell}' has no result; save the file from a spreadsheet program"
            ))
        } else if cell.eq_ignore_ascii_case("true") {
            Ok(Number::Float(1.0))
        } else if cell.eq_ignore_ascii_case("false") {
            Ok(Number::Float(0.0))
        } else if self != Self::Comma && may_separate_thousands(cell, ',') {
            Err(format!(
                "'{cell}' is ambiguous; write it with a decimal point and no thousands separators"
            ))
        } else {
            parse_localized(cell).ok_or_else(|| format!("expected a finite number, found '{cell}'"))
        }
    }
}

/// Whether the `mark` that comes last in `cell` can only be a decimal one.
fn proves_mark(cell: &str, mark: char) -> bool {
    parse_localized(cell).is_some() && !may_separate_thousands(cell, mark)
}

/// A finite number as a program writes it, such as `-1.5e3`.
fn parse_plain(cell: &str) -> Option<Number> {
    if let Some(magnitude) = cell.strip_prefix(MINUS_SIGN) {
        return parse_plain(&format!("-{magnitude}"));
    }
    let float: f64 = cell.parse().ok()?;
    if float.abs() >= FIRST_LONG_INTEGER as f64 {
        // A decimal type writes an integer with a point, and perhaps zeros after it.
        let (whole, fraction) = cell.split_once('.').unwrap_or((cell, ""));
        if fraction.bytes().all(|digit| digit == b'0')
            && let Ok(integer) = whole.parse()
        {
            return Some(Number::LongInteger(integer));
        }
    }
    float.is_finite().then_some(Number::Float(float))
}

/// A finite number that may have thousands separators or a decimal comma.
fn parse_localized(cell: &str) -> Option<Number> {
    let ungrouped = without_thousands_separators(cell);
    parse_plain(&ungrouped.as_deref().unwrap_or(cell).replacen(',', ".", 1))
}

/// `cell` without the separators between its thousands, if it has some that can be nothing else:
/// they are spaces, or the other mark follows them.
fn without_thousands_separators(cell: &str) -> Option<String> {
    let separator = cell.chars().find(|character| THOUSANDS_SEPARATORS.contains(character))?;
    let whole_len = match cell.rfind([',', '.']) {
        Some(last_mark) if !cell[last_mark..].starts_with(separator) => last_mark,
        _ if separator.is_whitespace() => cell.len(),
        _ => return None,
    };
    let (whole, fraction) = cell.split_at(whole_len);
    if whole.split(separator).skip(1).any(|group| group.len() != 3) {
        return None;
    }
    Some(whole.replace(separator, "") + fraction)
}

/// Whether the `mark` in `cell` could just as well separate thousands, as in `1,234` but not `0,234`.
fn may_separate_thousands(cell: &str, mark: char) -> bool {
    let magnitude = cell.trim_start_matches(['-', '+', MINUS_SIGN]);
    let Some((before, after)) = magnitude.split_once(mark) else { return false };
    let is_digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    let is_first_group = (1..=3).contains(&before.len()) && !before.starts_with('0');
    is_first_group && after.len() == 3 && is_digits(before) && is_digits(after)
}
