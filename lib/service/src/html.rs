//! The frame of every HTML page: self-contained, with a policy that lets no script run.

use maud::{DOCTYPE, Markup, PreEscaped, html};

/// The light and dark colours of the status page and the audit's report, as CSS variables.
pub const COLORS: &str = include_str!("colors.css");

/// `title` is escaped. `css` is not, so it must be constants.
pub fn page(title: &str, css: &[&'static str], body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(css.concat())) }
            }
            body { (body) }
        }
    };
    page.into_string()
}
