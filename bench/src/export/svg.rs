//! What every chart shares: its frame, title, legend and colours.

use maud::{Markup, html};

/// Narrow enough to stay legible on a phone.
pub const WIDTH: f64 = 440.0;
pub const MARGIN: f64 = 12.0;
pub const FAINT: &str = "#52606d";
/// Okabe and Ito's palette, which colour-blind readers can tell apart.
const COLOURS: [&str; 8] = [
    "#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7", "#000000", "#999999",
];
const LINE: f64 = 17.0;
/// About the width of a character of the legend and the caption.
const CHARACTER: f64 = 6.9;
const LINE_CHARACTERS: usize = ((WIDTH - 2.0 * MARGIN) / CHARACTER) as usize;

pub struct Frame<'a> {
    pub title: &'a str,
    /// What each colour stands for.
    pub legend: Vec<&'a str>,
    pub caption: &'a str,
}

impl Frame<'_> {
    /// `plot` is drawn between the legend and the caption, with its own origin.
    pub fn around(&self, plot: Markup, plot_height: f64) -> Markup {
        let mut x = MARGIN;
        let mut y = 42.0;
        let mut keys = Vec::new();
        for name in &self.legend {
            let name = shorten(name, LINE_CHARACTERS - 4);
            let width = (name.chars().count() as f64 * CHARACTER + 28.0).round();
            if x > MARGIN && x + width > WIDTH {
                x = MARGIN;
                y += LINE;
            }
            keys.push((x, y, name));
            x += width;
        }
        let top = y + 12.0;
        let caption = textwrap::wrap(self.caption, LINE_CHARACTERS);
        let bottom = top + plot_height;
        let height = bottom + LINE * caption.len() as f64 + 8.0;
        html! {
            svg xmlns="http://www.w3.org/2000/svg" width=(WIDTH) height=(height) viewBox={"0 0 " (WIDTH) " " (height)}
                role="img" aria-label=(self.title) font-family="system-ui, sans-serif" font-size="12" fill="#1f2933" {
                rect width="100%" height="100%" rx="6" fill="#fff" {}
                text x=(MARGIN) y="22" font-weight="600" font-size="14" { (self.title) }
                @for (index, (x, y, name)) in keys.iter().enumerate() {
                    rect x=(x) y=(y - 10.0) width="11" height="11" fill=(colour(index)) {}
                    text x=(x + 16.0) y=(y) { (name) }
                }
                g transform={"translate(0 " (top) ")"} { (plot) }
                @for (index, line) in caption.iter().enumerate() {
                    text x=(MARGIN) y=(bottom + LINE * (index + 1) as f64 - 3.0) fill=(FAINT) { (line) }
                }
            }
        }
    }
}

pub fn colour(index: usize) -> &'static str {
    COLOURS[index % COLOURS.len()]
}

pub fn shorten(text: &str, characters: usize) -> String {
    let text = certs::printable(text);
    match text.char_indices().nth(characters) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
