//! Draws the graph as trees: each hop is an arrow into its server, and the hops that this server's
//! machine opens go on from there. It is drawn twice, for a wide screen and a narrow one.

use std::collections::{BTreeMap, HashSet};

use certs::printable;
use maud::{Markup, html};

use crate::fact::Outcome;
use crate::report::{Hop, Report};
use crate::rule::Rule;

/// A longer path starts again in a tree of its own.
const MAX_DEPTH: usize = 3;
const ROOT_WIDTH: usize = 124;
const ARROW_WIDTH: usize = 120;
const NODE_WIDTH: usize = 164;
const NODE_HEIGHT: usize = 42;
const ROW: usize = 52;
/// From a node's edge to the line that joins its arrows.
const STUB: usize = 12;
/// Of each level, on a narrow screen.
const INDENT: usize = 2 * STUB;
/// Characters that fit in a node.
const LABEL: usize = 22;

struct Tree<'a> {
    root: String,
    branches: Vec<Branch<'a>>,
}

struct Branch<'a> {
    /// The hop's position in the report.
    at: usize,
    hop: &'a Hop,
    next: Vec<Branch<'a>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    /// Left to right, with a node's first arrow on its own row.
    Wide,
    /// Indented, with a row for each arrow.
    Narrow,
}

pub fn of(report: &Report) -> Markup {
    let trees = Forest::new(report.all_hops().collect()).trees();
    html! {
        @if !trees.is_empty() {
            h2 { "Graph" }
            p.muted { "Each arrow is a hop. A thick one carries plaintext, and a dashed one is not in the policy." }
            @for tree in &trees { (draw(tree, Layout::Wide)) (draw(tree, Layout::Narrow)) }
        }
    }
}

struct Forest<'a> {
    hops: Vec<&'a Hop>,
    /// The hops that each machine or process opens.
    by_client: BTreeMap<&'a str, Vec<usize>>,
    /// Machines and processes whose hops have been drawn.
    expanded: HashSet<&'a str>,
}

impl<'a> Forest<'a> {
    fn new(hops: Vec<&'a Hop>) -> Self {
        let mut by_client: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (at, hop) in hops.iter().enumerate() {
            for client in &hop.edge.clients {
                by_client.entry(client.as_str()).or_default().push(at);
            }
        }
        Self {
            hops,
            by_client,
            expanded: HashSet::new(),
        }
    }

    fn trees(mut self) -> Vec<Tree<'a>> {
        let servers = HashSet::<&str>::from_iter(
            self.hops
                .iter()
                .flat_map(|hop| &hop.edge.servers)
                .map(String::as_str),
        );
        // The clients of a hop that serve nothing themselves share one root.
        let mut roots: Vec<(String, Vec<usize>)> = Vec::new();
        let mut index = BTreeMap::new();
        for (at, hop) in self.hops.iter().enumerate() {
            let outside = Vec::from_iter(
                hop.edge
                    .clients
                    .iter()
                    .filter(|client| !servers.contains(client.as_str())),
            );
            let root = match outside[..] {
                [] if !hop.edge.clients.is_empty() => continue,
                [only] if hop.id.number.is_none_or(|number| number == 1) => only.clone(),
                [_, _, ..] if hop.id.number.is_none_or(|number| number == 1) => {
                    format!("{} clients", outside.len())
                }
                _ => hop.id.from.clone(),
            };
            let key = (root.clone(), outside);
            let position = *index.entry(key).or_insert(roots.len());
            if position == roots.len() {
                roots.push((root, Vec::new()));
            }
            roots[position].1.push(at);
        }
        let mut trees = Vec::from_iter(roots.into_iter().map(|(root, hops)| Tree {
            root,
            branches: self.branches(&hops, 1),
        }));
        // What remains is in a cycle, or lies too deep.
        for (client, hops) in self.by_client.clone() {
            if servers.contains(client) && self.expanded.insert(client) {
                trees.push(Tree {
                    root: client.to_owned(),
                    branches: self.branches(&hops, 1),
                });
            }
        }
        trees
    }

    fn branches(&mut self, hops: &[usize], depth: usize) -> Vec<Branch<'a>> {
        // Each machine goes on from the shallowest place where it appears.
        let claim = |at: &usize| {
            let servers = self.hops[*at].edge.servers.iter().map(String::as_str);
            let new = servers.filter(|server| depth < MAX_DEPTH && self.expanded.insert(server));
            let mut next = Vec::from_iter(
                new.flat_map(|server| self.by_client.get(server))
                    .flatten()
                    .copied(),
            );
            next.sort_unstable();
            next.dedup();
            (*at, next)
        };
        let claimed = Vec::from_iter(hops.iter().map(claim));
        claimed
            .into_iter()
            .map(|(at, next)| Branch {
                at,
                hop: self.hops[at],
                next: self.branches(&next, depth + 1),
            })
            .collect()
    }
}

