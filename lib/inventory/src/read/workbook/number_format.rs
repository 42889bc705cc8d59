//! The text that a worksheet's cell stands for, given its number format.

use anyhow::{Result, bail};
use calamine::{DataRef, ExcelDateTime};

use crate::read::cell::{Cell, CellKind, quoted};

const TEXT: CellKind = |text| Cell::Text(text);
const NUMBER: CellKind = |text| Cell::Number(text);

/// What a number format such as `00000`, `0.00` or `"SKU-"###` adds to a value. A SKU that reads
/// 00123 on the screen is often the number 123 underneath.
#[derive(Default)]
pub struct Format {
    code: String,
    /// The least number of digits before and after the point.
    whole: usize,
    fraction: usize,
    /// The section for positive numbers, and the one for text.
    number: Vec<Token>,
    text: Vec<Token>,
    /// The section for a number depends on its size, as in `[<1000]000;00000`.
    has_condition: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Token {
    Literal(char),
    /// `0`, which shows a zero where the number has no digit.
    Zero,
    /// `#`, `?` or `General`.
    Digit,
    /// `@`, which stands for the text.
    Text,
    /// A decimal point, a thousands separator, a percent sign and the like.
    Symbol(char),
}

impl Format {
    pub fn of(code: &str) -> Self {
        // Excel allows no longer code, and `format!` no width past 65,535.
        let code: String = code.chars().take(255).collect();
        let sections = sections(&code);
        let number = sections[0].clone();
        let symbols = number.iter().filter(|it| !matches!(it, Token::Literal(_)));
        let symbols: Vec<Token> = symbols.copied().collect();
        let mut parts = symbols.split(|token| *token == Token::Symbol('.'));
        let mut zeros = || match parts.next().unwrap_or_default() {
            part if part.iter().any(|token| matches!(token, Token::Symbol(_))) => 0,
            part => part.iter().filter(|token| **token == Token::Zero).count(),
        };
        let text = sections.iter().find(|tokens| tokens.contains(&Token::Text));
        Self {
            whole: zeros(),
            fraction: zeros(),
            number,
            text: text.cloned().unwrap_or_default(),
            has_condition: ["[<", "[>", "[="].iter().any(|start| code.contains(start)),
            code,
        }
    }

    /// A cell's text, as a CSV export with ISO dates would have it. A quantity shown as `7 pcs` is 7.
    pub fn value(&self, value: &DataRef) -> (CellKind, String) {
        match value {
            DataRef::Empty => (TEXT, String::new()),
            DataRef::Int(int) => (NUMBER, self.digits(*int as f64)),
            DataRef::Float(float) => (NUMBER, self.digits(*float)),
            DataRef::SharedString(text) => (TEXT, (*text).to_owned()),
            DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
                (TEXT, text.clone())
            }
            DataRef::Bool(bool) => (TEXT, bool.to_string().to_uppercase()),
            DataRef::DateTime(time) => (TEXT, iso(time)),
            DataRef::Error(error) => (|text| Cell::Failed(text), error.to_string()),
        }
    }

    /// A SKU or location, which keeps the text that its format puts around the value.
    pub fn name(&self, value: &DataRef) -> Result<(CellKind, String)> {
        let (kind, text) = self.value(value);
        let is_literal = |token: &Token| matches!(token, Token::Literal(it) if *it != ' ');
        match kind(&text) {
            Cell::Text(_) if self.text.iter().any(is_literal) && !text.is_empty() => {
                Ok((TEXT, fill(&self.text, || &text)))
            }
            // The check for lost digits is the same for every format.
            Cell::Number(_) if text.trim_start_matches('0').len() > 15 => Ok((kind, text)),
            Cell::Number(_) if self.has_condition || self.number.iter().any(is_literal) => {
                self.formatted_name(&text).map(|name| (TEXT, name))
            }
            Cell::Number(_) if self.is_template() && self.whole > 0 => Ok(self
                .formatted_name(&text)
                .map_or((kind, text), |name| (TEXT, name))),
            _ => Ok((kind, text)),
        }
    }

    /// Whether the format has nothing but digits and text.
    fn is_template(&self) -> bool {
        !self.has_condition && !(self.number.iter()).any(|it| matches!(it, Token::Symbol(_)))
    }

    /// Fills the placeholders from the right. The first takes any excess digits.
    fn formatted_name(&self, digits: &str) -> Result<String> {
        if !self.is_template() || !digits.bytes().all(|byte| byte.is_ascii_digit()) {
            bail!(
                "{digits} has the number format {}, which shows it as other text; \
                 store the column as text, or save the sheet as CSV",
                quoted(&self.code)
            );
        }
        let is_placeholder = |token: &&Token| !matches!(token, Token::Literal(_));
        let mut later = self.number.iter().filter(is_placeholder).count();
        let mut rest = digits;
        Ok(fill(&self.number, || {
            later -= 1;
            let taken;
            (taken, rest) = rest.split_at(rest.len().saturating_sub(later));
            taken
        }))
    }

    fn digits(&self, number: f64) -> String {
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

/// Joins the literals of a section with what `next` gives for each other token.
fn fill<'a>(section: &[Token], mut next: impl FnMut() -> &'a str) -> String {
    let mut text = String::new();
    for token in section {
        match token {
            Token::Literal(literal) => text.push(*literal),
            _ => text.push_str(next()),
        }
    }
    text
}

/// A format has sections for positive numbers, negative ones, zero and text. There is at least one.
fn sections(code: &str) -> Vec<Vec<Token>> {
    let mut sections = Vec::new();
    let mut tokens = Vec::new();
    let mut code = code.chars().peekable();
    while let Some(symbol) = code.next() {
        match symbol {
            ';' => sections.push(std::mem::take(&mut tokens)),
            '"' => tokens.extend(code.by_ref().take_while(|&c| c != '"').map(Token::Literal)),
            '\\' => tokens.extend(code.next().map(Token::Literal)),
            // Alignment.
            '_' | '*' => _ = code.next(),
            // A colour, a condition, or a currency and its locale: `[$€-407]`.
            '[' => {
                let inside: String = code.by_ref().take_while(|&c| c != ']').collect();
                let currency = inside.strip_prefix('$').unwrap_or_default().chars();
                tokens.extend(currency.take_while(|&c| c != '-').map(Token::Literal));
            }
            '0' => tokens.push(Token::Zero),
            '#' | '?' => tokens.push(Token::Digit),
            'G' | 'g'
                if code
                    .clone()
                    .take(6)
                    .collect::<String>()
                    .eq_ignore_ascii_case("eneral") =>
            {
                code.nth(5);
                tokens.push(Token::Digit);
            }
            '@' => tokens.push(Token::Text),
            'E' | 'e' if code.next_if(|sign| "+-".contains(*sign)).is_some() => {
                tokens.push(Token::Symbol('E'));
            }
            '.' | ',' | '%' | '/' => tokens.push(Token::Symbol(symbol)),
            _ => tokens.push(Token::Literal(symbol)),
        }
    }
    sections.push(tokens);
    sections
}
