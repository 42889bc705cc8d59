//! Turns a quantity as people write it into a JSON number. Digits stay text, so none is rounded.

use anyhow::{Result, anyhow, bail};

use super::cell::quoted;

/// The most digits that a quantity may have on either side of its decimal mark.
const MAX_DIGITS: usize = 40;

#[derive(clap::ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum DecimalMark {
    Point,
    Comma,
}

/// Reads the quantities of one file. `1,234` and `1.234` each have two readings, so it also
/// tracks which decimal mark the other quantities use.
pub struct Quantities {
    /// What `--decimal` says.
    explicit: Option<DecimalMark>,
    seen_point: bool,
    seen_comma: bool,
    /// The position and text of the first ambiguous quantity, for each way in which one was read.
    ambiguous: Vec<(Reading, String)>,
}

#[derive(Clone, Copy, PartialEq)]
struct Reading {
    mark: DecimalMark,
    /// `1.234` is a fraction where the point is usual, unless another quantity contradicts that.
    needs_evidence: bool,
}

impl Quantities {
    pub fn new(explicit: Option<DecimalMark>) -> Self {
        Self {
            explicit,
            seen_point: false,
            seen_comma: false,
            ambiguous: Vec::new(),
        }
    }

    /// Appends the number in `text`. `position` is called only when it is ambiguous.
    pub fn read(
        &mut self,
        text: &str,
        default_mark: Option<DecimalMark>,
        position: impl Fn() -> String,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if is_plain(text) {
            out.extend_from_slice(text.as_bytes());
            return Ok(());
        }
        let (negative, digits) = split_sign(text);
        let mark = if !digits.contains(['.', ',']) {
            DecimalMark::Point
        } else if let Some(explicit) = self.explicit {
            explicit
        } else {
            match [DecimalMark::Point, DecimalMark::Comma]
                .map(|mark| Decimal::parse(digits, mark).is_some())
            {
                [true, true] => self.assume(digits, default_mark, || {
                    format!("{}: {}", position(), quoted(text))
                }),
                [true, false] => {
                    self.seen_point = true;
                    DecimalMark::Point
                }
                [false, true] => {
                    self.seen_comma = true;
                    DecimalMark::Comma
                }
                [false, false] => DecimalMark::Point,
            }
        };
        Decimal::parse(digits, mark)
            .ok_or_else(|| not_a_number(text))?
            .write(negative, out)
    }

    fn assume(
        &mut self,
        digits: &str,
        default_mark: Option<DecimalMark>,
        describe: impl FnOnce() -> String,
    ) -> DecimalMark {
        let mark = match (self.seen_point, self.seen_comma) {
            (true, false) => DecimalMark::Point,
            (false, true) => DecimalMark::Comma,
            _ => default_mark.unwrap_or(DecimalMark::Point),
        };
        let reading = Reading {
            mark,
            needs_evidence: default_mark != Some(DecimalMark::Point) || digits.contains(','),
        };
        if !self
            .ambiguous
            .iter()
            .any(|(earlier, _)| *earlier == reading)
        {
            self.ambiguous.push((reading, describe()));
        }
        mark
    }

    /// Fails unless the rest of the file supports the way each ambiguous quantity was read.
    pub fn confirm(&mut self) -> Result<()> {
        for (reading, quantity) in self.ambiguous.drain(..) {
            let (supported, contradicted) = match reading.mark {
                DecimalMark::Point => (self.seen_point, self.seen_comma),
                DecimalMark::Comma => (self.seen_comma, self.seen_point),
            };
            if contradicted || reading.needs_evidence && !supported {
                bail!(
                    "{quantity} may hold a decimal mark or a thousands separator; \
                     name the file's decimal mark with --decimal point or --decimal comma"
                );
            }
        }
        Ok(())
    }
}

/// Appends a number that a program wrote, with a point and no separators.
pub fn exact(text: &str, out: &mut Vec<u8>) -> Result<()> {
    if is_plain(text) {
        out.extend_from_slice(text.as_bytes());
        return Ok(());
    }
    let (negative, digits) = split_sign(text);
    Decimal::parse(digits, DecimalMark::Point)
        .ok_or_else(|| not_a_number(text))?
        .write(negative, out)
}

