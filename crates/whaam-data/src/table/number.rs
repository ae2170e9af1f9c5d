//! Numbers as spreadsheets write them.

/// The character between a number's whole part and its fraction.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum DecimalMark {
    Point,
    Comma,
}

fn plain(cell: &str) -> Option<f64> {
    let number = match cell.strip_prefix('\u{2212}') {
        Some(magnitude) => magnitude.parse().map(|magnitude: f64| -magnitude),
        None => cell.parse(),
    };
    number.ok().filter(|number| number.is_finite())
}

fn with_comma(cell: &str) -> Option<f64> {
    plain(&ungrouped(cell).as_deref().unwrap_or(cell).replacen(',', ".", 1))
}

/// `cell` without separators between its thousands, where they can be nothing else: they are spaces,
/// or the other mark follows them.
fn ungrouped(cell: &str) -> Option<String> {
    let separator = cell.chars().find(|character| " \u{a0}\u{202f},.".contains(*character))?;
    let fraction = cell.rfind([',', '.']).filter(|&at| !cell[at..].starts_with(separator));
    let (whole, rest) =
        cell.split_at(fraction.or(separator.is_whitespace().then_some(cell.len()))?);
    let mut groups = whole.split(separator).skip(1);
    groups.all(|group| group.len() == 3).then(|| whole.replace(separator, "") + rest)
}

/// Whether `mark` in `cell` could just as well separate thousands, as in `1,234`.
fn could_group(cell: &str, mark: char) -> bool {
    let digits = |part: &str| part.bytes().all(|byte| byte.is_ascii_digit());
    cell.trim_start_matches(['-', '+', '\u{2212}']).split_once(mark).is_some_and(|(whole, rest)| {
        (1..=3).contains(&whole.len())
            && !whole.starts_with('0')
            && rest.len() == 3
            && digits(whole)
            && digits(rest)
    })
}

impl DecimalMark {
    /// A comma, if any of `cells` can only be a number with a decimal comma.
    pub fn of<'c>(mut cells: impl Iterator<Item = &'c str>) -> Self {
        let proves_comma = |cell: &str| {
            cell.rfind(',') > cell.rfind('.')
                && with_comma(cell).is_some()
                && !could_group(cell, ',')
        };
        if cells.any(proves_comma) { Self::Comma } else { Self::Point }
    }

    /// Whether `cell` is a number with either mark.
    pub fn is_number(cell: &str) -> bool {
        Self::Point.read(cell).is_ok() || Self::Comma.read(cell).is_ok()
    }

    /// The number in `cell`, or what is wrong with it.
    pub fn read(self, cell: &str) -> Result<f64, String> {
        match (self, plain(cell)) {
            (Self::Comma, Some(_)) if could_group(cell, '.') => Err(format!(
                "'{cell}' is ambiguous beside decimal commas; remove any thousands separators"
            )),
            (_, Some(number)) => Ok(number),
            _ if cell.is_empty() => Err("the cell is empty; expected a number".into()),
            _ if cell.eq_ignore_ascii_case("true") => Ok(1.0),
            _ if cell.eq_ignore_ascii_case("false") => Ok(0.0),
            (Self::Point, None) if could_group(cell, ',') => Err(format!(
                "'{cell}' is ambiguous; write it with a decimal point and no thousands separators"
            )),
            _ => {
                with_comma(cell).ok_or_else(|| format!("expected a finite number, found '{cell}'"))
            }
        }
    }
}
