//! Draws the path: a column of servers for each hop, and an arrow into each server.

use certs::printable;
use maud::{Markup, html};

use crate::report::Hop;

const ORIGIN_WIDTH: usize = 76;
const ARROW_WIDTH: usize = 136;
const NODE_WIDTH: usize = 168;
const NODE_HEIGHT: usize = 52;
const ROW: usize = 72;
/// Characters that fit in a node.
const LABEL: usize = 21;

/// Endpoints that were given by themselves are on no known path, so they are drawn apart.
pub fn of(hops: &[Hop]) -> Markup {
    let columns = |numbers: &[Option<u8>]| -> Vec<Vec<_>> {
        let numbered = |number| {
            hops.iter()
                .enumerate()
                .filter(move |(_, hop)| hop.id.number == number)
        };
        let all = numbers
            .iter()
            .map(|&number| numbered(number).collect::<Vec<_>>());
        all.filter(|column| !column.is_empty()).collect()
    };
    html! {
        (draw(&columns(&[Some(1), Some(2), Some(3)])))
        (draw(&columns(&[None])))
    }
}

fn draw(columns: &[Vec<(usize, &Hop)>]) -> Markup {
    let Some(rows) = columns.iter().map(Vec::len).max() else {
        return html! {};
    };
    let height = rows * ROW;
    let step = ARROW_WIDTH + NODE_WIDTH;
    let width = ORIGIN_WIDTH + columns.len() * step + 2;
    let middle = |row: usize, of: usize| (height + (2 * row + 1) * ROW - of * ROW) / 2;
    html! {
        svg role="img" aria-label="The hops and their verdicts" width=(width) viewBox={ "-1 0 " (width) " " (height) } {
            rect y=((height - NODE_HEIGHT) / 2) width=(ORIGIN_WIDTH) height=(NODE_HEIGHT) rx="6" {}
            text.role x=(ORIGIN_WIDTH / 2) y=(height / 2 + 5) { (columns[0][0].1.id.from) }
            @for (at, column) in columns.iter().enumerate() {
                @let left = ORIGIN_WIDTH + at * step;
                @let sources = at.checked_sub(1).map_or(1, |before| columns[before].len());
                @for (count, reach) in [(sources, "h-14"), (column.len(), "")] {
                    @for row in 0..count {
                        path.wire d={ "M" (left + 14) " " (height / 2) "V" (middle(row, count)) (reach) } {}
                    }
                }
                @for (row, (anchor, hop)) in column.iter().enumerate() {
                    (arrow_and_node(left + 14, left + ARROW_WIDTH, middle(row, column.len()), *anchor, hop))
                }
            }
        }
    }
}

fn arrow_and_node(start: usize, x: usize, y: usize, anchor: usize, hop: &Hop) -> Markup {
    let address = printable(&hop.id.address);
    let label = match address.chars().count() > LABEL {
        true => address.chars().take(LABEL - 1).chain(['…']).collect(),
        false => address.clone(),
    };
    let centre = (start + x) / 2;
    let node_centre = x + NODE_WIDTH / 2;
    html! {
        a.(hop.verdict) href={ "#hop-" (anchor) } {
            title { (address) }
            path.arrow d={ "M" (start) " " (y) "H" (x - 2) "m-8 -5l8 5l-8 5" } {}
            text.verdict x=(centre) y=(y - 9) {
                @if let Some(number) = hop.id.number { "hop " (number) " " }
                (hop.verdict)
            }
            @if let Some(negotiated) = &hop.negotiated {
                text.small x=(centre) y=(y + 18) {
                    "TLS " (printable(&negotiated.version)) @if negotiated.is_post_quantum() { " + PQ" }
                }
            }
            rect x=(x) y=(y - NODE_HEIGHT / 2) width=(NODE_WIDTH) height=(NODE_HEIGHT) rx="6" {}
            text.role x=(node_centre) y=(y - 4) { (hop.id.to) }
            text.small x=(node_centre) y=(y + 14) { (label) }
        }
    }
}