pub fn is_positive(number: &[u8]) -> bool {
    number != b"0" && !number.starts_with(b"-")
}

/// `parent` is how WooCommerce says that a variation has no stock of its own.
pub fn is_blank(text: &str) -> bool {
    text.trim().is_empty() || text.trim().eq_ignore_ascii_case("parent")
}

/// Whether it is zero under either decimal mark.
pub fn is_zero(text: &str) -> bool {
    let digits = split_sign(text).1;
    digits.contains('0') && digits.chars().all(|symbol| "0.,".contains(symbol))
}

fn not_a_number(text: &str) -> anyhow::Error {
    anyhow!(
        "{} is not a quantity; write a number, \"not stocked\" or nothing",
        quoted(text)
    )
}

/// Ledgers also write a negative number as `5-` or `(5)`.
fn split_sign(text: &str) -> (bool, &str) {
    let negative = (text.strip_prefix(['-', '−']))
        .or_else(|| text.strip_suffix('-'))
        .or_else(|| text.strip_prefix('(')?.strip_suffix(')'));
    match negative {
        Some(digits) => (true, digits),
        None => (false, text.strip_prefix('+').unwrap_or(text)),
    }
}

struct Decimal<'a> {
    /// May hold thousands separators.
    whole: &'a str,
    fraction: &'a str,
    exponent: i16,
}

impl<'a> Decimal<'a> {
    fn parse(text: &'a str, mark: DecimalMark) -> Option<Self> {
        let (mark, separator) = match mark {
            DecimalMark::Point => ('.', ','),
            DecimalMark::Comma => (',', '.'),
        };
        let (text, exponent) = match text.split_once(['e', 'E']) {
            Some((text, exponent)) => (text, Some(exponent.parse().ok()?)),
            None => (text, None),
        };
        let (whole, fraction) = text.split_once(mark).unwrap_or((text, ""));
        let is_valid = is_digits(fraction)
            && whole.len() + fraction.len() > 0
            && (is_digits(whole) || exponent.is_none() && is_grouped(whole, separator));
        is_valid.then_some(Self {
            whole,
            fraction,
            exponent: exponent.unwrap_or(0),
        })
    }

    /// Writes the shortest form, so that equal quantities are equal bytes.
    fn write(&self, negative: bool, out: &mut Vec<u8>) -> Result<()> {
        let whole = self.whole.bytes().filter(u8::is_ascii_digit);
        let digits = whole.clone().chain(self.fraction.bytes());
        let Some(last) = digits.clone().rev().position(|digit| digit != b'0') else {
            out.push(b'0');
            return Ok(());
        };
        let first = digits.clone().take_while(|&digit| digit == b'0').count();
        let len = (digits.clone().count() - last - first) as isize;
        // How many of the significant digits come before the point.
        let point = whole.count() as isize + isize::from(self.exponent) - first as isize;
        if point.max(len - point) > MAX_DIGITS as isize {
            bail!("a quantity may have {MAX_DIGITS} digits on each side of its decimal mark");
        }

        let mut digits = digits.skip(first);
        if negative {
            out.push(b'-');
        }
        if point <= 0 {
            out.push(b'0');
        }
        for position in point.min(0)..point.max(len) {
            if position == point {
                out.push(b'.');
            }
            let digit = if position < 0 { None } else { digits.next() };
            out.push(digit.unwrap_or(b'0'));
        }
        Ok(())
    }
}

/// Most quantities are whole numbers that are already in their shortest form.
fn is_plain(text: &str) -> bool {
    matches!(text.as_bytes(), [b'1'..=b'9', ..] | b"0")
        && text.len() <= MAX_DIGITS
        && is_digits(text)
}

fn is_digits(text: &str) -> bool {
    text.bytes().all(|byte| byte.is_ascii_digit())
}

