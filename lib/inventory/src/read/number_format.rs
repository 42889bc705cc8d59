//! The text that a worksheet's cell stands for, given its number format.

use calamine::{DataRef, ExcelDateTime};

use super::cell::{Cell, CellKind};

#[derive(Clone, Copy, PartialEq)]
pub enum ColumnRole {
    /// A SKU or location, which keeps the text that its format puts around the digits.
    Name,
    /// Anything else: a quantity shown as `7 pcs` is 7.
    Value,
}

/// A cell's text, as a CSV export with ISO dates would have it.
pub fn cell_text(value: &DataRef, format: &Format, role: ColumnRole) -> Option<(CellKind, String)> {
    let text: CellKind = |text| Cell::Text(text);
    let number: CellKind = |text| Cell::Number(text);
    let is_name = role == ColumnRole::Name;
    let numeric = |value: f64| match is_name.then(|| format.as_name(value)).flatten() {
        Some(name) => (text, name),
        None => (number, format.apply(value)),
    };
    Some(match value {
        DataRef::Empty => return None,
        DataRef::Int(int) => numeric(*int as f64),
        DataRef::Float(float) => numeric(*float),
        DataRef::SharedString(string) => (text, (*string).to_owned()),
        DataRef::String(string) | DataRef::DateTimeIso(string) | DataRef::DurationIso(string) => {
            (text, string.clone())
        }
        DataRef::Bool(bool) => (text, bool.to_string().to_uppercase()),
        DataRef::DateTime(time) => (text, iso(time)),
        DataRef::Error(error) => (|text| Cell::Failed(text), error.to_string()),
    })
}

fn iso(time: &ExcelDateTime) -> String {
    if time.is_duration() || time.as_f64() < 1.0 {
        let seconds = (time.as_f64().abs() * 86_400.0).round() as u64;
        let sign = if time.as_f64() < 0.0 { "-" } else { "" };
        return format!(
            "{sign}{:02}:{:02}:{:02}",
            seconds / 3600,
            seconds / 60 % 60,
            seconds % 60
        );
    }
    match time.to_ymd_hms_milli() {
        (year, month, day, 0, 0, 0, _) => format!("{year:04}-{month:02}-{day:02}"),
        (year, month, day, hour, minute, second, _) => {
            format!("{year:04}-{month:02}-{day:02}T{hour:02}:{minute:02}:{second:02}")
        }
    }
}

/// What a number format such as `00000`, `0.00` or `"SKU-"000` adds to a number. A SKU that reads
/// 00123 on the screen is often the number 123 underneath.
#[derive(Default)]
pub struct Format {
    whole: usize,
    fraction: usize,
    /// Text, with `None` for each digit. Empty unless the format has only zeros and text.
    template: Vec<Option<char>>,
}

impl Format {
    pub fn of(code: &str) -> Self {
        let mut template = Vec::new();
        let mut symbols = String::new();
        // Excel allows no longer code, and `format!` no width past 65,535.
        let mut code = code.chars().take(255);
        while let Some(symbol) = code.next() {
            match symbol {
                // The other sections are for negative numbers, zero and text.
                ';' => break,
                '"' => template.extend(code.by_ref().take_while(|&c| c != '"').map(Some)),
                '\\' => template.extend(code.next().map(Some)),
                '-' | ' ' | '(' | ')' | '+' => template.push(Some(symbol)),
                // Alignment, colours and locales.
                '_' | '*' => _ = code.next(),
                '[' => _ = code.find(|&c| c == ']'),
                _ => {
                    symbols.push(symbol);
                    template.push(None);
                }
            }
        }
        let zeros = |part: &str| match part.bytes().all(|byte| byte == b'0') {
            true => part.len(),
            false => 0,
        };
        if zeros(&symbols) == 0 {
            template.clear();
        }
        let (whole, fraction) = symbols.split_once('.').unwrap_or((&symbols, ""));
        Self {
            whole: zeros(whole),
            fraction: zeros(fraction),
            template,
        }
    }

    /// A whole number in the template. The first placeholder takes any excess digits.
    fn as_name(&self, number: f64) -> Option<String> {
        if self.template.is_empty() || number.fract() != 0.0 || !(0.0..1e15).contains(&number) {
            return None;
        }
        let digits = self.apply(number);
        let mut len = digits.len() + 1 - self.whole;
        let mut digits = digits.chars();
        let mut name = String::new();
        for placeholder in &self.template {
            match placeholder {
                Some(text) => name.push(*text),
                None => name.extend(digits.by_ref().take(std::mem::replace(&mut len, 1))),
            }
        }
        Some(name)
    }

    fn apply(&self, number: f64) -> String {
        // Excel works to 15 digits, so its 0.1 + 0.2 is 0.3.
        let rounded: f64 = format!("{:.14e}", number.abs()).parse().unwrap_or(number);
        let digits = rounded.to_string();
        let (whole, fraction) = digits.split_once('.').unwrap_or((&digits, ""));
        let sign = if number < 0.0 { "-" } else { "" };
        let point = if fraction.len() + self.fraction > 0 {
            "."
        } else {
            ""
        };
        format!(
            "{sign}{whole:0>0$}{point}{fraction:0<1$}",
            self.whole, self.fraction
        )
    }
}