fn draw(tree: &Tree, layout: Layout) -> Markup {
    let mut canvas = Canvas {
        layout,
        row: 0,
        width: 0,
    };
    let arrows = canvas.branches(&tree.branches, 0, ROOT_WIDTH, 1);
    let width = canvas.width + 4;
    let height = (canvas.row + 1) * ROW;
    html! {
        svg class=(if layout == Layout::Wide { "wide" } else { "narrow" }) role="img"
            aria-label={ "The hops from " (printable(&tree.root)) } width=(width) viewBox={ "-2 0 " (width) " " (height) } {
            (arrows)
            rect y=((ROW - NODE_HEIGHT) / 2) width=(ROOT_WIDTH) height=(NODE_HEIGHT) rx="6" {}
            text.role x=(ROOT_WIDTH / 2) y=(ROW / 2 + 5) { title { (printable(&tree.root)) } (shortened(&tree.root, 15)) }
        }
    }
}

struct Canvas {
    layout: Layout,
    /// The last row in use.
    row: usize,
    width: usize,
}

impl Canvas {
    /// Draws the arrows out of the node that spans `left` to `right` on the current row.
    fn branches(&mut self, branches: &[Branch], left: usize, right: usize, depth: usize) -> Markup {
        let top = self.row * ROW + ROW / 2;
        let mut drawn = Vec::new();
        for (index, branch) in branches.iter().enumerate() {
            self.row += usize::from(index > 0 || self.layout == Layout::Narrow);
            let y = self.row * ROW + ROW / 2;
            let (start, wire) = match self.layout {
                Layout::Wide => (right + STUB, format!("M{right} {top}h{STUB}V{y}")),
                Layout::Narrow if depth == 1 => (STUB, format!("M{STUB} {top}V{y}")),
                Layout::Narrow => (
                    depth * INDENT - STUB,
                    format!(
                        "M{} {}v{}H{}V{y}",
                        left + STUB,
                        top + NODE_HEIGHT / 2,
                        (ROW - NODE_HEIGHT) / 2,
                        depth * INDENT - STUB
                    ),
                ),
            };
            let x = start + ARROW_WIDTH;
            self.width = self.width.max(x + NODE_WIDTH);
            let next = self.branches(&branch.next, x, x + NODE_WIDTH, depth + 1);
            drawn
                .push(html! { path.wire d=(wire) {} (arrow_and_node(start, x, y, branch)) (next) });
        }
        html! { @for part in drawn { (part) } }
    }
}

fn arrow_and_node(start: usize, x: usize, y: usize, Branch { at, hop, .. }: &Branch) -> Markup {
    let outcomes = hop.outcomes();
    let fails = |rule| {
        hop.facts.iter().any(|fact| {
            fact.rule == rule
                && fact.waiver.as_ref().map_or(fact.outcome, |it| it.outcome) == Outcome::Fail
        })
    };
    let is_plaintext = fails(Rule::Plaintext);
    let is_undeclared = fails(Rule::Undeclared);
    let is_waived = outcomes.values().min() == Some(&Outcome::Waived);
    let carries = match hop.negotiated_text() {
        _ if is_plaintext => "plaintext".to_owned(),
        Some((text, _)) => {
            text.split("  ").next().unwrap_or_default().to_owned()
                + if hop.post_quantum == Some(true) {
                    " + PQ"
                } else {
                    ""
                }
        }
        None if outcomes.get(&Rule::Plaintext) == Some(&Outcome::Pass) => {
            "local plaintext".to_owned()
        }
        None => String::new(),
    };
    let centre = (start + x) / 2 - 3;
    let node_centre = x + NODE_WIDTH / 2;
    html! {
        a.(if is_waived { "waived".to_owned() } else { hop.verdict.to_string() }).clear[is_plaintext].extra[is_undeclared] href={ "#hop-" (at) } {
            title { (printable(&hop.id.to_string())) }
            path.line d={ "M" (start) " " (y) "H" (x - 6) } {}
            path d={ "M" (x - 10) " " (y - 6) "l8 6l-8 6" } {}
            text.verdict x=(centre) y=(y - 8) {
                @if let Some(number) = hop.id.number { "hop " (number) " " }
                @if is_undeclared { "undeclared" } @else if is_waived { "waived" } @else { (hop.verdict) }
            }
            text.(if is_plaintext { "verdict" } else { "small" }) x=(centre) y=(y + 16) { (shortened(&carries, 18)) }
            rect x=(x) y=(y - NODE_HEIGHT / 2) width=(NODE_WIDTH) height=(NODE_HEIGHT) rx="6" {}
            text.role x=(node_centre) y=(y - 3) { (shortened(hop.id.name.as_ref().unwrap_or(&hop.id.to), LABEL - 3)) }
            text.small x=(node_centre) y=(y + 13) { (shortened(&hop.id.address, LABEL + 2)) }
        }
    }
}

fn shortened(text: &str, max: usize) -> String {
    let text = printable(text);
    match text.chars().count() > max {
        true => text.chars().take(max - 1).chain(['…']).collect(),
        false => text,
    }
}