fn is_grouped(whole: &str, separator: char) -> bool {
    let mut groups = whole.split([separator, ' ', '\u{a0}', '\u{202f}', '\'', '’']);
    let first = groups.next().unwrap_or_default();
    (1..=3).contains(&first.len())
        && is_digits(first)
        && !first.starts_with('0')
        && groups.all(|group| group.len() == 3 && is_digits(group))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn read_all(
        mut quantities: Quantities,
        default_mark: DecimalMark,
        texts: &[&str],
    ) -> Result<String> {
        let mut out = Vec::new();
        for text in texts {
            quantities.read(text, Some(default_mark), || "here".to_owned(), &mut out)?;
            out.push(b' ');
        }
        quantities.confirm()?;
        Ok(String::from_utf8(out)?.trim_end().to_owned())
    }

    fn plain(texts: &[&str]) -> Result<String> {
        read_all(Quantities::new(None), DecimalMark::Point, texts)
    }

    fn with_semicolons(texts: &[&str]) -> Result<String> {
        read_all(Quantities::new(None), DecimalMark::Comma, texts)
    }

    #[test]
    fn every_form_of_a_number_gives_its_shortest() {
        for (number, forms) in [
            ("7", &["7", "7.0", "007", "+7", "7.", "7,00", "0.7e1"][..]),
            ("6.88", &["6.8800", "6,88", "688E-2"]),
            ("-5", &["-5", "−5", "5-", "(5)"]),
            ("0", &["0", "-0", "0.000", "0e99"]),
            ("0.005", &[".005", "0,005", "5e-3"]),
            (
                "1200",
                &["1 200", "1'200", "1,200.00", "1.200,00", "1.2E+03"],
            ),
            ("1234567", &["1,234,567", "1.234.567"]),
            ("12345678901234567890.1", &["12345678901234567890.10"]),
        ] {
            for form in forms {
                assert_eq!(plain(&[form]).unwrap(), number, "{form}");
            }
        }
    }

    #[test]
    fn what_is_not_a_number_is_refused() {
        for text in [
            "-", ".", "N/A", "NaN", "inf", "5 pcs", "1 2", "1.2.3", "--5", "1e", "1e99",
        ] {
            assert!(plain(&[text]).is_err(), "{text}");
        }
    }

    #[test]
    fn an_ambiguous_mark_is_resolved_by_the_rest_of_the_file_or_refused() {
        assert_eq!(plain(&["1.234"]).unwrap(), "1.234");
        assert_eq!(plain(&["1,234", "2.5"]).unwrap(), "1234 2.5");
        assert_eq!(
            with_semicolons(&["1.234", "1,234", "2,5"]).unwrap(),
            "1234 1.234 2.5"
        );
        for refused in [
            plain(&["1,234"]),
            plain(&["1.234", "1,234"]),
            plain(&["1.234", "2,5"]),
            with_semicolons(&["1,234"]),
            with_semicolons(&["1.234"]),
            with_semicolons(&["2,5", "2.5", "1,234"]),
        ] {
            assert!(refused.unwrap_err().to_string().contains("--decimal"));
        }
        let explicit = Quantities::new(Some(DecimalMark::Comma));
        assert_eq!(
            read_all(explicit, DecimalMark::Point, &["1.234", "1,234"]).unwrap(),
            "1234 1.234"
        );
    }

    proptest! {
        #![proptest_config(seed::proptest(256))]

        #[test]
        fn a_number_keeps_its_value(text in "-?[0-9]{1,12}(\\.[0-9]{1,12})?(e-?1?[0-9])?") {
            let mut out = Vec::new();
            exact(&text, &mut out).unwrap();
            let written = String::from_utf8(out).unwrap();
            prop_assert!(serde_json::from_str::<serde_json::Number>(&written).is_ok());
            prop_assert_eq!(written.parse::<f64>().unwrap(), text.parse::<f64>().unwrap());
        }

        #[test]
        fn any_text_gives_a_json_number_or_an_error(text in "[-+−()0-9.,eE '’]{0,10}") {
            if let Ok(written) = plain(&[&text]) {
                prop_assert!(serde_json::from_str::<serde_json::Number>(&written).is_ok());
            }
        }
    }
}
